"""With --timestamps, a log shows when the head got each line."""

import calendar
import random
import re
import time

import pytest

from sky_ext.agent.jobs import log_times
from sky_ext.agent.jobs.log_times import Timed
from sky_ext.agent.jobs.logs import JobLog, Secrets
from sky_ext.cluster import logcopy
from sky_ext.cluster.log_output import LogOutput
from sky_ext.events import Output
from tests.fakes.waiting import eventually
from tests.support.jobs import L4, let_go, node_with

STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "
TWO_HOURS_EAST = {"env": {"TZ": "EAST-2"}, "prelude": "import time; time.tzset()"}
SAY_TIME = 'echo "$TOKEN at $(date +%s)"'


def shown(cli, *command):
    """Return a log's lines with their times, having checked that nothing else is changed."""
    timed = cli.run(*command, "--timestamps", **TWO_HOURS_EAST).stdout
    assert re.sub(STAMP, "", timed) == cli.run(*command).stdout
    lines = [(time.strptime(e[:19], "%Y-%m-%d %H:%M:%S"), e[20:]) for e in timed.splitlines()]
    lines = [(calendar.timegm(when) - 7200, text) for when, text in lines]
    for when, text in lines:
        if said := re.search(r" at (\d+)$", text):
            assert 0 <= when - int(said[1]) <= 1, timed
    return lines


def rendered(*pieces):
    events = []
    output = LogOutput(events.append, timestamps=True)
    for piece in pieces:
        output.add(piece)
    return b"".join(event.data for event in events if isinstance(event, Output)).decode()


@pytest.mark.slow
def test_a_clusters_log_has_times_there_and_in_its_copy(cli, on_local):
    on_local("--secret", "TOKEN=a-long-secret", run=f"{SAY_TIME}; sleep 2; {SAY_TIME}")
    there = shown(cli, "logs", "work")
    assert shown(cli, "logs", "work", "--tail", 1) == there[-1:]
    cli.run("down", "-y", "work")

    here = shown(cli, "logs", "work")

    assert here == [(when, text.replace("a-long-secret", "***")) for when, text in there]
    assert shown(cli, "logs", "work", "--tail", 2) == here[-2:]
    next(cli.state.glob("logs/*/1.log.times")).unlink()
    older = cli.run("logs", "work", "--timestamps")
    assert [line.strip() for line in older.stdout.splitlines()] == [text for _, text in here]
    assert "no times" in older.stderr


@pytest.mark.slow
def test_trials_that_ran_while_this_computer_slept_have_their_true_times(cli, jobs, pods):
    wait = "until [ $SKYPILOT_JOB_RANK = 0 -o -e /tmp/go ]; do sleep .1; done"
    run = f"{wait}; {SAY_TIME}; sleep .6; {SAY_TIME}; touch /tmp/done$SKYPILOT_JOB_RANK"
    sweep = ("-n", "grid", "--num-jobs", 3, "--max-parallel", 1)
    jobs.launch("-d", *L4, *sweep, "--secret", "TOKEN=a-long-secret", run)
    node = eventually(lambda: node_with(pods, "/tmp/done0"))
    eventually(lambda: "3.json" in node.machine.run("ls ~/.sky_ext/jobs/"))
    with cli.asleep():
        let_go(node)
        eventually(node.machine.path("/tmp/done2").exists)
        time.sleep(2)
    cli.run("jobs", "wait", "grid")

    last = shown(cli, "jobs", "logs", 3)

    assert "running on" in last[0][1] and last == sorted(last, key=lambda each: each[0])
    assert [text[:6] for _, text in last[-2:]] == ["*** at"] * 2
    assert shown(cli, "jobs", "logs", 3, "--tail", 2) == last[-2:]
    together = shown(cli, "jobs", "logs", "grid")
    assert [(at, text[8:]) for at, text in together if text.startswith("(job 3) ")] == last


@pytest.mark.parametrize("size", [1, 2, 100])
def test_a_progress_bar_redraws_its_time_however_the_log_is_cut(size):
    piece = Timed(b"\r1%\r2%\r\nhalf a line\n\nend", [(0, 100), (3, 101), (12, 102)])

    text = rendered(*piece.split(size))

    one, two, three = (time.strftime("%F %T ", time.localtime(each)) for each in (100, 101, 102))
    assert text == f"\r{one}1%\r{two}2%\r\n{two}half a line\n{three}\n{three}end"


def test_a_talkative_job_costs_one_mark_a_second(tmp_path):
    (path := tmp_path / "log").touch()
    log, began = JobLog(str(path)), time.time()
    for _ in range(20_000):
        log.add(b"", b"line\n")

    assert len(log_times.read(str(path), 0, 100_000)) <= time.time() - began + 2


@pytest.mark.parametrize("seed", range(5))
def test_lines_keep_their_times_through_masking_and_a_copy_that_is_capped(monkeypatch, seed):
    monkeypatch.setattr(logcopy, "PART_BYTES", 500)
    dice, secrets, file = random.Random(seed), Secrets(["hush", "x" * 30]), logcopy.managed_path(1)
    words = (b" ".join(dice.choices([b"hush", b"x" * 30, b"a"], k=2)) for _ in range(300))
    lines = [Timed(b"%s %d\n" % (text, n), [(0, n)]) for n, text in enumerate(words, 1)]
    with logcopy.opened(file) as copy:
        at = 0
        for piece in log_times.joined(lines).split(dice.randint(1, 90)):
            copy.follow(Timed.unpack(piece.pack()), at, secrets)
            at += len(piece.data)

    first, position = logcopy.read_on(file, 0)
    for pieces in (logcopy.read(file, 0), [first, logcopy.read_on(file, position)[0]]):
        text = rendered(*pieces)
        assert "hush" not in text and text.endswith(" 300\n")
        for line in text.splitlines()[2:]:
            assert line[:19] == time.strftime("%F %T", time.localtime(int(line.split()[-1])))
    assert file.with_suffix(".log.times").stat().st_size < 2000


@pytest.mark.parametrize("frame", [b"", b"short", b"\xff" * 40, Timed(b"x", [(9, 1)]).pack()])
def test_garbled_times_from_a_node_are_dropped(frame):
    assert not Timed.unpack(frame).marks
