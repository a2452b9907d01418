"""The promise matrix. docs/testing.md describes its rows and checks."""

import pytest

from tests.matrix import rows
from tests.matrix.play import play

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize("row", rows.selected(), ids=str)
def test_row(stage_row, row):
    broken = play(*stage_row(row))

    if broken:
        pytest.fail("\n".join(f"{promise}: {seen}" for promise, seen in broken), pytrace=False)
