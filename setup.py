"""Ships the top-level templates/ and catalogs/ inside the package. Metadata: pyproject.toml."""

from setuptools import find_packages, setup

DATA = {"sky_ext.templates": "templates", "sky_ext.catalogs": "catalogs"}

setup(
    packages=[*find_packages(include=["sky_ext", "sky_ext.*"]), *DATA],
    package_dir={"sky_ext": "sky_ext", **DATA},
    package_data={"": ["py.typed", "*.j2", "*.sh", "*.csv", "*.json"]},
)
