"""Where in a bucket the results of several jobs end up."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from sky_ext.agent.buckets import rclone, result_copies, result_upload
from sky_ext.agent.buckets.rclone import Failure
from sky_ext.agent.jobs import outcomes
from tests.data.buckets.conftest import quiet, tree

pytestmark = pytest.mark.slow


@pytest.fixture
def send(options, tmp_path, monkeypatch):
    """Uploads a job's files, which hold its key. A larger `ended` is later."""
    monkeypatch.setattr(outcomes, "note_fetch", lambda: None)
    monkeypatch.setattr(rclone, "choose_program", lambda *_: [])

    def upload(key, ended, names="model/a model/b", succeeded=True, label=None, to="v1", job=0):
        folder = tmp_path / f"staged-{key}-{ended}"
        for path in (folder / name for name in names.split()):
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(key)
        place = {"url": f"s3://runs/{to}", "location": f"runs/{to}"}
        result_upload._remote(place).configure(options)
        owner = {"key": key, "label": label or key, "succeeded": succeeded, "ended": ended}
        owner["record"] = job and {"job": job, "submitted": 0.5}
        return result_upload.upload(place, [str(folder)], owner).remarks

    return upload


def at(folder, key, names="model/a model/b"):
    return {f"{folder}/{name}": key for name in names.split()}


def test_the_newest_success_has_the_path_and_each_other_job_a_folder(store, send):
    assert send("one", 1, "model/a model/old notes") == []
    assert send("two", 3) == ["the results of one at s3://runs/v1 moved to s3://runs/v1/one"]
    assert "in s3://runs/v1/failed, since" in send("failed", 4, succeeded=False)[0]
    assert "which ended later" in send("late", 2, label="one")[0]
    assert send("other", 5, "scores") == []
    store.uploads.clear()
    send("two", 3)

    assert store.uploads == []
    assert store.files("runs") == {
        **at("v1", "two"),
        **at("v1", "other", "scores"),
        **at("v1/one", "one", "model/a model/old notes"),
        **at("v1/failed", "failed"),
        **at("v1/one-2", "late"),
    }
    assert not [key for key in store.files("runs", records=True) if "model/." in key]


def test_what_no_record_explains_is_moved_whole_and_only_by_a_success(store, send):
    store.put("runs", {**at("v1", "?", "model/a model/old"), "v1/unrelated": "?"})

    send("failed", 1, succeeded=False)
    assert "moved to s3://runs/v1/earlier" in send("good", 2)[0]

    assert store.files("runs") == {
        **at("v1", "good"),
        **at("v1/failed", "failed"),
        **at("v1/earlier", "?", "model/a model/old"),
        "v1/unrelated": "?",
    }


@pytest.mark.timeout(600)
def test_a_cut_after_any_write_loses_nothing_and_the_next_try_ends_the_same(store, send):
    old = "model/a model/old"
    for count in itertools.count(2):
        store.put("runs", at(f"v{count}", "?", old))
        refused = store.cut_after(count)
        with suppress(Failure):
            send("new", 2, to=f"v{count}")
        store.refuse_writes(False)
        here = {text for key, text in store.files("runs").items() if f"v{count}/model/" in key}
        assert len(here) <= 1, f"cut at {refused[:1]}"

        send("new", 2, to=f"v{count}")
        found = {key: it for key, it in store.files("runs").items() if key.startswith(f"v{count}/")}
        assert found == {**at(f"v{count}", "new"), **at(f"v{count}/earlier", "?", old)}, refused
        if not refused:
            break
    assert count > 8


def test_jobs_that_end_at_once_do_not_mix(store, send):
    with ThreadPoolExecutor() as pool:
        list(pool.map(send, ("one", "two", "three"), (1, 2, 3)))

    assert store.files("runs") == at("v1", "three") | at("v1/two", "two") | at("v1/one", "one")


def test_a_machine_that_was_lost_with_the_lock_holds_nobody_up_for_good(store, send, monkeypatch):
    monkeypatch.setattr(result_upload, "_LOST_SECONDS", 1)
    store.put("runs", {"v1/.sky-ext/results/locks/0.json": '{"version": 1, "beat": "last"}'})

    send("job", 1)

    assert sorted(store.files("runs", records=True)) == [
        "v1/.sky-ext/results/ledger.json",
        *at("v1", "job"),
    ]


def test_a_key_that_may_neither_delete_nor_copy_loses_and_mixes_nothing(store, send):
    store.refuse = lambda ask: "DELETE" in ask.method or "X-Amz-Copy-Source" in ask.headers

    send("one", 1)
    send("two", 2)
    assert "the key may not move" in send("fewer", 3, "model/a")[0]

    expected = at("v1", "two") | at("v1/one", "one") | at("v1/fewer", "fewer", "model/a")
    assert store.files("runs") == expected


def test_links_arrive_as_data(store, send, tmp_path):
    (model := tmp_path / "staged-job-1/model").mkdir(parents=True)
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/9.pt").write_text("job")
    for name, target in {"best": "../../outside/9.pt", "all": "../../outside", "loop": "."}.items():
        (model / name).symlink_to(target)

    send("job", 1, "")

    assert store.files("runs") == at("v1", "job", "model/best model/all/9.pt")


@pytest.mark.full
@pytest.mark.timeout(600)
def test_a_copy_made_at_any_moment_of_a_move_has_the_results_that_it_counts_on(
    store, send, mirror, tmp_path
):
    for count in itertools.count(2):
        send("old", 1, "model/a model/old", to=f"v{count}", job=1)
        refused = store.cut_after(count)
        with suppress(Failure):
            send("new", 2, to=f"v{count}", job=2)
        store.refuse_writes(False)
        copy = mirror(f"runs/v{count}/model", f"copy{count}")
        wanted = {"location": f"runs/v{count}", "job": 1, "submitted": 0.5, "stage": 0}

        copy.pull(True, quiet)
        for fault in result_copies.faults(copy.remote, [{**wanted, "names": ["model"]}]):
            copy.exchange(fault.name, fault.source, fault.is_foreign, quiet)

        assert tree(tmp_path / f"copy{count}") == {"a": "old", "old": "old"}, refused
        if not refused:
            break
    assert count > 8
