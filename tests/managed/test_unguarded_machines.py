"""A machine that cannot stop itself is rented only with --accept-unenforced-limits."""

import pytest

from tests.fakes.waiting import eventually
from tests.support.jobs import WAIT, billing, rented

FLAG = "--accept-unenforced-limits"
CPU_POD = {"infra": "runpod", "cpus": "2+"}
INSTANT_CLUSTER = {"resources": {"infra": "runpod", "accelerators": "H100:8"}, "num_nodes": 2}


@pytest.mark.parametrize(
    ("command", "task", "cause"),
    [
        (["jobs", "launch"], {"resources": CPU_POD}, "A stop would wipe the workdir"),
        (["jobs", "launch", "--num-jobs", 2], {"resources": CPU_POD}, "A stop would wipe"),
        (["jobs", "launch"], INSTANT_CLUSTER, "cannot stop an Instant Cluster"),
        (
            ["jobs", "pool", "apply", "-p", "p"],
            {"resources": CPU_POD, "pool": {"workers": 1}},
            "A stop would wipe",
        ),
        (
            ["serve", "up", "-n", "web"],
            {**INSTANT_CLUSTER, "service": {"ports": 8000}},
            "Instant Cluster cannot be deleted",
        ),
    ],
    ids=["job", "sweep", "several nodes", "pool", "service"],
)
def test_it_is_refused_with_the_cause_and_the_flag(cli, runpod, task_file, command, task, cause):
    refused = cli.run(*command, "-y", task_file(run="true", **task), check=False)

    said = " ".join(refused.stderr.split())
    assert refused.exit_code == 1
    assert cause in said and FLAG in said and "--down" not in said
    assert not rented(runpod) and cli.run("jobs", "queue", "-o", "json").json == []


def test_with_the_flag_the_plan_warns_and_the_job_runs(jobs, runpod, task_file):
    done = jobs.launch(task_file(resources=CPU_POD, run="echo it ran"), FLAG)

    assert "it ran" in done.stdout and "These machines cannot stop themselves" in done.stderr
    jobs.until_over()


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_replacement_that_could_not_stop_itself_is_not_rented(cli, jobs, azure, task_file):
    jobs.launch("-d", task_file(resources=azure.one_node, run=WAIT))
    jobs.until("RUNNING")

    cli.configure(azure={"assign_role": False})
    azure.delete_node(azure.nodes[0])

    eventually(lambda: FLAG in (jobs.row()["details"] or ""), 120, jobs.story)
    assert "needs a role to stop itself" in jobs.row()["details"]
    assert rented(azure) == 1 and not billing(azure)
    cli.run("jobs", "cancel", "-y", 1)
