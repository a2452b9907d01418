"""The job queue, gang start and cancelling."""

import json

import pytest

from tests.fakes.waiting import eventually

HOLD = "until [ -e ~/go ]; do sleep 0.05; done"


def test_jobs_get_gpus_by_count_and_wait_in_order(cli, on_local, statuses):
    on_local(resources={"accelerators": "L4:3"})
    run = f"echo $CUDA_VISIBLE_DEVICES; {HOLD}"
    ids = [cli.run("exec", "work", "-d", "--gpus", f"L4:{n}", run).stdout for n in (2, 2, 1)]
    assert ids == ["1\n", "2\n", "3\n"]

    # The third would fit, but may not overtake. A job with no GPUs waits for none.
    assert statuses() == ["RUNNING", "PENDING", "PENDING"]
    cli.run("exec", "work", "touch ~/go")

    logs = [cli.run("logs", "work", job).stdout for job in (1, 2, 3)]
    assert logs == ["0,1\n", "0,1\n", "2\n"]


def test_setup_ends_everywhere_before_run_starts_and_ranks_get_skypilots_variables(on_local, cli):
    marks = cli.cwd / "marks"
    marks.mkdir()
    result = on_local(
        num_nodes=3,
        envs={"MARKS": str(marks)},
        setup='sleep 0.$((SKYPILOT_SETUP_NODE_RANK * 3)); touch "$MARKS/$SKYPILOT_SETUP_NODE_RANK"',
        run='echo $(ls "$MARKS") $SKYPILOT_NODE_RANK/$SKYPILOT_NUM_NODES $SKYPILOT_NODE_IPS\n'
        'echo "$SKYPILOT_CLUSTER_INFO" > "$MARKS.json"',
    )

    addresses = " ".join(["127.0.0.1"] * 3)
    assert sorted(result.stdout.splitlines()) == [
        f"(head, rank=0) 0 1 2 0/3 {addresses}",
        f"(worker1, rank=1) 0 1 2 1/3 {addresses}",
        f"(worker2, rank=2) 0 1 2 2/3 {addresses}",
    ]
    info = json.loads((cli.cwd / "marks.json").read_text())
    assert info == {"cluster_name": "work", "cloud": "local", "region": None, "zone": None}


def test_a_failing_rank_stops_the_rest_and_gives_the_command_its_code(on_local):
    run = 'if [ $SKYPILOT_NODE_RANK = 1 ]; then exit 7; fi; sleep 100; echo "too late"'
    result = on_local(num_nodes=2, run=run, check=False)

    assert result.exit_code == 7
    assert "rank 1 (worker1) exited with code 7" in result.stderr
    assert "too late" not in result.stdout


def test_a_failed_setup_runs_nothing_keeps_the_cluster_and_is_tried_again(on_local, statuses):
    task = {"setup": "[ -e tried ] || { touch tried; exit 4; }", "run": "echo ran"}

    failed = on_local(**task, check=False)
    assert (failed.exit_code, failed.stdout) == (4, "")
    assert "sky-ext down work" in failed.stderr

    assert on_local(**task).stdout == "ran\n"
    assert statuses() == ["FAILED_SETUP", "SUCCEEDED"]


def test_setup_is_skipped_only_while_it_and_the_files_it_names_are_unchanged(on_local, cli):
    (cli.cwd / "requirements.txt").write_text("one\n")
    task = {"workdir": str(cli.cwd), "setup": "cat requirements.txt", "run": "true"}

    assert on_local(**task).stdout == "one\n"
    again = on_local(**task)
    assert again.stdout == ""
    assert "Setup was skipped" in again.stderr
    assert on_local("--repeat-setup", **task).stdout == "one\n"
    (cli.cwd / "requirements.txt").write_text("two\n")
    assert on_local("--no-setup", **task).stdout == ""
    assert on_local(**task).stdout == "two\n"


def test_run_sees_what_setup_added_to_bashrc_and_the_tasks_variables_win(on_pod):
    setup = "echo 'export ADDED=yes OWN=bashrc; conda() { echo conda $1; }' >> ~/.bashrc"
    result = on_pod(envs={"OWN": "task"}, setup=setup, run="echo $ADDED $OWN; conda activate")

    assert result.stdout == "yes task\nconda activate\n"


@pytest.mark.slow
def test_cancel_ends_whole_trees_and_a_finished_jobs_daemons_stay(cli, runpod, on_pod, statuses):
    def sleepers():
        return [sorted(pod.machine.run("ps -o args= -C sleep").split()) for pod in runpod.pods]

    on_pod(num_nodes=2, run="(while echo chatter; do sleep 0.1; done; touch ~/died) & sleep 7001 &")
    escape = (
        "setsid sleep 7002 & (env -i nohup sleep 7002 &); trap '' TERM; echo started; sleep 7002"
    )
    cli.run("exec", "work", "--num-nodes", 2, "-d", escape)
    eventually(lambda: all(each.count("7002") == 3 for each in sleepers()))

    cli.run("cancel", "work", 2)

    assert statuses() == ["SUCCEEDED", "CANCELLED"]
    assert all("7001" in each and "7002" not in each for each in sleepers())
    assert not any(pod.machine.path("/root/died").exists() for pod in runpod.pods)
    assert cli.run("logs", "work", 2, "--status", check=False).exit_code == 103


def test_a_worker_that_dies_fails_the_job_by_name(cli, runpod, on_pod):
    on_pod("-d", num_nodes=2, run="echo started; sleep 7003")
    following = cli.start("logs", "work")
    following.wait_for("rank=1) started")

    runpod.pods[1].machine.run("pkill -9 -x sky-ext")

    result = following.wait()
    assert result.exit_code == 75
    assert "rank 1 (worker1) was lost" in result.stderr
    assert "7003" not in runpod.pods[0].machine.run("ps -e -o args=")
    eventually(lambda: "7003" not in runpod.pods[1].machine.run("ps -e -o args="))


def test_after_a_restart_a_job_that_died_is_failed(cli, runpod, on_pod, statuses):
    on_pod("-d", run="echo before; sleep 7004")
    cli.run("exec", "work", "-d", "--gpus", "L4", "echo never")
    eventually(lambda: cli.run("logs", "work", 1, "--no-follow").stdout)

    runpod.restart_node(runpod.pods[0])
    eventually(lambda: cli.status(refresh=True)["work"]["status"] == "UP")

    assert statuses() == ["FAILED", "FAILED"]
    result = cli.run("logs", "work", 1, check=False)
    assert (result.stdout, result.exit_code) == ("before\n", 75)
    assert "restarted" in result.stderr


def test_two_execs_at_once_get_a_job_each(cli, on_pod):
    on_pod()
    meet = (
        "touch ~/{0}; until [ -e ~/{1} ]; do sleep 0.05; done; echo {0} $SKYPILOT_INTERNAL_JOB_ID"
    )
    running = [cli.start("exec", "work", meet.format(*pair)) for pair in ("ab", "ba")]

    said = [each.wait(check=True).stdout.split() for each in running]

    assert [name for name, _ in said] == ["a", "b"]
    assert sorted(job for _, job in said) == ["1", "2"]


def test_exec_refuses_more_than_the_cluster_has(cli, on_pod, statuses):
    on_pod()

    result = cli.run("exec", "work", "--gpus", "L4:2", "true", check=False)

    assert result.exit_code == 1
    assert "asks for L4:2, and the cluster has L4:1" in result.stderr
    assert statuses() == []
