"""A cloud's warning before it takes a spot machine."""

import pytest

from tests.fakes.waiting import eventually
from tests.support.buckets import mounted

pytestmark = pytest.mark.slow

SAVES = """
[ ! -e ~/saved/last ] || exec echo "resumed from $(cat ~/saved/last)"
trap 'sleep 1; echo "the warning" >~/saved/last; exit 0' TERM
echo began
while :; do sleep 0.1; done
"""


@pytest.mark.parametrize("name", ["azure", "nebius"])
def test_a_job_that_saves_and_exits_0_is_recovered(cli, jobs, with_rclone, store, task_file, name):
    cloud = with_rclone(name)
    store.put("runs", {})
    cli.configure(plan_timeout=120)
    recovery = {"max_restarts_on_errors": 3, "recover_on_exit_codes": [75]}
    resources = {**cloud.one_node, "use_spot": True, "job_recovery": recovery}
    mounts = {"~/saved": mounted("s3://runs")}
    jobs.launch(
        "-d", task_file(resources=resources, file_mounts=mounts, run=SAVES, **store.variables)
    )
    jobs.until_logged("began")
    (old,) = cloud.nodes

    cloud.preempt(old, notice=60)
    record, saved = "cat /home/*/.sky_ext/jobs/1.json", {"last": "the warning\n"}
    eventually(lambda: store.files("runs") == saved, 50, lambda: old.machine.run(record))
    if name == "nebius":  # its sshd has gone with the shutdown, so the controller waits for this
        eventually(lambda: '"cause": "lost"' in old.machine.run(record))
        cloud.preempt(old)

    row = jobs.until("SUCCEEDED")
    assert (row["recoveries"], row["restarts"]) == (1, 0)
    assert jobs.log().count("began") == 1 and "resumed from the warning" in jobs.log()
    jobs.until_over()


@pytest.mark.parametrize("image", [None, "docker:fakes/plain:1"])
def test_only_the_warned_vm_ends_its_job(cli, azure, task_file, image):
    azure.boot_delay = 0
    cli.configure(plan_timeout=120)
    resources = {**azure.one_node, "use_spot": True, "image_id": image}
    run = "trap 'echo warned; exit 0' TERM; echo began; while :; do sleep 0.1; done"
    launch = cli.start("launch", "-y", task_file(resources=resources, run=run))
    launch.wait_for("began", 150)
    (vm,) = azure.nodes

    def polls():
        return sum("scheduledevents" in call.name for call in azure.calls)

    vm.events, before = [{"EventType": "Preempt", "Resources": ["another-vm"]}], polls()
    eventually(lambda: polls() > before + 3)
    assert not launch.ended
    azure.preempt(vm, notice=60)

    result = launch.wait()
    assert result.exit_code == 75 and "warned" in result.stdout and "gave notice" in result.stderr
