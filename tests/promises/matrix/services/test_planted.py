"""Planted faults, which show each check of a service's row failing."""

import dataclasses
import functools

import pytest

from tests.promises.matrix import play as jobs
from tests.promises.matrix import rows
from tests.promises.matrix.services import mishaps
from tests.promises.matrix.services.checks import play

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROW = rows.Row("single", "mount_inside", "runpod", "none")


def first(kind, method):
    return next(request for request in kind.callers.requests if request.method == method)


def rent_another_machine(scene):
    scene.run("launch", "-y", "-c", "extra", *scene.write({"resources": scene.resources}))


def send_a_post_again(scene, kind):
    kind.callers.send(first(kind, "POST"))


def send_a_get_twice_more(scene, kind):
    for _ in range(2):
        kind.callers.send(first(kind, "GET"))


def answer_in_the_servers_place(scene, kind):
    request = kind.callers.prepare("POST", owed=True)
    request.status, request.text = 200, "request1 one"


def refuse_a_request(scene, kind):
    kind.callers.call(Authorization=None)


def rent_beyond_the_plan(scene, kind):
    rent_another_machine(scene)
    scene.run("down", "-y", "extra")


def spread_the_token(scene, kind):
    token = kind.web.token
    scene.cloud.nodes[0].machine.run(f"echo {token} >/var/log/debug")
    (scene.cli.state / "logs/requests.log").write_text(token)
    kind.callers.call(X_Copy=token)


def lose_a_saved_file(scene, kind):
    close = kind.close

    @functools.cache
    def close_and_spoil():
        result = close()
        scene.store.put("matrix", {"runs/run0/request1": "half"})
        return dataclasses.replace(result, exit_code=1)

    kind.close = close_and_spoil


# These do not hide each other, so one row has them all, which saves a service for each.
PLANTED = {
    send_a_post_again: [("once", "POST /request1 was begun 2 times")],
    send_a_get_twice_more: [("once", "GET /request2 was begun 3 times")],
    answer_in_the_servers_place: [("once", "no server began it"), ("apart", "got the answer")],
    refuse_a_request: [("served", "got 401")],
    rent_beyond_the_plan: [("bill", "a plan said at most"), ("bounded", "2 machines were rented")],
    spread_the_token: [
        ("secrets", "the token is in a node's upper/var/log/debug"),
        ("secrets", "the token is in this computer's logs/requests.log"),
        ("secrets", "the token is in a server's headers"),
    ],
    lose_a_saved_file: [
        ("whole", "run0/request1 is 4 of"),
        ("truth", "`serve down` exited with 1, and left 0 things"),
        ("truth", "a last `serve down` exited with 1"),
    ],
}


def unfound(expected, broken):
    return [
        (promise, words)
        for promise, words in expected
        if not any(name == promise and words in seen for name, seen in broken)
    ]


def test_the_row_passes_with_nothing_planted(stage_row):
    assert play(*stage_row(ROW)) == []


def test_each_planted_fault_is_found(stage_row):
    scene, kind, mishap = stage_row(ROW)

    def spoiled(scene, kind):
        mishap(scene, kind)
        for plant in PLANTED:
            plant(scene, kind)

    broken = play(scene, kind, spoiled)

    assert not unfound([each for found in PLANTED.values() for each in found], broken), broken


def test_a_machine_that_the_service_hides_and_leaves_is_found(stage_row, monkeypatch):
    scene, kind, _ = stage_row(ROW._replace(output="nothing"))

    def spoiled(scene, kind):
        kind.up()
        rent_another_machine(scene)
        monkeypatch.setattr(jobs, "TIME_TO_REST", 1)
        kind.expect_serving("one")

    broken = play(scene, kind, spoiled)

    expected = [("truth", "2 machines bill"), ("truth", "exited with 0"), ("bill", "still bills")]
    assert not unfound(expected, broken), broken


def test_a_machine_that_is_rented_while_the_user_only_reads_is_found(stage_row):
    scene, kind, _ = stage_row(ROW._replace(output="nothing"))

    def spoiled(scene, kind):
        rented = kind.expect_no_bill()
        kind.up()
        mishaps.stays_at_zero(kind, rented, "NO_REPLICA")

    assert ("bill", "a command that only reads rented a machine") in play(scene, kind, spoiled)
