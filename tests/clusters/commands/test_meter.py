"""Spend follows the time that really passed, whatever the laptop's clock says."""

import time

import pytest

from sky_ext.state import meter as clock
from sky_ext.state.meter import Meter

DAY = 86400
OFF_BY = "import time; true = time.time; time.time = lambda: true() + {}"


class Laptop:
    def __init__(self):
        self.wall, self.boot, self.up = 1e9, "first", 100.0

    def wait(self, seconds):
        self.wall += seconds
        self.up += seconds


@pytest.fixture
def laptop(monkeypatch):
    laptop = Laptop()
    monkeypatch.setattr(time, "time", lambda: laptop.wall)
    monkeypatch.setattr(
        clock, "uptime", lambda: laptop.boot and clock.Uptime(laptop.boot, laptop.up)
    )
    return laptop


@pytest.mark.parametrize("error", [DAY, -DAY])
def test_a_stop_under_a_wrong_clock_counts_the_true_time(laptop, error):
    meter = Meter(at=laptop.wall).changed(2.0, True)
    laptop.wait(3600)
    laptop.wall += error
    assert meter.totals() == (2.0, 3600)
    meter = meter.changed(0.5, False)
    laptop.wall -= error
    laptop.wait(3600)

    assert meter.totals() == (2.5, 3600)
    laptop.boot, laptop.up = "second", 5.0
    assert meter.totals() == (2.5, 3600)


@pytest.mark.parametrize("boot", ["second", None], ids=["restarted", "WSL"])
@pytest.mark.parametrize("error", [DAY, -DAY])
def test_with_only_a_wall_clock_sleep_counts_and_a_wrong_look_leaves_no_trace(laptop, boot, error):
    meter = Meter(at=laptop.wall).changed(2.0, True)
    laptop.boot = boot
    laptop.wall += 3600 + error
    meter = meter.changed(2.0, True)
    laptop.wall -= error

    assert meter.totals() == (2.0, 3600)


@pytest.mark.parametrize(
    ("kernel", "steady"), [("6.8.0-generic", True), ("5.15.167.4-microsoft-standard-WSL2", False)]
)
def test_a_vm_that_pauses_with_its_host_has_no_steady_clock(monkeypatch, kernel, steady):
    monkeypatch.setattr("os.uname", lambda: type("Name", (), {"release": kernel}))
    monkeypatch.setattr(clock, "_boot", clock._boot.__wrapped__)

    assert bool(clock.uptime()) == steady


@pytest.mark.parametrize("limit", [(), ("--max-cost", "3")])
def test_commands_under_a_clock_that_is_a_day_off_add_no_spend(cli, runpod, limit):
    runpod.boot_delay, began = 0, time.monotonic()
    cli.run("launch", "-y", "-c", "work", "--infra", "runpod", "--gpus", "L4", *limit)

    for error in (DAY, -DAY):
        (row,) = cli.run("status", "--refresh", "-o", "json", prelude=OFF_BY.format(error)).json
        assert 0 < row["running_seconds"] < time.monotonic() - began
    cli.run("down", "-y", "work", prelude=OFF_BY.format(DAY))

    (row,) = cli.run("cost-report", "-o", "json").json
    assert 0 < row["running_seconds"] < time.monotonic() - began
    assert row["spent"] < 0.1
