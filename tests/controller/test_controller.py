"""The rented controller, installed by pip on the fakes' machines."""

from functools import partial

import pytest

from tests.fakes.command import fork_server
from tests.fakes.waiting import eventually
from tests.support.rented import NAME, story, up, working

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.usefixtures("index")]

NEWER = "from sky_ext.controller.remote import installing; installing.fingerprint = lambda: 'new'"
WAIT = "until [ -e /tmp/go ]; do sleep 0.2; done"


def test_with_the_laptop_dead_a_preempted_job_finishes_and_leaves_a_stopped_controller(
    cli, jobs, azure, task_file
):
    azure.add_identity("renter", "Owner")
    trust = "REQUESTS_CA_BUNDLE=/etc/ssl/certs/ca-certificates.crt"
    _, controller = up(cli, azure, "--identity", "renter", "--key", trust, "-i", "0.3")
    own = set(azure.holdings())
    (cli.cwd / "input").write_text("as submitted")
    task = task_file(
        resources={**azure.one_node, "use_spot": True},
        workdir=str(cli.cwd),
        secrets={"TOKEN": "s3cret-of-the-job"},
        results={"out": str(cli.home / "runs")},
        run=f'touch /tmp/begun; echo began; {WAIT}; echo "$(cat input) ${{#TOKEN}}" >out',
    )
    plan = " ".join(jobs.launch("-d", task).stderr.split())
    assert "this computer may sleep" in plan and "recovery pauses" not in plan
    assert not cli.controller()
    fork_server().ask("end all")
    (cli.cwd / "input").write_text("edited later")

    first = working(azure, controller)
    search = f"grep -rlF -e s3cret-of-the-job -e '{azure.secret}' /home /var/lib/cloud || :"
    assert controller.machine.run(search) == ""
    azure.preempt(first)
    working(azure, controller, first).machine.run("touch /tmp/go")

    eventually(lambda: not azure.is_billing(controller), 240, lambda: story(controller))
    assert azure.nodes == [controller] and set(azure.holdings()) == own
    assert not (cli.home / "runs").exists()
    assert [row["status"] for row in cli.status(refresh=True).values()] == ["STOPPED"]
    assert not azure.is_billing(controller)

    listed = cli.run("jobs", "queue", "-o", "json", timeout=300)
    assert f"Starting {NAME}" in listed.stderr
    assert [(row["status"], row["recoveries"]) for row in listed.json] == [("SUCCEEDED", 1)]
    assert (cli.home / "runs/out").read_text() == "as submitted 17\n"
    assert f"arrived in {cli.home}/runs/out" in str(listed.json[0]["remarks"])

    cli.run("controller", "down", "-y")
    assert azure.holdings() == [] and cli.status() == {}
    assert jobs.rows() == listed.json and jobs.log().count("began") == 2
    assert len(cli.run("cost-report", "-o", "json").json) == 3


def test_jobs_commands_work_through_it_and_it_resumes_after_a_reboot(cli, jobs, pods, task_file):
    jobs.launch("--infra", "local", "-n", "before", "echo ran here")
    _, controller = up(cli, pods, "--key", f"RUNPOD_API_KEY={pods.second_key()}")
    pod = ("--infra", "runpod", "--gpus", "L4")

    flags = ("--sweep", "CODE=0,3", "--max-parallel", 1, "--results", "out=trials")
    sweep = jobs.launch(
        "-n", "codes", *pod, *flags, "echo $CODE | tee out; exit $CODE", check=False
    )
    assert sweep.exit_code == 3 and "(job 3) 3" in sweep.stdout and "1 FAILED" in sweep.stderr
    assert (cli.cwd / "trials/job-3/out").read_text() == "3\n"
    assert cli.run("jobs", "rerun", "-y", "codes", check=False).exit_code == 3
    assert jobs.log(3).count("running on") == 2 and "ran here" in jobs.log(1)
    assert jobs.launch("--infra", "local", "-d", "-o", "json", "true").json[0]["id"] == 4

    secret = {"env": {"TOKEN": "given again"}}
    run = 'echo "$TOKEN" >/tmp/begun; sleep 900'
    jobs.launch("-d", "-n", "long", *pod, "--secret", "TOKEN", run, **secret)
    first = working(pods, controller)
    rows = cli.status(refresh=True)
    assert "managed job 5, on the rented" in rows["long-5-1"]["keeper"] and len(rows) == 2
    assert "managed job 5" in cli.run("controller", "status").stdout
    assert "Managed job 5 (long, RUNNING): $0.6" in cli.run("status").stdout
    cli.start = partial(cli.start, prelude=NEWER)
    assert "Installing this version" in cli.run("jobs", "queue", timeout=600).stderr
    assert "long-5-1" in controller.machine.run("~/.sky_ext/controller/sky-ext status")
    for words in (("controller", "down"), ("down", NAME)):
        assert "has work: managed job 5" in cli.run(*words, "-y", check=False).stderr

    pods.restart_node(controller)
    pods.preempt(first)
    eventually(lambda: first not in pods.nodes, 120, lambda: story(controller))
    eventually(lambda: "lacks the secret TOKEN" in jobs.rows()[-1]["details"], 120, jobs.rows)
    cli.run("jobs", "queue", **secret)
    second = working(pods, controller, first)
    assert eventually(lambda: second.machine.run("cat /tmp/begun")) == "given again\n"

    cli.run("down", "-y", "long-5-2")
    assert cli.run("jobs", "logs", 5, check=False).exit_code == 130
    assert pods.nodes == [controller]
    cli.run("down", "-y", "--all")
    assert pods.holdings() == []
    statuses = ["SUCCEEDED", "SUCCEEDED", "FAILED", "SUCCEEDED", "CANCELLED"]
    assert [row["status"] for row in jobs.rows()] == statuses
    assert "went with the rented" in cli.run("jobs", "rerun", "-y", 3, check=False).stderr


def test_a_key_file_a_pool_and_a_controller_that_is_lost(cli, jobs, nebius, task_file):
    result, controller = up(cli, nebius, "--key", "RUNPOD_API_KEY=wrong", check=False)
    assert result.exit_code and "can rent on no cloud" in " ".join(result.stderr.split())
    assert "not set up" in cli.run("status").stdout
    (cli.cwd / "key.json").write_text(nebius.iam.issue_key(nebius.tenant.subject))
    place = ("--key-file", ".nebius/credentials.json=key.json")
    assert "rent on nebius" in cli.run("controller", "up", "-y", *place, timeout=600).stderr

    pool = task_file(pool={"workers": 1}, resources=nebius.one_node, setup="echo is set up")
    cli.run("jobs", "pool", "apply", "-y", "-p", "gpus", pool)
    jobs.launch("-d", "--pool", "gpus", "touch /tmp/begun; sleep 900")
    worker = working(nebius, controller)
    assert "is set up" in cli.run("jobs", "pool", "logs", "gpus").stdout
    assert cli.run("jobs", "pool", "status", "-o", "json").json[0]["status"] == "READY"

    nebius.delete_node(controller)
    rows = cli.status(refresh=True)
    (orphan,) = [name for name, row in rows.items() if row["status"] == "ORPHAN"]
    cli.run("controller", "down", "-y", "--force")
    assert "controller was deleted" in jobs.rows()[0]["details"] and nebius.nodes == [worker]
    cli.run("down", "-y", orphan)
    assert nebius.holdings() == []
