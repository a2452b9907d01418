"""Keys and flags that a verb would drop, alone or beside another, draw a notice or a refusal."""

import pytest

from sky_ext.task import resources, top_level

LOCAL = ("--infra", "local")
VERBS = {
    "launch": ("launch", "--dryrun", *LOCAL),
    "job": ("jobs", "launch", "--dryrun", *LOCAL),
    "pool": ("jobs", "pool", "apply", "-p", "p", "--workers", "1", "--dryrun", *LOCAL),
    "service": ("serve", "up", "--dryrun", *LOCAL),
}
SERVICE = {"service": {"ports": 8000}}


def recovery(**given):
    return {"resources": {"job_recovery": given}}


@pytest.mark.parametrize(
    ("verb", "given", "code", "said"),
    [
        ("launch", {"pool": {"workers": 1}}, 2, "describes a pool"),
        ("launch", SERVICE, 0, "no gateway"),
        ("launch", recovery(strategy="none"), 0, "job_recovery is ignored"),
        ("launch", {"job": {"wait_for_scheduling_timeout": "2h"}}, 0, "timeout is ignored"),
        (
            "launch",
            {"resources": {"autostop": {"wait_for": "jobs", "idle_minutes": -1}}},
            0,
            "wait_for",
        ),
        ("launch", {"run": None, "results": {"out": "."}}, 0, "Only a job has results"),
        ("job", SERVICE, 0, "`service` is ignored"),
        ("job", {"resources": {"autostop": False}}, 0, "switching autostop off"),
        ("job", {"envs": {"SKYPILOT_JOB_RANK": 3}}, 0, "sets SKYPILOT_JOB_RANK itself"),
        ("job", {"resources": {"job_recovery": "none", "spot_recovery": "none"}}, 2, "both"),
        ("pool", SERVICE, 0, "Ignored here: service"),
        ("pool", recovery(strategy="none"), 2, "cannot be none"),
        ("pool", recovery(max_restarts_on_errors=2), 0, "Ignored here: max_restarts_on_errors"),
        ("pool", {"envs": {"CUDA_VISIBLE_DEVICES": 0}}, 2, "share machines"),
        ("service", {**SERVICE, "pool": {"workers": 1}}, 2, "describes a pool"),
        ("service", {**SERVICE, "resources": {"gpu_idle": 5}}, 0, "Ignored here: gpu_idle"),
        ("service", {**SERVICE, "inputs": "x"}, 0, "inputs is ignored"),
        ("service", {**SERVICE, "envs": {"SKY_EXT_SERVE_PORT": 1}}, 0, "itself"),
    ],
)
def test_a_plan_tells_of_a_key_that_its_verb_does_not_obey(cli, task_file, verb, given, code, said):
    result = cli.run(*VERBS[verb], task_file(**{"run": "true", **given}), check=False)

    assert result.exit_code == code and said in result.output


def test_a_new_key_is_first_judged_for_each_verb():
    """If this fails, see what each verb does with the key, and add to task/usage.py."""
    working = {
        name
        for name, key in {**top_level.TASK_KEYS, **resources.RESOURCE_KEYS}.items()
        if not key.about.startswith(("Ignored", "Not supported"))
    }
    judged = """
        name resources num_nodes race race_after workdir setup run envs secrets managed_secrets
        file_mounts volumes results notify service config pool infra cloud region zone accelerators
        gpus cpus memory instance_type use_spot disk_size ephemeral_storage disk_tier image_id
        min_cuda max_hourly_cost ports labels autostop max_cost max_duration gpu_idle job_recovery
        spot_recovery job checkpoints metrics
    """

    assert working - set(judged.split()) == set()


@pytest.mark.parametrize(
    ("command", "code", "said"),
    [
        ("launch --no-setup --repeat-setup", 2, "exclude each other"),
        ("autostop work --cancel --max-cost 5", 2, "exclude each other"),
        ("serve up web.yaml --dryrun --gateway front --port 80", 2, "exclude each other"),
        ("jobs launch true -n one -c other", 2, "exclude each other"),
        ("jobs launch true --env A=1 --sweep A=2,3", 2, "both give A"),
        ("jobs launch true --sweep CUDA_VISIBLE_DEVICES=0,1", 2, "--trial-gpus"),
        ("jobs launch true --num-jobs 2 --env CUDA_VISIBLE_DEVICES=0", 2, "--trial-gpus"),
        ("jobs launch true --sweep SKYPILOT_NUM_JOBS=1,2", 2, "sets SKYPILOT_NUM_JOBS itself"),
        ("jobs launch true --dryrun --infra local --max-parallel 2", 0, "here: --max-parallel"),
        (
            "launch true --dryrun --infra local --env SKYPILOT_NODE_RANK=1",
            0,
            "sets SKYPILOT_NODE_RANK itself",
        ),
        (
            "launch true --dryrun --infra local --secret SKYPILOT_USER=me",
            0,
            "sets SKYPILOT_USER itself",
        ),
        ("jobs queue --skip-finished --status FAILED", 2, "leaves out every FAILED job"),
        ("jobs queue -l 1 -l 2", 0, "--limit is given 2 times"),
        ("gpus --names --use-spot", 0, "--use-spot has no effect with --names"),
        ("cost-report --all --days 3", 0, "--days has no effect with --all"),
    ],
)
def test_flags_that_undo_each_other(cli, command, code, said):
    result = cli.run(*command.split(), check=False)

    assert result.exit_code == code and said in result.stderr


@pytest.mark.slow
def test_a_cluster_tells_only_of_what_it_lacks(cli, task_file):
    def task(**more):
        return task_file(resources={"infra": "local", **more.pop("resources", {})}, **more)

    same = task(setup="true", run="true", resources={"autostop": 30, "labels": {"a": "b"}})
    other = task(setup="false", run="true", race=2, resources={"max_cost": 5}, **SERVICE)
    cli.run("launch", "-c", "work", same, "-y")

    assert "Ignored" not in cli.run("exec", "work", same).stderr
    assert "Ignored" not in cli.run("launch", "-c", "work", same).stderr
    said = cli.run("exec", "work", other).stderr
    assert all(f"here: {key}" in said for key in ("race", "setup", "max_cost", "service"))
    assert "here: race" in cli.run("launch", "-c", "work", "--race", "2", "--dryrun").stderr
    assert "here: BATCH" in cli.run("start", "work", "-y", "--env", "BATCH=32").stderr


@pytest.mark.slow
def test_a_pool_tells_of_what_its_jobs_and_a_resize_cannot_change(cli):
    cli.run("jobs", "pool", "apply", "-p", "p", "--workers", "0", *LOCAL, "-y")
    cli.configure(max_duration="2h")
    flags = ("--race", "2", "--ports", "81", "-i", "9", "--max-wait", "1h", "--dryrun")

    job = cli.run("jobs", "launch", "-p", "p", "true", *flags).output
    resize = cli.run(
        "jobs", "pool", "apply", "-p", "p", "--workers", "3", "--cpus", "9", "--dryrun"
    )

    assert "Ignored here: race, ports, autostop, max_wait" in job and "after 7200 s" in job
    assert "only resizes" in resize.stderr and "resized to 3" in resize.stdout
    resized = cli.run("jobs", "pool", "apply", "-p", "p", "--workers", "0", "-y", "-o", "json")
    assert resized.json["target"] == 0


@pytest.mark.slow
def test_a_rerun_refuses_a_value_that_it_would_drop(cli):
    cli.run("jobs", "launch", *LOCAL, "--env", "BATCH=64", "-y", "exit 3", check=False)

    for flags in ("--env SKYPILOT_JOB_RANK=1", "--max-parallel 2", "--down", "-i -1", "--from 2"):
        assert cli.run("jobs", "rerun", "1", "-y", *flags.split(), check=False).exit_code == 2

    assert cli.run("jobs", "logs", "1", "--no-follow").stdout.count("running on") == 1
    assert cli.run("jobs", "rerun", "1", "-y", "--env", "BATCH=64", check=False).exit_code == 3
