import time

import pytest

from tests.fakes.waiting import eventually


class Jobs:
    """`sky-ext jobs` on one laptop."""

    def __init__(self, cli):
        self.cli = cli

    def launch(self, *arguments, **options):
        return self.cli.run("jobs", "launch", "-y", *arguments, **options)

    def rows(self):
        return self.cli.run("jobs", "queue", "-o", "json").json

    def log(self, job=1):
        return self.cli.run("jobs", "logs", job, "--no-follow").stdout

    def until(self, status, job=1, timeout=90):
        """Returns its row."""
        rows = []

        def reached():
            time.sleep(0.2)
            rows[:] = [row for row in self.rows() if row["id"] == job]
            assert rows[0]["status"] == status or not rows[0]["ended"], self.story(rows)
            return rows[0]["status"] == status

        eventually(reached, timeout, lambda: self.story(rows))
        return rows[0]

    def until_logged(self, text, times=1, job=1):
        """Reads the file, so that no command revives the controller."""
        file = self.cli.state / f"logs/jobs/{job}.log"
        eventually(lambda: file.exists() and file.read_text().count(text) >= times, 90, self.story)

    def until_over(self):
        eventually(lambda: not self.cli.controller(), 90, self.story)
        assert "Traceback" not in self.story(), self.story()
        for cloud in self.cli.clouds:
            assert not cloud.holdings()
        assert self.cli.status() == {}

    def story(self, rows=()):
        files = [self.cli.state / "logs/controller.log", *self.cli.state.glob("logs/jobs/*.log")]
        texts = [f"{file.name}:\n{file.read_text()[-3000:]}" for file in files[:6] if file.exists()]
        return "\n".join([*texts, *map(str, rows)])


@pytest.fixture
def jobs(cli):
    return Jobs(cli)


@pytest.fixture
def pods(runpod):
    runpod.boot_delay = 0
    return runpod
