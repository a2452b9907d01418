from dataclasses import replace

import pytest

from tests.fakes import images, prepare
from tests.managed.conftest import jobs, pods  # noqa: F401


@pytest.fixture
def index(monkeypatch):
    """On every default image, pip finds sky-ext's dependencies, and not sky-ext."""
    for table in (images.IMAGES, images.VM_IMAGES):
        for name, image in table.items():
            layered = replace(image, extras=(prepare.DEPENDENCIES, *image.extras))
            monkeypatch.setitem(table, name, layered)
