"""A service's whole life, short enough for the quick tier."""

from tests.fakes.waiting import eventually


def test_a_service_answers_is_updated_and_leaves_nothing(cli, web, pods):
    web.resources = pods.one_node

    web.up(word="one")
    assert web.ask()["word"] == "one"
    assert web.request(Authorization=None).status == 401

    web.update(word="two")
    assert web.ask()["word"] == "two"

    web.down()
    assert pods.holdings() == []
    eventually(lambda: not cli.controller())
