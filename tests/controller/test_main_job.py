"""One job through the rented controller, short enough for the quick tier."""

from tests.fakes.waiting import eventually
from tests.support.jobs import L4
from tests.support.rented import up


def test_it_runs_a_job_whose_result_comes_home_and_leaves_nothing(cli, index, jobs, pods):
    _, controller = up(cli, pods, "--key", f"RUNPOD_API_KEY={pods.second_key()}")

    done = jobs.launch(*L4, "--results", "made", "echo ran $((6*7)) | tee made")

    assert "ran 42" in done.stdout and "this computer may sleep" in " ".join(done.stderr.split())
    assert (cli.cwd / "made").read_text() == "ran 42\n"
    eventually(lambda: pods.nodes == [controller])
    cli.run("controller", "down", "-y")
    assert pods.holdings() == [] and cli.status() == {}
