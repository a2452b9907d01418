import traceback

import pytest


@pytest.fixture
def sweep(prepared, cloud, command, fault, where, record_property, capsys):
    """Return a function that makes an attempt at each call, or at the one that was drawn."""

    def over(points, attempt):
        assert points
        failures = []
        for name, nth in points if where is None else [points[int(where * len(points))]]:
            capsys.readouterr()
            try:
                if attempt(cloud, command, fault, name, nth):
                    record_property("crash", cloud)
            except AssertionError:
                record_property("crash", cloud)
                story = capsys.readouterr().out + traceback.format_exc(limit=-2)
                failures.append(f"=== {fault} at {name} #{nth} of {command} on {cloud}\n{story}")
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)

    return over
