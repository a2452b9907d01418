"""The kit's API client, on a server that has one listing: errors, retries, paging and keys."""

from operator import itemgetter

import pytest

from sky_ext import errors, waiting
from sky_ext.provision import kit, retry
from sky_ext.provision.retry import Throttled, Transient
from tests.fakes import faults
from tests.fakes.cloud import FakeCloud
from tests.fakes.web import Router

SECRET = "acme_secret"


class Server(FakeCloud):
    name = "acme"

    def start(self):
        super().start()
        self.nodes, self.env, router = [], {}, Router()
        router.add("GET", "/things", lambda _: {"things": [1]})
        self.url = self.serve(router)


class Api(kit.HttpApi):
    cloud = "Acme"


@pytest.fixture
def pauses(monkeypatch):
    asked = []
    monkeypatch.setattr(waiting, "sleep", asked.append)
    return asked


@pytest.fixture
def server(fakes, cloud_env):
    with Server() as cloud:
        yield cloud


@pytest.fixture
def things(server, pauses):
    api = Api(server.url, kit.Key(SECRET, "ACME_KEY"))
    return lambda **more: api.call("list things", "GET", "/things", itemgetter("things"), **more)


@pytest.mark.parametrize(
    ("status", "error", "words"),
    [
        (302, kit.Refused, "did not list things"),
        (400, kit.Refused, "did not list things"),
        (401, errors.CredentialsRejected, "rejects the API key in ACME_KEY"),
        (402, errors.LowBalance, "Add credit"),
        (403, kit.Forbidden, "may not list things"),
        (404, kit.NotFound, "did not list things"),
        (408, Transient, "run the command again"),
        (429, Throttled, "rate-limiting"),
        (503, Transient, "run the command again"),
    ],
)
def test_a_status_names_the_next_move_and_only_a_passing_one_is_retried(
    server, things, status, error, words
):
    server.inject(faults.status(status, {"message": "its words"}), times=None)

    with pytest.raises(errors.CloudError, match=words) as raised:
        things()

    assert type(raised.value) is error
    assert f"HTTP {status}: its words" in raised.value.message
    assert len(server.calls) == (retry.ATTEMPTS if issubclass(error, Transient) else 1)


@pytest.mark.parametrize(
    "fault",
    [
        faults.lost_reply(),
        faults.garbled(),
        faults.html_502(),
        faults.status(200, {}),
        faults.status(200, []),
    ],
)
def test_a_spoiled_reply_is_asked_for_again_unless_the_call_is_a_create(server, things, fault):
    server.inject(fault)
    assert things() == [1]

    server.inject(fault)
    with pytest.raises(Transient):
        things(on=Throttled)


def test_lasting_502s_end_after_growing_pauses_with_a_short_message(server, things, pauses):
    server.inject(faults.html_502(), times=None)

    with pytest.raises(errors.CloudUnreachable, match="HTTP 502") as raised:
        things()

    assert "<html" not in str(raised.value)
    assert len(pauses) == retry.ATTEMPTS - 1 and pauses == sorted(pauses)


def test_a_429_is_waited_out_at_the_clouds_pace_even_by_a_create(server, things, pauses):
    server.inject(faults.throttled(12))

    assert things(on=Throttled) == [1]
    assert pauses == [12]


def test_a_pause_that_is_too_long_is_reported_at_once(server, things):
    server.inject(faults.throttled(1800), times=None)

    with pytest.raises(Throttled, match="again in 1800 s"):
        things()

    assert len(server.calls) == 1


def test_a_server_that_never_answers_does_not_hang_us(server, things, monkeypatch):
    monkeypatch.setattr(kit.api, "READ_TIMEOUT", 0.05)
    server.inject(faults.hang(), times=None)

    with pytest.raises(errors.CloudUnreachable, match=r"No answer from Acme.*ReadTimeout"):
        things()


def test_a_reply_that_quotes_the_key_or_a_password_passes_neither_on(server, things):
    server.inject(faults.status(401, {"detail": f'token {SECRET} and "é\\ are unknown'}))

    with pytest.raises(errors.CredentialsRejected, match=r"token \*\*\* and \*\*\* are unknown"):
        things(secrets=['"é\\'])


def test_a_netrc_does_not_replace_the_key(server, things, cli):
    (cli.home / ".netrc").write_text("default login me password other\n")

    things()

    assert server.calls[0].request.headers["Authorization"] == f"Bearer {SECRET}"


def test_a_listing_is_whole_only_after_its_last_page():
    pages = {None: kit.Page([1], "a"), "a": kit.Page([], "b"), "b": kit.Page([2], total=2)}

    assert kit.list_pages("Acme", pages.get) == [1, 2]


@pytest.mark.parametrize("second", [kit.Page([2], "a"), kit.Page([2], total=3)])
def test_pages_that_go_round_or_do_not_add_up_are_an_error(second):
    with pytest.raises(kit.PartialListing):
        kit.list_pages("Acme", {None: kit.Page([1], "a"), "a": second}.get)


@pytest.fixture
def find_key(tmp_path, monkeypatch):
    monkeypatch.delenv("ACME_KEY", raising=False)
    files = [tmp_path / "first", tmp_path / "second"]
    return lambda: kit.find_key("Acme", "ACME_KEY", files, "Make one.")


def test_the_variable_wins_over_the_files_and_what_is_empty_is_passed_over(
    find_key, tmp_path, monkeypatch
):
    with pytest.raises(errors.CredentialsMissing, match=r"(?s)ACME_KEY or .*second.*Make one"):
        find_key()

    (tmp_path / "first").write_text("\n")
    (tmp_path / "second").write_bytes("\ufeffsaved\r\n".encode())
    monkeypatch.setenv("ACME_KEY", "")
    assert find_key() == kit.Key("saved", str(tmp_path / "second"))

    monkeypatch.setenv("ACME_KEY", "exported\r\n")
    assert find_key() == kit.Key("exported", "ACME_KEY")


@pytest.mark.parametrize("text", [f"# my key\n{SECRET}\n", f"{SECRET}é"])
def test_a_file_with_more_than_the_key_is_named_but_not_quoted(find_key, tmp_path, text):
    (tmp_path / "first").write_text(text, encoding="utf-8")

    with pytest.raises(errors.CredentialsRejected, match="only the key") as raised:
        find_key()

    assert str(tmp_path / "first") in str(raised.value) and SECRET not in str(raised.value)


def test_a_file_that_cannot_be_read_is_not_passed_over(find_key, tmp_path):
    (tmp_path / "first").mkdir()

    with pytest.raises(errors.CredentialsRejected, match=r"Cannot read .*first"):
        find_key()
