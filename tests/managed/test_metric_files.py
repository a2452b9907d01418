"""What the head makes of a metrics file and of a log's end, whatever a job has written there."""

import json
import os

import pytest

from sky_ext.agent.jobs import last_error, logs, metric_files, metrics
from sky_ext.jobs.ranking import best, is_higher_better
from sky_ext.state.managed import JobStatus
from sky_ext.state.summaries import ManagedJob

SECRETS = logs.Secrets(["hunter2hunter2", "12345678"])
TRAINER_STATE = {
    "global_step": 2,
    "log_history": [{"loss": 2.0, "step": 1}, {"eval_loss": 1.5, "step": 2}],
    "stateful_callbacks": {"TrainerControl": {"should_save": True}},
}


def read(path, stale=None, is_whole=True):
    return metrics._reading({"path": str(path), "stale": stale}, SECRETS, is_whole)


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("m.json", '\ufeff{\n "a": {"b": 1},\n "h": [3, 2], "n": null\n}', {"a.b": 1, "h": 2}),
        ("m.json", '[{"a": 1, "b": 1}, {"a": 2}]', {"a": 2, "b": 1}),
        ("m", '{"a": 1, "b": true}\nnoise\n{"a": 2}\n{"a": 3', {"a": 2, "b": True}),
        ("m.json", '{"a": NaN, "b": -Infinity}', {"a": "NaN", "b": "-Infinity"}),
        ("m.json", '{"a": %s}' % ("9" * 5000), {"a": "Infinity"}),
        (
            "m.json",
            json.dumps(TRAINER_STATE),
            {"loss": 2, "step": 2, "eval_loss": 1.5, "global_step": 2},
        ),
        (
            "m.csv",
            "\ufeffstep,loss,val\r\n1,0.5,\r\n1,,7e-1\r\n2,nan,\r\n3,0.",
            {"step": 2, "loss": "NaN", "val": 0.7},
        ),
        ("m.csv", 'id,note\n1,x\nid,note\n007,"a,\n=b"', {"id": "007", "note": "a,\n=b"}),
        ("m.csv", "step,loss\n1,0.9\nloss,step\n0.55,2\n", {"step": 2, "loss": 0.55}),
        ("m.csv", "a,b\n1,1\nb,c,a\n2,3,4\nd\n5\n", {"a": 4, "b": 2, "c": 3, "d": 5}),
        ("m.csv", "a,b\n1,1\n2,2,2\nresumed\n\n3,3,\n", {"a": 3, "b": 3}),
        ("m.csv", ",a\n0,1\n,a\n0,2\n,a\n", {"a": 2}),
        ("m.csv", "run,loss\nx,failed\ny,2\n", {"run": "y", "loss": 2}),
        ("m.json", '{\n "a": 9\n}{\n "a": 8\n}{"a": 7},[{"a": 6}]', {"a": 6}),
        ("m.txt", "a\tb\n-1\t1_0\n", {"a": -1, "b": "1_0"}),
        (
            "m.json",
            '{"hunter2hunter2": "x\\u0068unter2hunter2", "n": 12345678}',
            {"***": "x***", "n": "***"},
        ),
        ("m.json", json.dumps({"a": "x" * 195 + "hunter2hunter2" * 9}), {"a": "x" * 195 + "*****"}),
    ],
    ids=lambda each: str(each)[:12],
)
def test_the_last_value_of_each_field_counts(tmp_path, name, text, values):
    (file := tmp_path / name).write_bytes(text.encode())

    assert read(file) == {"values": values, "trouble": ""}


@pytest.mark.parametrize(
    "data", [b"", b'{\n "a": 1,', b"[" * 100_000, b"\0\xff" * 999, b"a,b\n", b"3"], ids=len
)
@pytest.mark.parametrize("name", ["m.json", "m.csv"])
def test_a_file_without_values_gives_a_reason(tmp_path, name, data):
    (file := tmp_path / name).write_bytes(data)

    found = read(file)

    assert found["trouble"] and not found["values"]


@pytest.mark.parametrize("rows", ["2,0.5,0.7\n3,0.6,0.8\n", "2,0.5,0.7", "0.5\n"])
def test_rows_that_do_not_fit_the_header_leave_no_earlier_value_as_the_last(tmp_path, rows):
    (file := tmp_path / "m.csv").write_text(f"step,loss\n1,0.01\n{rows}")

    assert read(file)["values"] == {"step": "?", "loss": "?"} and "header" in read(file)["trouble"]


def test_a_truth_value_is_never_the_best_number():
    found = [
        ManagedJob(n, "s", JobStatus.SUCCEEDED, 0, 0, 0, 0, 0, 0, 0, 1, metrics={"loss": loss})
        for n, loss in enumerate([False, "?", 0.5])
    ]

    assert best(found, "loss").id == 2 and best(found[:2], "loss") is None


def test_only_plain_files_are_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")

    assert {read(each)["trouble"] for each in (tmp_path, tmp_path / "pipe")} == {
        "it is not a plain file"
    }


def test_utf_16_is_read_and_a_half_written_row_waits(tmp_path):
    (file := tmp_path / "m.csv").write_text("loss\n0.5\n0.2", "utf-16")

    assert [read(file, is_whole=each)["values"]["loss"] for each in (False, True)] == [0.5, 0.2]


def test_sizes_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(metric_files, "MOST_BYTES", 1 << 16)
    (rows := tmp_path / "m.csv").write_text(
        "step,loss\n" + "".join(f"{n},1\n" for n in range(20_000))
    )
    (wide := tmp_path / "m.json").write_text(
        json.dumps({"by": dict.fromkeys(range(999), 1), "loss": 2})
    )
    (large := tmp_path / "large.json").write_text(json.dumps({"a": [1] * 50_000}))

    assert read(rows)["values"] == {"step": 19_999, "loss": 1} and "last" in read(rows)["trouble"]
    assert len(read(wide)["values"]) == 200 and read(wide)["values"]["loss"] == 2
    assert "is over" in read(large)["trouble"]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("m.csv", "a,b\n1,1\n", "2,\n"), ("m.jsonl", '{"b": 1}\n', '{"a": 2}\n')],
)
def test_of_an_older_file_only_the_appended_rows_count(tmp_path, name, old, new):
    (file := tmp_path / name).write_text(old)
    stale = metrics._describe(str(file))
    assert not read(file, stale)["values"]

    file.write_text(old + new)

    assert read(file, stale)["values"] == {"a": 2}


TRACEBACK = 'Traceback (most recent call last):\n  File "t.py", line 1, in <module>\n    f()\n'
TORCHRUN = (
    "E0101 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: 1)\n"
    f"{TRACEBACK}torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n"
    "====\nt.py FAILED\n  error_file: <N/A>\n"
)


@pytest.mark.parametrize(
    ("log", "line"),
    [
        (
            f"{TRACEBACK}ValueError: bad\n\r 50%|##  | 5/10 [00:01<00:01]\n\nsky-ext: ours\n",
            "ValueError: bad",
        ),
        ("\r 50%|##  | 5/10 [00:01<00:01, 3it/s]it diverged\n", "it diverged"),
        (
            f"{TRACEBACK}RuntimeError: CUDA error: assert\nFor debugging, pass a flag\n",
            "RuntimeError: CUDA error: assert",
        ),
        (f"(head, rank=0) [rank1]: KeyError: 'x'\n{TORCHRUN}", "KeyError: 'x'"),
        (
            "/dev/.sky-ext/script-12: line 1: pyton: command not found\nbye\n",
            "line 1: pyton: command not found",
        ),
        (
            "OSError: old\nsky-ext: run exited; restart 1 of at most 2\n"
            "no data\nUserWarning: leaked\n",
            "no data",
        ),
        ("\x1b[31mError:\x1b[0m key hunter2\x1b[0mhunter2\a\u202e\n", "Error: key ***"),
        ("x" * 100_000 + "\n" + "y" * 300, "y" * 197 + "..."),
        ("sky-ext: ours\n", ""),
    ],
    ids=lambda each: each[:12],
)
def test_the_useful_line_of_a_log_is_found(tmp_path, log, line):
    (file := tmp_path / "log").write_bytes(log.encode())

    assert last_error.in_log(str(file), SECRETS) == line


def test_a_name_tells_which_way_is_better():
    higher = ["val_acc", "eval/accuracy", "mAP50", "rougeL", "F1", "pass@1", "top5", "meanReward"]
    lower = ["loss", "val.ppl", "top1_error", "reward_loss", "accumulated", "heatmap", "seconds"]

    assert [name for name in (*higher, *lower) if is_higher_better(name)] == higher
