from pathlib import Path

import pytest

from tests.fakes import cache, prepare

ENGINES = cache.FOLDER / "engines"
REQUIREMENTS = Path(__file__).with_name("requirements.txt")


@pytest.fixture(scope="session", autouse=True)
def engines():
    """Install PyTorch, Ray and JupyterLab in a virtualenv, and fetch Open MPI."""
    cache.once(
        ENGINES,
        lambda folder: cache.make_virtualenv(folder, REQUIREMENTS),
        REQUIREMENTS.read_text(),
    )
    prepare.ensure_mpi()
