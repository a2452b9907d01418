"""`validate`, the schema for editors, and the docs' table of keys."""

import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from sky_ext.task import top_level
from sky_ext.task.forms import Either, Ignored, MapOf, Refused, Section, Settings

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs" / "tasks.md").read_text(encoding="utf-8")
SAMPLE = ROOT / "tests" / "planning" / "task" / "samples" / "finetune.yaml"
FATES = {
    key: fate
    for cell, fate in re.findall(r"(?m)^\| (`.*?`) \| (works|ignored|refused) \|", PAGE)
    for key in re.findall(r"`(.*?)`", cell)
}


def test_validate_lists_all_problems_of_all_files_with_line_and_fix(cli, task_file):
    bad = task_file(
        text="name: a\n"
        "accelerators: L4\n"
        "resources:\n"
        "  acelerators: L4\n"
        "  memory: lots\n"
        "volume_mounts: {}\n"
        "file_mounts: {/m: {name: $B, mode: mont}}\n"
        "config:\n"
        "  vast:\n"
        "    datacenter_only: perhaps\n"
    )
    result = cli.run("validate", bad, "gone.yaml", str(SAMPLE), check=False)
    assert (result.exit_code, result.stdout) == (2, f"{SAMPLE} is valid.\n")
    assert re.findall(r"line (\d+):", result.stderr) == ["2", "4", "5", "6", "7", "10"]
    for words in ("belongs under `resources`", "mean 'accelerators'?", "Cannot read gone.yaml"):
        assert words in result.stderr


def test_validate_needs_no_cloud_no_paths_and_no_values(cli, task_file):
    path = task_file(
        text="resources: {any_of: [{cloud: aws, gpus: A10g}, {infra: runpd}, {gpus: H1000}]}\n"
        "workdir: ~/not/here\n"
        "envs: {STORE: , BUCKET: ''}\n"
        "secrets: {SKYPILOT_DOCKER_PASSWORD: }\n"
        "file_mounts: {/a: gone, /b: {name: $BUCKET, store: $STORE}, /c: 's3://$OTHER'}\n"
        "config: {gcp: {labels: {}}}\n"
    )
    result = cli.run("validate", path)
    assert result.stdout == f"{path} is valid.\n"
    for words in ("skip the cloud 'aws'", "mean 'runpod'?", "H1000", "gcp is ignored"):
        assert words in result.stderr


def test_the_schema_takes_good_files_and_marks_mistakes(cli):
    schema = cli.run("validate", "--schema").json
    jsonschema.Draft7Validator.check_schema(schema)
    editor = jsonschema.Draft7Validator(schema)
    for path in (SAMPLE, *(ROOT / "examples").glob("*.yaml")):
        data = yaml.safe_load(path.read_text(encoding="utf-8"))
        editor.validate(json.loads(json.dumps(data, default=str)))  # editors know no dates
    editor.validate({"file_mounts": {"/m": {"name": "b", "store": "$S", "mode": "copy"}}})
    for wrong in ({"rnu": "a"}, {"volume_mounts": {}}, {"resources": {"disk_tier": "fast"}}):
        assert not editor.is_valid(wrong)


def fates_in(form, place=""):
    if isinstance(form, Either):
        for each in form.forms:
            yield from fates_in(each, place)
    elif isinstance(form, MapOf):
        yield from fates_in(form.item, f"{place}*.")
    elif isinstance(form, Section | Settings):
        for name, key in form.keys.items():
            yield (
                place + name,
                {Ignored: "ignored", Refused: "refused"}.get(type(key.form), "works"),
            )
            yield from fates_in(key.form, f"{place}{name}.")


def test_the_docs_give_every_key_its_true_fate():
    fates = {key: fate for key, fate in fates_in(top_level.TASK) if ".spot_recovery." not in key}
    assert fates == FATES


@pytest.mark.parametrize("key", [key for key, fate in FATES.items() if fate != "works"])
def test_a_key_that_does_not_work_is_named(read, refusal, key):
    task, path = 1, key.replace("*", "/m")
    for name in reversed(path.split(".")):
        task = {name: task}
    if "file_mounts" in task:
        task["file_mounts"]["/m"]["source"] = "s3://b"
    if FATES[key] == "refused":
        assert re.search(rf"{path} is not supported\.\n\w", refusal(yaml.dump(task)))
    else:
        (notice,) = read(yaml.dump(task)).notices
        assert f"{path} is ignored. " in notice


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("managed_secrets: [T: {mount_path: /t}]", "mount_path is not supported"),
        ("resources: {any_of: [autostop: {hook: x}]}", "Hooks are not run"),
    ],
)
def test_a_refused_key_is_named_inside_a_list_too(refusal, text, words):
    assert words in refusal(text)


def test_the_docs_example_is_a_task(read):
    example = PAGE.split("```yaml\n")[1].split("```")[0]
    assert read(example, "--secret", "HF_TOKEN=x").notices == ()
