"""What a pipeline's header shares with its tasks, and how long a job waits for a machine."""

from pathlib import Path

import pytest
import yaml

import sky_ext
from sky_ext.errors import TaskError, UsageError
from sky_ext.task import usage
from sky_ext.task.task import read_pipeline

WAIT = "job: {wait_for_scheduling_timeout: 2h}"
MAX_WAIT = "resources: {job_recovery: {max_wait: 30m}}"


def write(*documents):
    Path("p.yaml").write_text("\n---\n".join(documents))
    return Path("p.yaml")


def shared(header, own, **flags):
    """The task with these keys of its own, under this header."""
    return read_pipeline(write(header, f"run: a\n{own}", "run: b"), flags)[1][0]


def test_tasks_win_over_the_header_and_flags_over_both():
    path = write(
        "name: all\nenvs: {A: header, B: header, C: header}\nsecrets: {S: header}\nnum_nodes: 2\n"
        "resources: {gpus: H100, disk_size: 300}\nfile_mounts: {/in: s3://data/$B}",
        "name: one\nrun: a\nenvs: {B: own, C: own, S: own}\nresources: {accelerators: L4}\n"
        "file_mounts: {/more: s3://more}",
        "run: b\nenvs:\nresources:\nnum_nodes: 3",
    )

    name, (one, two) = read_pipeline(path, {"envs": {"C": "flag"}, "use_spot": True})

    assert (name, one.name, two.name) == ("all", "one", None)
    assert one.envs == {"A": "header", "B": "own", "C": "flag"}
    assert two.envs == {"A": "header", "B": "header", "C": "flag"}
    assert (one.secrets, two.secrets) == ({"S": "own"}, {"S": "header"})
    assert (one.num_nodes, two.num_nodes) == (2, 3)
    nodes = [(str(c.accelerator), c.disk_gb, c.use_spot) for c in one.candidates + two.candidates]
    assert nodes == [("L4:1", 300, True), ("H100:1", 300, True)]
    assert [(each.name, each.prefix) for each in one.buckets] == [("data", "own"), ("more", "")]
    assert [(each.name, each.prefix) for each in two.buckets] == [("data", "header")]
    assert sky_ext.validate(path) == ()


@pytest.mark.parametrize(
    ("header", "own", "same_as"),
    [
        ("gpus: H100, cpus: 8+", "accelerators: null", "cpus: 8+"),
        ("infra: runpod/US/US-KS-2", "region: RO", "infra: runpod/RO"),
        ("infra: runpod/US", "zone: US-KS-2", "infra: runpod/US/US-KS-2"),
        ("infra: runpod/US", "cloud: vast", "cloud: vast"),
        ("cloud: runpod, region: US", "infra: vast", "cloud: vast"),
        ("ephemeral_storage: 500", "disk_size: 50", "disk_size: 50"),
        ("labels: {a: 1, b: 1}", "labels: {b: 2}", "labels: {a: 1, b: 2}"),
        (
            "any_of: [{cloud: vast, gpus: L4}, {cloud: azure}]",
            "accelerators: T4",
            "gpus: T4, any_of: [cloud: vast, cloud: azure]",
        ),
        (
            "any_of: [cpus: 2, cpus: 4]",
            "ordered: [cpus: 8, cpus: 6]",
            "ordered: [cpus: 8, cpus: 6]",
        ),
        ("gpus: [L4, T4]", "ordered: [gpus: A10, gpus: A40]", "gpus: [A10, A40]"),
        (
            "job_recovery: {max_wait: 1h, keep_failed: 5m}, max_cost: 9",
            "job_recovery: {max_wait: 2h}",
            "job_recovery: {max_wait: 2h, keep_failed: 5m}, max_cost: 9",
        ),
    ],
)
def test_a_tasks_resources_win_however_they_are_spelled(read, header, own, same_as):
    task = shared(f"resources: {{{header}}}", f"resources: {{{own}}}")

    assert task == read(f"run: a\nresources: {{{same_as}}}")


def test_cloud_settings_are_merged_key_by_key():
    task = shared("config: {azure: {a: 1, b: 1}, vast: {c: 1}}", "config: {azure: {b: 2}}")

    assert task.cloud_settings == {"azure": {"a": "1", "b": "2"}, "vast": {"c": "1"}}


def test_a_header_shares_with_a_single_task_too(read):
    task = read("envs: {A: 1}\nresources: {gpus: L4}\n---\nrun: a")

    assert (task.envs, str(task.candidates[0].accelerator)) == ({"A": "1"}, "L4:1")


def test_a_first_setup_is_a_task_unless_it_says_that_it_is_a_header():
    _, tasks = read_pipeline(write("setup: s", "run: a", "run: b"), {})
    assert [task.setup for task in tasks] == ["s", None, None]
    assert "execution: serial" in tasks[0].notices[0]

    _, tasks = read_pipeline(write("setup: s\nexecution: serial", "run: a", "run: b"), {})
    assert [task.setup for task in tasks] == ["s", "s"]


@pytest.mark.parametrize(
    ("documents", "words"),
    [
        (["name: p", "run: a", "name: two"], "line 5: Document 3, 'two', has nothing to run"),
        (["run: ' '", "run: a"], "line 1: Document 1 has nothing to run"),
        (["run: a", "envs: {A: 1}", "run: b"], "line 3: Document 2 has nothing to run"),
        (["run: a", "run: b\npool: {workers: 1}"], "Document 2 describes a pool"),
        (["name: 2026", "run: a", "run: b"], "2026 would be taken for an id"),
        (["rnu: a", "run: a", "run: b"], "line 1: 'rnu' is not a key"),
        (["num_nodes: x", "run: a\nnum_nodes: 1", "run: b\nnum_nodes: 1"], "line 1: num_nodes"),
        (["run: a\nnum_nodes: x", "run: b\nnum_nodes: y"], "has 2 problems"),
        (
            ["run: a\nresults: {/v/out: .}", "run: b\nfile_mounts: {/v: {source: 's3://bucket'}}"],
            "task 2 has a bucket or volume at /v",
        ),
    ],
)
def test_validate_refuses_what_jobs_launch_refuses(documents, words):
    path = write(*documents)

    with pytest.raises(TaskError, match=rf"(?s)^p\.yaml.*{words}"):
        sky_ext.validate(path)
    with pytest.raises(UsageError, match=words):
        name, tasks = sky_ext.jobs.read_pipeline(path)
        sky_ext.jobs.plan(tasks, name=name)


def test_validate_lets_a_bucket_that_is_named_at_launch_carry_the_results():
    first = "run: a\nresults: {out: .}"
    second = "run: cat out/model\nfile_mounts: {out: $BUCKET}"

    assert sky_ext.validate(write("workdir: .\nenvs: {BUCKET: }", first, second)) == ()


@pytest.mark.parametrize(("value", "seconds"), [("2h", 7200), (600, 600), ("1w", 604800)])
def test_skypilots_scheduling_timeout_is_max_wait(read, value, seconds):
    task = read(yaml.dump({"job": {"wait_for_scheduling_timeout": value}}))

    assert (task.recovery.max_wait, task.notices) == (seconds, ())
    assert task.recovery.strategy == "EAGER_NEXT_REGION"


def test_the_timeout_must_agree_with_max_wait_and_gives_way_to_the_flag(read, refusal):
    assert "line 1: job.wait_for_scheduling_timeout and" in refusal(f"{WAIT}\n{MAX_WAIT}")
    assert read(f"{WAIT}\n{MAX_WAIT.replace('30m', '120m')}").recovery.max_wait == 7200
    assert "above zero" in refusal(WAIT.replace("2h", "0"))
    assert read("job: {}").recovery is None
    assert shared(WAIT, "", job_recovery={"max_wait": "1m"}).recovery.max_wait == 60
    assert shared(WAIT, MAX_WAIT).recovery.max_wait == 1800
    assert shared(MAX_WAIT, WAIT).recovery.max_wait == 7200


def test_verbs_that_cannot_use_the_timeout_name_it(read):
    task = read(WAIT)

    said = [task.cluster_notices, usage.review(task, "pool job"), usage.review(task, "service")]

    for (notice,) in said:
        assert "job.wait_for_scheduling_timeout" in notice
    assert usage.review(task, "job") == []
