"""Only an explicit "everything" means all, and a wrong argument is refused at once."""

import inspect
import pickle
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import sky_ext
from sky_ext import Limits, Task, jobs
from sky_ext.errors import UsageError

FUNCTIONS = [
    each
    for module in (sky_ext, jobs)
    for each in map(module.__getattribute__, [n for n in module.__all__ if hasattr(module, n)])
    if inspect.isfunction(each) and each is not jobs.reporting
]
MANAGED = """
import sky_ext
from sky_ext import jobs

task = sky_ext.Task.from_dict({"resources": {"infra": "local"}, "run": "sleep 600"})
jobs.launch(task, "three", num_jobs=3, max_parallel=1, detach=True)
for nothing in (jobs.cancel, jobs.queue, jobs.wait, jobs.logs, jobs.rerun, jobs.pool_status):
    assert nothing([]) == [], nothing
assert jobs.cancel([2]) == [2]
assert [job.status for job in jobs.wait({2})] == ["CANCELLED"]
assert jobs.cancel(each for each in [3]) == [3]
jobs.wait(3)
assert jobs.cancel(everything=True) == [1]
jobs.wait("three")
"""
CLUSTER = """
import sky_ext

task = sky_ext.Task.from_dict({"resources": {"infra": "local"}, "run": "sleep 600"})
sky_ext.launch(task, "work", detach=True)
sky_ext.exec("work", task, detach=True)
assert sky_ext.cancel("work", []) == []
assert sky_ext.cancel("work", range(2, 3)) == [2]
assert sky_ext.cancel("work", everything=True) == [1]
sky_ext.down("work")
"""


@pytest.fixture(autouse=True)
def untouched_home(tmp_path, monkeypatch):
    monkeypatch.setenv("SKY_EXT_HOME", str(tmp_path / "state"))
    yield
    assert not (tmp_path / "state").exists()


@pytest.mark.slow
@pytest.mark.parametrize("program", [MANAGED, CLUSTER], ids=["managed", "cluster"])
def test_a_list_means_its_jobs_and_an_empty_one_none(cli, program):
    subprocess.run([sys.executable, "-c", program], env=cli.environment(), check=True, timeout=150)


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda each: each.__name__)
def test_every_parameter_refuses_a_value_of_another_type(function):
    hints, parameters = typing.get_type_hints(function), inspect.signature(function).parameters
    samples = {"task": Task(run="true"), "limits": None, "size_gb": 1, "workers": 1, "jobs": []}
    needed = {
        name: samples.get(name, "word")
        for name, each in parameters.items()
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    }
    for name, each in parameters.items():
        if each.kind is each.VAR_KEYWORD:
            continue
        for wrong in (object(), "no" if hints[name] in (bool, bool | None) else True):
            given = [wrong] if each.kind is each.VAR_POSITIONAL else []
            with pytest.raises(UsageError, match=f"`{name}` has the wrong type"):
                function(*given, **({} if given else {**needed, name: wrong}))


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: jobs.cancel(), "either jobs, a pool or all"),
        (lambda: jobs.cancel([], everything=True), "either jobs, a pool or all"),
        (lambda: jobs.cancel(None), "wrong type: None"),
        (lambda: jobs.cancel(2.0), "wrong type: float"),
        (lambda: jobs.cancel([[2]]), "wrong type: list"),
        (lambda: jobs.cancel([2, True]), "list that holds bool"),
        (lambda: jobs.cancel({"id": 2}), "wrong type: dict"),
        (lambda: jobs.cancel(b"2"), "wrong type: bytes"),
        (lambda: jobs.cancel([""]), "empty text"),
        (lambda: jobs.cancel(pool=""), "empty text"),
        (lambda: jobs.queue(newest=0), "cannot be 0"),
        (lambda: jobs.plan(Task(run="true"), num_jobs="3"), "`num_jobs` has the wrong type"),
        (lambda: jobs.plan(Task(run="true"), pool=""), "empty text"),
        (lambda: sky_ext.cancel("work"), "everything=True"),
        (lambda: sky_ext.cancel("work", None), "everything=True"),
        (lambda: sky_ext.cancel("work", [1], everything=True), "either"),
        (lambda: sky_ext.cancel("work", "12"), "wrong type: str"),
        (lambda: sky_ext.status("work"), "wrong type: str"),
        (lambda: sky_ext.status([]), "empty list"),
        (lambda: sky_ext.down(" "), "empty text"),
        (lambda: sky_ext.serve_down("web", replica=False), "wrong type: bool"),
        (lambda: sky_ext.launch(Task(), setup="no"), "not a known choice"),
        (lambda: sky_ext.launch(Task(workdir=".")), "`Task.workdir` has the wrong type"),
        (lambda: sky_ext.autostop("work", Limits(down="no")), "`Limits.down` has the wrong type"),
    ],
)
def test_a_doubtful_call_is_refused(call, said):
    with pytest.raises(UsageError, match=said):
        call()


def test_an_error_never_shows_a_value():
    with pytest.raises(UsageError) as caught:
        sky_ext.start("work", secrets="TOKEN=hush")

    assert "hush" not in str(caught.value)


def test_a_function_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(sky_ext.down)) is sky_ext.down


def test_a_path_may_be_text_or_a_path(task_file):
    file = task_file(run="true")

    assert sky_ext.validate(file) == sky_ext.validate(Path(file)) == ()


@pytest.mark.parametrize(
    "command",
    [
        *("down _", "stop _", "start _", "autostop _ --down", "cancel _ 1", "cancel work _"),
        *("jobs cancel _", "jobs cancel -n _ --all", "jobs cancel -p _ --all", "jobs rerun -n _"),
        *("jobs pool down _", "serve down _", "gateway down _", "volumes delete _"),
        *("jobs launch -p _ true", "launch --workdir _ true", "launch --max-cost _ true"),
    ],
)
def test_an_unset_shell_variable_selects_nothing(cli, command):
    words = ["" if word == "_" else word for word in command.split()]

    refused = cli.run(*words, "-y", check=False)

    assert refused.exit_code == 2 and "is given an empty value" in refused.stderr
