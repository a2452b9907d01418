"""Logs outlive clients, connections and clusters."""

import pytest

from sky_ext.agent.jobs.logs import JobLog, tail
from tests.fakes.waiting import eventually

COUNT = "seq 1 {0}; until [ -e ~/go ]; do sleep 0.05; done; seq {1} {2}"


def numbers(last):
    return "".join(f"{number}\n" for number in range(1, last + 1))


def test_a_job_outlives_a_killed_or_detached_client(cli, runpod, on_pod):
    on_pod()
    killed = cli.start("exec", "work", COUNT.format(3, 4, 6))
    killed.wait_for("3\n")
    killed.kill()
    detached = cli.start("logs", "work")
    detached.wait_for("3\n")
    detached.interrupt()

    result = detached.wait()
    assert result.exit_code == 130
    assert "sky-ext logs work" in result.stderr
    assert "sky-ext cancel work" in result.stderr
    assert cli.run("logs", "work", "--status", check=False).stdout == "RUNNING\n"

    runpod.pods[0].machine.run("touch ~/go")
    assert cli.run("logs", "work").stdout == numbers(6)
    assert cli.run("logs", "work", "--tail", 2).stdout == "5\n6\n"


def test_a_cut_connection_loses_and_repeats_no_line(cli, runpod, on_pod):
    on_pod()
    script = "for n in $(seq 0 59); do seq $((n*1000+1)) $((n*1000+1000)); sleep 0.03; done"
    running = cli.start("exec", "work", f"{script}; until [ -e ~/go ]; do sleep 0.05; done")
    running.wait_for("\n2000\n")

    runpod.pods[0].machine.run("kill -9 $(pgrep -f 'sshd: [r]oot'); touch ~/go")

    result = running.wait(check=True)
    assert "reconnecting" in result.stderr
    assert result.stdout == numbers(60000)


def test_any_bytes_arrive_unchanged_and_the_copy_outlives_the_cluster(cli, on_local):
    on_local(run=r"printf 'caf\xe9 \xff\n'; head -c 3000000 /dev/zero | tr '\0' x")
    cli.run("down", "-y", "work")

    (copy,) = cli.state.glob("logs/sx-work-*/1.log")
    assert copy.read_bytes() == b"caf\xe9 \xff\n" + b"x" * 3_000_000
    replayed = cli.run("logs", "work", "--no-follow")
    assert cli.run("logs", "work", check=False).exit_code == 0
    assert replayed.stdout.endswith("x" * 1000)
    assert "local copy" in replayed.stderr


def test_lines_of_busy_nodes_stay_whole(on_local):
    lines = on_local(num_nodes=2, run="seq 1 30000").stdout.splitlines()

    for prefix in ("(head, rank=0) ", "(worker1, rank=1) "):
        own = [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]
        assert own == numbers(30000).splitlines()


def test_an_unfinished_line_shows_while_the_job_waits(cli, on_local):
    on_local("-d", num_nodes=2, run="printf loading...; sleep 100")

    eventually(lambda: "rank=1) loading..." in cli.run("logs", "work", "--no-follow").stdout)


@pytest.mark.parametrize(
    ("writes", "expected"),
    [
        ([(b"a ", b"\r1%"), (b"a ", b"\r2%\n")], b"\ra 1%\ra 2%\n"),
        ([(b"a ", b"\r1%"), (b"b ", b"\r5%"), (b"a ", b"\r2%")], b"\ra 1%\rb 5%\ra 2%"),
        ([(b"a ", b"\r1%"), (b"b ", b"line\n")], b"\ra 1%\nb line\n"),
        ([(b"a ", b"half"), (b"b ", b"\r5%"), (b"a ", b"rest\n")], b"a half\n\rb 5%\na rest\n"),
        ([(b"a ", b"one\r\ntwo\r\n")], b"a one\r\na two\r\n"),
    ],
)
def test_progress_bars_keep_their_prefix_and_overwrite_no_text(tmp_path, writes, expected):
    path = tmp_path / "log"
    path.touch()
    log = JobLog(str(path))
    for prefix, data in writes:
        log.add(prefix, data)
        log.flush(0)

    assert path.read_bytes() == expected


@pytest.mark.parametrize("ending", ["", "\n"])
@pytest.mark.parametrize("lines", [1, 2, 20000, 39999, 40000, 50000])
def test_tail_counts_lines_across_blocks(tmp_path, lines, ending):
    text = numbers(40000).rstrip() + ending
    (tmp_path / "log").write_text(text)

    last, size = tail(str(tmp_path / "log"), lines)

    assert (last.decode().splitlines(), size) == (text.splitlines()[-lines:], len(text))
