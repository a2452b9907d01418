import subprocess
import sys
from pathlib import Path

import pytest

from sky_ext.cli.arguments import read_limits, read_secrets
from sky_ext.errors import TaskError
from sky_ext.task.spec import Accelerator, Amount, GitSource, Limits, Resources
from sky_ext.task.task import Task


def test_flags_override_the_file(read):
    task = read(
        "{name: a, num_nodes: 1, resources: {gpus: [T4, L4], cpus: 2, use_spot: true, ports: 1}}",
        *("-n", "b", "--num-nodes", "3", "--infra", "vast/US", "--gpus", "H100:2", "-t", "big"),
        *("--cpus", "8+", "--memory", "64", "--disk-size", "1TB", "--disk-tier", "best"),
        *("--no-use-spot", "--image-id", "docker:x", "--ports", "80", "--ports", "90-91"),
        *("--min-cuda", "12.8", "--max-hourly-cost", "9", "--workdir", "."),
        *("--config", "vast.datacenter_only=true"),
    )
    assert (task.name, task.num_nodes, task.workdir, task.ordered) == ("b", 3, Path.cwd(), False)
    assert task.cloud_settings == {"vast": {"datacenter_only": "true"}}
    assert task.candidates == (
        Resources(
            cloud="vast",
            region="US",
            instance_type="big",
            accelerator=Accelerator("H100", 2),
            cpus=Amount(8, True),
            memory_gb=Amount(64),
            use_spot=False,
            disk_gb=1024,
            disk_tier="best",
            image_id="docker:x",
            min_cuda=(12, 8),
            max_hourly_cost=9,
            ports=(80, 90, 91),
        ),
    )


def test_none_takes_the_files_value_away(read):
    text = "resources: {gpus: L4, image_id: x, ports: 80}"
    task = read(text, "--gpus", "none", "--image-id", "None", "--ports", "none")
    assert task.candidates == (Resources(),)


@pytest.mark.parametrize(
    ("resources", "expected", "dropped"),
    [
        ("{infra: aws/r/z, instance_type: p4d, image_id: ami-1}", {}, ["p4d", "ami-1"]),
        ("{cloud: gcp, image_id: {r: one, s: two}}", {}, ["by region"]),
        ("{image_id: ami-1}", {}, ["ami-1"]),
        ("{cloud: aws, image_id: 'docker:a'}", {"image_id": "docker:a"}, []),
        ("{cloud: runpod, image_id: runpod/base}", {"image_id": "docker:runpod/base"}, []),
        ("{infra: azure/eastus, instance_type: NC6}", {"instance_type": "NC6"}, []),
        ("{instance_type: NC6}", {"instance_type": "NC6"}, []),
        ("{any_of: [cloud: aws, infra: gcp/r]}", {}, []),
    ],
)
def test_infra_replaces_all_that_belongs_to_the_files_cloud(read, resources, expected, dropped):
    task = read(f"resources: {resources}", "--infra", "Azure")
    assert task.candidates == (Resources(cloud="azure", **expected),)
    assert len(task.notices) == len(dropped)
    assert all(name in notice for name, notice in zip(dropped, task.notices, strict=True))


def test_the_old_flags_for_a_place_work(read):
    text = "resources: {infra: runpod/US/US-TX-3}"
    assert read(text, "--region", "SE").candidates == (Resources("runpod", "SE"),)
    assert read(text, "--cloud", "azure", "--zone", "1").candidates == (
        Resources("azure", None, "1"),
    )


def test_git_flags_replace_the_workdir_or_its_ref(read):
    assert read("workdir: gone", "--git-url", "u").workdir == GitSource("u")
    assert read("workdir: {url: u, ref: a}", "--git-ref", "b").workdir == GitSource("u", "b")


@pytest.mark.parametrize("flag", ["--network-tier", "--local-disk", "--priority"])
def test_a_flag_that_is_only_a_hint_draws_a_notice(read, flag):
    (notice,) = read(None, flag, "1").notices
    assert notice.startswith(f"{flag} is ignored.")


@pytest.mark.parametrize(
    ("resources", "flags", "expected"),
    [
        ("{}", ["-i", "5", "--wait-for", "jobs"], Limits(300, "jobs")),
        ("{}", ["--idle-minutes", "2s"], Limits(2)),
        ("{autostop: 5}", ["-i", "-1"], Limits(-1, down=False)),
        ("{}", ["--down"], Limits(60, down=True)),
        ("{autostop: 5}", ["--down"], Limits(300, down=True)),
        ("{max_cost: 3}", ["--down"], Limits(max_cost=3, down=True)),
        ("{max_cost: 3}", ["--max-cost", "4", "--max-duration", "2h"], Limits(None, None, 4, 7200)),
    ],
)
def test_limit_flags_go_over_the_files_limits(read, resources, flags, expected):
    assert read(f"resources: {resources}", *flags).limits == expected


def test_commands_without_a_task_get_just_what_the_flags_give():
    assert read_limits({"down": True, "max_cost": "2"}) == Limits(max_cost=2, down=True)
    assert read_secrets({"env": ["A=1"], "secret": ["B=x=y"]}) == {"A": "1", "B": "x=y"}


def test_start_can_be_given_the_registry_password_alone():
    name = "SKYPILOT_DOCKER_PASSWORD"
    assert read_secrets({"secret": [f"{name}=x"]}) == {name: "x"}


@pytest.mark.parametrize(
    ("words", "script"),
    [
        ([], None),
        (["echo $A | wc"], "echo $A | wc"),
        (["cat a.yaml"], "cat a.yaml"),
        (["echo", "$A", "|", "wc"], "echo $A | wc"),
        (["--", "python", "-c", "print(1)", "a b", ""], "python -c 'print(1)' 'a b' ''"),
    ],
)
def test_a_command_becomes_the_run_script(read, words, script):
    assert read(None, *words) == Task(run=script)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian.YML"], "Cannot read trian.YML: No such file"),
        (["a.yaml", "b"], "nothing can follow it"),
        (["--num-nodes", "0"], "--num-nodes: '0' is not a number of nodes"),
        (["--max-duration", "5"], "--max-duration: '5' has no unit"),
        (["--infra", "a", "--region", "b"], "infra and region cannot be given together"),
        (["--git-ref", "main"], "git repository is not named"),
        (["--git-url", "u", "--workdir", "."], "exclude each other"),
        (["--git-url=--upload-pack=x"], "is not a git URL"),
        (["--config", "other.yaml"], "takes one setting"),
    ],
)
def test_a_wrong_argument_is_named(refusal, words, message):
    assert message in refusal(None, *words)


def test_the_python_api_reads_what_a_file_does(read):
    expected = read("{workdir: ., envs: {N: 1}, resources: {gpus: {L4, T4}, max_cost: 2.5}}")
    mapping = {"workdir": Path(), "resources": {"gpus": {"T4", "L4"}}}
    assert Task.from_dict(mapping, envs={"N": 1}, max_cost=2.5) == expected
    assert Task.from_yaml("task.yaml") == expected
    with pytest.raises(TaskError, match="Did you mean 'infra'"):
        Task.from_yaml("task.yaml", infr="vast")


@pytest.mark.parametrize(("argument", "loaded"), [("true", "[]"), ("task.yaml", "['yaml']")])
def test_reading_imports_no_library_that_it_can_do_without(argument, loaded):
    Path("task.yaml").write_text("resources: {gpus: L4}")
    code = f"""if True:
        import sys
        from sky_ext.cli.arguments import read_task
        read_task([{argument!r}], {{}})
        print(sorted({{"yaml", "dotenv"}} & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == loaded
