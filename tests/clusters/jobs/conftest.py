import pytest


@pytest.fixture
def statuses(cli):
    return lambda: [job["status"] for job in cli.run("queue", "work", "-o", "json").json]
