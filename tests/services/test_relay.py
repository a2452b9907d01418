"""The station's relay adds a byte only to a dropped request, and loses no answer."""

import socket
from contextlib import closing

import pytest

from sky_ext.agent.serve.tunnel import Relay

ASKED = b"GET / HTTP/1.1\r\n\r\n"


@pytest.fixture
def ends(tmp_path, monkeypatch):
    """A caller's connection to a relay, and the server's end of it."""
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as caller:
        listener.bind("server.sock")
        listener.listen()
        with closing(Relay("relay.sock", "server.sock")):
            caller.connect("relay.sock")
            with listener.accept()[0] as server:
                caller.settimeout(20)
                server.settimeout(20)
                yield caller, server


def passes(data, source, sink):
    source.sendall(data)
    assert sink.recv(len(data), socket.MSG_WAITALL) == data


def rest_of(connection):
    with connection.makefile("rb") as file:
        return file.read()


@pytest.mark.parametrize(
    ("last", "added"),
    [(ASKED, b"\n"), (b"", b""), (b"\x81\x80mask", b""), (b"the rest of an upload", b"")],
)
def test_only_a_request_with_no_answer_ends_in_an_added_byte(ends, last, added):
    caller, server = ends
    passes(ASKED, caller, server)
    passes(b"answer", server, caller)
    if last:
        passes(last, caller, server)

    server.close()

    assert rest_of(caller) == added


def test_an_early_refusal_reaches_a_caller_that_is_still_uploading(ends):
    caller, server = ends
    passes(ASKED, caller, server)
    server.sendall(b"too large")
    server.close()

    caller.sendall(bytes(20_000_000))

    assert rest_of(caller) == b"too large"


def test_the_server_sees_a_caller_leave(ends):
    caller, server = ends
    passes(ASKED, caller, server)

    caller.close()

    assert rest_of(server) == b""
