"""`status --watch`, a job's last line, `cost-report`, and narrow terminals."""

import csv
import re
import time
from dataclasses import replace
from datetime import datetime, timedelta

import pytest
from rich.cells import cell_len

from sky_ext.cli import terminal
from sky_ext.cluster import listing
from sky_ext.offers import Offer, OfferRequest
from sky_ext.state.meter import Meter
from sky_ext.state.records import Rental
from tests.fakes.waiting import eventually

POD = ("launch", "-y", "-c", "work", "--infra", "runpod", "--gpus", "L4")


@pytest.mark.slow
def test_watching_shows_gpus_job_and_limits_and_keeps_nothing_awake(cli, runpod):
    runpod.boot_delay = 0
    run = "echo 90 >/run/gpu-utilization; until [ -e /go ]; do sleep 0.1; done"
    cli.run(*POD, "-d", "-n", "fit[bold]", "-i", "8s", "--max-cost", "5", run)
    pod = runpod.nodes[0]

    watching = cli.start("status", "--watch", terminal=True)
    for text in ("Job 1 (fit[bold]): RUNNING", " 90%", "█", "of $5.00", "0.0/2", "after 8s idle"):
        watching.wait_for(text)
    pod.machine.run("touch /go; sleep 0.5; echo 0 >/run/gpu-utilization")
    watching.wait_for("if it stays idle")
    eventually(lambda: not runpod.is_billing(pod))
    watching.wait_for("STOPPED")

    watching.interrupt()
    assert watching.wait().exit_code == 0


def test_a_jobs_last_line_gives_its_time_cost_and_gpu_use(cli, runpod):
    runpod.boot_delay = 0
    wait = "until grep -qs 40 ~/.sky_ext/memory/gpu-history-1; do sleep 0.2; done"

    said = cli.run(*POD, f"echo 40 >/run/gpu-utilization; {wait}").stderr

    (job,), rate = cli.run("queue", "-o", "json").json, cli.status()["work"]["hourly_cost"]
    assert re.search(r"Job 1 succeeded. It ran \d+s for \$0.00\d\d, at 40% average GPU use", said)
    assert job["cost"] == pytest.approx((job["ended"] - job["started"]) * rate / 3600, abs=1e-6)


def test_spend_is_summed_by_day_cloud_job_and_label_and_names_stay_text(cli, runpod, task_file):
    runpod.boot_delay = 0
    for name, team in (("=1+1", "-x"), ("007", "b,c")):
        resources = {**runpod.one_node, "labels": {"team": team}}
        cli.run("launch", "-y", "-c", "work", task_file(name=name, resources=resources))
        cli.run("down", "-y", "work")

    def report(by):
        rows = csv.reader(cli.run("cost-report", "--by", by, "-o", "csv").stdout.splitlines())
        return {name: float(cost) for name, cost in list(rows)[1:]}

    total = sum(row["spent"] for row in cli.run("cost-report", "-o", "json").json)
    assert report("job").keys() == {"'=1+1", "'007"}
    assert report("label:team").keys() == {"'-x", "b,c"}
    assert report("cloud") == {"runpod": pytest.approx(total, abs=1e-5)}
    assert re.search(r"\d{4}-\d\d-\d\d +\$0.\d+ +#{30}", cli.run("cost-report").stdout)
    assert len(cli.run("cost-report", "-o", "csv").stdout.splitlines()) == 3


@pytest.mark.parametrize("has_marks", [True, False])
def test_spend_falls_on_the_days_on_which_it_ran(has_marks):
    midnight = datetime(2026, 1, 10)
    start, stop, end = ((midnight + timedelta(hours=n)).timestamp() for n in (-2, 3, 46))
    meter = Meter(at=start).changed(2, True, start)
    meter = replace(meter, uptime=None).changed(0, False, stop)
    offer = Offer("c", "m", "r", 2)
    rental = Rental("a", "a", "", offer, OfferRequest(), 2, created=start, ended=end)
    assert time.time() > end

    days = listing._by_day(replace(rental, meter=meter if has_marks else replace(meter, marks=())))

    expected = [4, 6, 0] if has_marks else [10 / 24, 5, 110 / 24]
    assert list(days.values()) == pytest.approx(expected)


@pytest.mark.parametrize("width", [30, 50, 64, 80, 120])
def test_a_table_fits_its_terminal_and_splits_no_word(width):
    rows = [
        ("NAME", "STATUS", "AGE", "INFRA", "DETAILS"),
        (
            "学習ジョブ",
            "FAILED_NO_RESOURCE",
            "3m",
            "runpod/RO/EU-RO-1",
            "no [red]capacity anywhere " * 3,
        ),
        ("b", "UP", "1h 2m", "vast/US", ""),
    ]

    lines = terminal.fit_table(rows, ["AGE"], width)

    words = {word for line in lines for word in line.split()}
    assert max(map(cell_len, lines)) <= width
    assert {
        word for row in rows[1:] for cell in (*row[:2], *row[3:]) for word in cell.split()
    } <= words
    if width >= 50:
        starts = {
            cell_len(line[: line.index(cell)])
            for cell in ("STATUS", "FAILED", "UP")
            for line in lines
            if cell in line
        }
        assert len(starts) == 1
