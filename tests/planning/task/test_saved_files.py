"""Files as people save them: the same result, or a message that names the cause."""

import re
import shutil
from pathlib import Path

import pytest

from sky_ext.config import reader
from sky_ext.task.spec import Accelerator, Limits
from sky_ext.task.task import Task

SAMPLES = Path(__file__).parent / "samples"
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "byte-order mark": lambda text: "\ufeff" + text,
    "trailing spaces": lambda text: text.replace("\n", " \t \n"),
    "no last newline": str.rstrip,
    "blank lines around": lambda text: f"\n \n{text}\n\n",
}
RETYPED = {
    "document markers": lambda text: f"---\n{text}---\n",
    "wider indents": lambda text: re.sub(r"(?m)^  (\w+:|/| {2}[a-z_]+:)", r"      \1", text),
    "quoted numbers": lambda text: re.sub(r"(?m): ([0-9.]+)$", r': "\1"', text),
    "letter case": lambda text: text.replace("runpod", "RunPod").replace("false", "FALSE"),
}


def read_sample(name, change, read):
    Path(name).write_bytes(change((SAMPLES / name).read_text(encoding="utf-8")).encode())
    if name == "config.yaml":
        return reader.read(Path(name))
    flags = ["--env-file", name] if name.endswith(".env") else [name, "--secret", "HF_TOKEN=x"]
    return read(None, *flags)


def test_the_samples_give_their_values(read):
    task = read_sample("finetune.yaml", str, read)
    assert task.run == 'torchrun --nnodes "$SKYPILOT_NUM_NODES" \\\n  train.py --lr "$RATE"\n'
    assert task.setup.endswith("<<END\npremière étape\nEND\n")
    assert list(task.envs.values())[:5] == ["3.10", "010", "no", "1e-4", "2026-03-04"]
    assert task.limits == Limits(600, None, 1200, 12 * 3600, down=True)
    assert (task.candidates[1].region, task.candidates[1].accelerator) == (
        "NO",
        Accelerator("A100-80GB", 8),
    )
    assert read_sample("train.env", str, read).envs == {
        "PYTHON": "3.10",
        "RATE": "1e-4",
        "GREETING": "it's $5, café",
        "PATTERN": "${HOME}/*.pt",
        "EMPTY": "",
    }


@pytest.mark.parametrize("name", ["finetune.yaml", "config.yaml", "train.env"])
@pytest.mark.parametrize("change", SAVED)
def test_how_a_file_was_saved_makes_no_difference(read, name, change):
    assert read_sample(name, SAVED[change], read) == read_sample(name, str, read)


@pytest.mark.parametrize("name", ["finetune.yaml", "config.yaml"])
@pytest.mark.parametrize("change", RETYPED)
def test_how_a_file_was_typed_makes_no_difference(read, name, change):
    assert read_sample(name, RETYPED[change], read) == read_sample(name, str, read)


def test_a_script_from_python_loses_its_carriage_returns_too():
    assert Task.from_dict({"run": "a\r\nb\r\n"}).run == "a\nb\n"


@pytest.mark.parametrize("name", ["Meë Tésô", "Риле", "币扳", "Momo 👨\u200d🔧"])
def test_a_name_may_be_in_any_script(read, name):
    assert read(f"name: {name}").name == name


def test_anchors_and_merge_keys_give_the_written_out_task(read):
    merged = read("""
        envs: &shared {A: 1.10}
        resources:
          labels: *shared
          any_of:
            - &base {cloud: runpod, cpus: 2}
            - {cloud: vast, <<: [{cpus: 4}, *base]}
        """)
    assert merged == read("""
        envs: {A: '1.10'}
        resources:
          labels: {A: '1.10'}
          any_of: [{cloud: runpod, cpus: 2}, {cloud: vast, cpus: 4}]
        """)


def test_a_key_given_twice_draws_a_warning_with_both_lines(read):
    task = read("run: a\nname: n\nrun: b")
    assert task.run == "b"
    assert task.notices == (
        "task.yaml, line 3: 'run' is given twice, on lines 1 and 3. The later one counts.",
    )


def test_a_script_that_yaml_joins_into_one_line_draws_a_warning(read):
    assert "write `run: |`" in read("run:\n  cd src\n  make").notices[0]
    assert not read("run:\n  make\nname: n").notices


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("resources:\n\tcpus: 1", "line 2: The line is indented with a tab"),
        ("run: |\n  a\n\tb", "line 3: The line is indented with a tab"),
        ("resources:\n\xa0\xa0cpus: 1", "non-breaking"),
        ("name:\xa0a\nrun: b", "line 1: A non-breaking space follows the colon"),
        ("name:\xa0a\n\n\nrun: b", "line 1: A non-breaking space follows the colon"),
        ("resources:\n  cpus:\xa01", "non-breaking space after its colon"),
        ("```yaml\nrun: a\n```", "line 1: The line is a Markdown fence"),
        ("name: a\nrun: echo é: b", "line 2: A key cannot start here"),
        ("name: a\nrun:b\nsetup: c", "line 2: The line is neither a key"),
        ("name: a\nrun: 'b\nsetup: c", "line 2: The quote that opens here"),
        ('workdir: "C:\\Users"', "Use single quotes"),
        ("resources: {cpus: 1\nrun: a", "line 1: What follows '[' or '{'"),
        ("name: é\nrun: \x1b[0m", "line 2: YAML does not allow the control character '\\x1b'"),
        ("name: {{ name }}", "placeholder"),
        ("run: !!python/name:os.system", "YAML tag"),
        ("run: [a, b]", "run cannot be a list"),
        ("run: a\n---\nrun: b", "line 3: A second YAML document makes a pipeline"),
        ("name: a\n---\nrun: b\n---\nrun: c", "line 5: A second YAML document makes a pipeline"),
        ("name: a\nexecution: parallel\n---\nrun: b", "line 2: A job group is not supported"),
        ("name:\xa0a\n---\nrun: b", "line 1: A non-breaking space follows the colon"),
        ("name: [a]\n---\nrun: b", "line 1: name cannot be a list"),
        ("name: a\n---\necho hello", "line 3: This is not a task"),
        ("echo hello", "not a task"),
        ("# nothing", "holds no task"),
        *(("run: é".encode(code), "not UTF-8") for code in ("utf-16", "cp1252")),
        ("run: a".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_gets_its_cause(refusal, text, words):
    assert words in refusal(text)


def test_a_name_that_windows_extended_is_still_a_task_file(read):
    shutil.copy(SAMPLES / "finetune.yaml", "my task.yaml.txt")
    assert read(None, "my task.yaml.txt", "--secret", "HF_TOKEN=x").name == "finetune"


def test_a_file_from_windows_for_another_cloud_runs_with_its_values_as_typed(cli, task_file):
    path = Path(task_file(text=""))
    text = (
        "\ufeffname: moved\nresources: {cloud: AWS, instance_type: p4d}\n"
        "envs: {A: 3.10, B: 010, C: no, D: 1e-4}\nrun: |\n  echo [$A $B \\  \n    $C $D]\n"
    )
    path.write_bytes(text.replace("\n", "\r\n").encode())
    assert "--infra" in cli.run("launch", str(path), "-y", check=False).stderr
    result = cli.run("launch", str(path), "-y", "--infra", "local")
    cli.run("down", "moved", "-y")
    assert "[3.10 010 no 1e-4]\n" in result.stdout
    assert "'p4d' is dropped" in result.stderr


@pytest.mark.parametrize(
    ("text", "name", "notices"),
    [
        ("name: a\n---\nrun: b", "a", 0),
        ("---\nname: a\nexecution: serial\n---\n---\nname:\nrun: b\n---", "a", 0),
        ("name: a\n---\nname: a\nrun: b", "a", 0),
        ("name: a\n---\nname: own\nrun: b", "own", 1),
    ],
)
def test_a_header_may_name_the_one_task_after_it(read, text, name, notices):
    task = read(text)
    assert (task.name, task.run, len(task.notices)) == (name, "b", notices)
