"""Whatever the input, the reader gives a Task or a clean error."""

from pathlib import Path

import pytest
import yaml

from sky_ext.config import reader
from sky_ext.errors import TaskError, UsageError
from sky_ext.task import top_level
from sky_ext.task.forms import Either, ListOf, MapOf, Section
from sky_ext.task.task import Task
from sky_ext.task.top_level import check_file
from tests.support import tiers

SAMPLE = (Path(__file__).parent / "samples" / "finetune.yaml").read_text(encoding="utf-8")
WORDS = [
    *("", " ", ".", "~", "/", "/m", "~x", "*", "-1", "0", "1", "8+", "1e999", "nan", "٣", "1,5"),
    *("90s", "s", "1h30", "true", "none", "a", "A", "$A", "${A}", "$", "a\0", "a\nb", "\x1b[2J"),
    *("H100:8", "80GB+", ":", "a:80GB:2", "s3://b/x", "s3://", "cos://", "docker:x", "runpod/*"),
    *("volume", "hf", "COPY", "80-90", "secrets:A", "SKYPILOT_DOCKER_PASSWORD", "<<", "a" * 300),
    *(None, True, 2, 0.5, -3, 10**30, float("inf")),
]
SIGNS = [*"\t\n\r\x85\u2028\ufeff\x00 -:,[]{}#&*!|>'\"%@`?\\", "<<: ", "&a ", "*a", "---\n", "!%ff"]


def anything(rng, depth=0):
    if depth > 2 or rng.random() < 0.6:
        return rng.choice(WORDS)
    items = [anything(rng, depth + 1) for _ in range(rng.randrange(3))]
    return items if rng.random() < 0.5 else {rng.choice(WORDS): item for item in items}


def roughly(form, rng):
    """Mostly of the form's shape, so that the deeper rules are reached."""
    if rng.random() < 0.05:
        return anything(rng)
    count = rng.randrange(4)
    if isinstance(form, Either):
        return roughly(rng.choice(form.forms), rng)
    if isinstance(form, Section):
        names = rng.choices(list(form.keys), k=count)
        return {name: roughly(form.keys[name].form, rng) for name in names}
    if isinstance(form, MapOf):
        return {rng.choice(WORDS): roughly(form.item, rng) for _ in range(count)}
    if isinstance(form, ListOf):
        return [roughly(form.item, rng) for _ in range(count)]
    return anything(rng, 2)


def mangled(rng):
    text = SAMPLE.replace("null", "x")
    for _ in range(rng.randrange(1, 4)):
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(SIGNS) + text[at + rng.choice((0, 1, 30)) :]
    return text


def dumped(form, rng):
    return yaml.safe_dump(roughly(form, rng), sort_keys=False)


SOURCES = {
    "shaped": lambda rng: dumped(top_level.TASK, rng),
    "resources": lambda rng: dumped(Section({"resources": top_level.TASK_KEYS["resources"]}), rng),
    "mounts": lambda rng: dumped(
        Section({k: top_level.TASK_KEYS[k] for k in (*top_level._FILLED_KEYS, "envs")}), rng
    ),
    "mangled": mangled,
    "noise": lambda rng: "".join(rng.choices([*SIGNS, "run: ", "a"], k=rng.randrange(9))),
}


def accepted(read, path):
    try:
        read(path)
    except UsageError as error:
        assert str(path) in error.message
        assert str(error).replace("\n", "").isprintable()
        return False
    return True


@pytest.mark.parametrize("source", SOURCES)
def test_arbitrary_yaml_gives_a_task_or_a_clean_error(source, rounds=400):
    rng, path, outcomes = tiers.dice(source), Path("task.yaml"), set()
    for _ in range(rounds):
        path.write_bytes(SOURCES[source](rng).encode())
        launches = accepted(Task.from_yaml, path)
        validates = accepted(lambda file: check_file(file, lambda *_: None), path)
        assert validates or not launches
        outcomes.add(launches)
    assert outcomes == {True, False}


def test_arbitrary_yaml_gives_settings_or_a_clean_error(rounds=400):
    rng, path, outcomes = tiers.dice(0), Path("config.yaml"), set()
    for _ in range(rounds):
        path.write_text(dumped(Section(reader.KEYS), rng))
        outcomes.add(accepted(reader.read, path))
    assert outcomes == {True, False}


def doubling(template, first):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {template.replace('X', f'*a{n}')}\n" for n in range(60)
    )


def some(count, template):
    return ", ".join(template.replace("N", str(number)) for number in range(count))


PAST_A_LIMIT = {
    "1,000,000 bytes": "#" * 1_000_001,
    "30 levels": "run: " + "[" * 500_000,
    "30 levels of nesting": doubling("[X]", "x"),
    "20,000 values": doubling("[X, X, X]", "x"),
    "20,000 values, with": doubling("{<<: [X, X]}", "{k: v}"),
    "2,000,000 characters": f"run: &a {'x' * 900_000}\nenvs: {{A: *a, B: *a}}",
    "256 nodes": "num_nodes: 257",
    "2,000 ports": "resources: {ports: 1-65535}",
    "2,000 ports.": f"resources: {{ports: '{'1,' * 400_000}1'}}",
    "200 items": f"resources: {{any_of: [{some(201, 'region: rN')}]}}",
    "100 choices": f"resources: {{gpus: [{some(101, 'GN')}]}}",
    "500 candidates": f"resources: {{gpus: {{A, B, C}}, any_of: [{some(200, 'region: rN')}]}}",
    "130,000 bytes": f"envs: {{A: {'x' * 130_001}}}",
    "4,096 characters": f"envs: {{A: {'x' * 100_000}}}\nworkdir: {'$A' * 400_000}",
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_by_that_limit(refusal, limit):
    message = refusal(PAST_A_LIMIT[limit].encode())
    assert f"limit of {limit}" in message
    assert len(message) < 500


def test_a_flood_of_problems_is_cut_short(refusal):
    assert "at least 50 problems" in refusal(f"{{{some(9000, 'kN: 1')}}}")


def test_a_mapping_that_holds_itself_is_refused():
    mapping = {}
    mapping["envs"] = mapping
    with pytest.raises(TaskError, match="levels of nesting"):
        Task.from_dict(mapping)
