"""A small HTTP server for the fakes: routes, JSON and injected faults."""

import contextlib
import json
import re
import socket
import socketserver
import threading
import traceback
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from tests.fakes import network
from tests.fakes.faults import Call, Injected

KINDS = {"GET": "read", "HEAD": "read", "DELETE": "delete"}


@dataclass
class Request:
    method: str
    path: str
    query_all: dict[str, list[str]]
    headers: Message
    body: bytes
    client: str

    @property
    def query(self):
        return {name: values[-1] for name, values in self.query_all.items()}

    @property
    def json(self):
        """None when there is no body."""
        try:
            return json.loads(self.body) if self.body else None
        except ValueError as error:
            raise HttpError(400, f"The body is not JSON: {error}") from error


@dataclass
class Response:
    status: int = 200
    body: Any = None  # text, bytes, or data for JSON
    headers: dict[str, str] = field(default_factory=dict)

    def payload(self):
        if isinstance(self.body, bytes | None):
            return self.body or b""
        return (self.body if isinstance(self.body, str) else json.dumps(self.body)).encode()


class HttpError(Exception):
    def __init__(self, status, body=None, headers=None):
        super().__init__(status, body)
        self.response = Response(status, body, headers or {})


class Router:
    def __init__(self, ignore_case=False):
        self.before = lambda request: None
        self._flags = re.IGNORECASE if ignore_case else 0
        self._routes = []

    def add(self, method, path, handler, kind=None):
        """`{x}` is one segment and `{x*}` any number. The first route that matches wins."""
        pattern = re.sub(r"\\\{(\w+)\\\*\\\}", r"(?P<\1>.+)", re.escape(path))
        pattern = re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^/]+)", pattern)
        kind = kind or KINDS.get(method, "other")
        self._routes.append((method, re.compile(pattern, self._flags), path, handler, kind))

    def find(self, request):
        """The path as it was added, the call's kind, its handler and its arguments."""
        for method, pattern, path, handler, kind in self._routes:
            if method == request.method and (match := pattern.fullmatch(request.path)):
                arguments = {name: unquote(text) for name, text in match.groupdict().items()}
                return path, kind(request) if callable(kind) else kind, handler, arguments
        return request.path, "other", None, {}


def answer(cloud, router, request):
    """The cloud's response, or None if the connection is to be dropped."""
    path, kind, handler, arguments = router.find(request)
    from_node = cloud.is_node_address(request.client)
    true_reply = None

    def effect():
        nonlocal true_reply
        try:
            router.before(request)
            reply = handler(request, **arguments) if handler else cloud.error_response(404, path)
        except HttpError as error:
            reply = error.response
        reply = reply if isinstance(reply, Response) else Response(200, reply)
        # Encoded under the cloud's lock, since the body may be the fake's own live state.
        kind = "text/plain" if isinstance(reply.body, str | bytes) else "application/json"
        true_reply = Response(reply.status, reply.payload(), {"Content-Type": kind} | reply.headers)
        return true_reply

    try:
        return cloud.dispatch(Call(f"{request.method} {path}", kind, from_node, request), effect)
    except Injected as injected:
        return _spoiled(cloud, injected.fault, true_reply)


def _spoiled(cloud, fault, reply):
    if fault.kind == "lost":
        return None
    if fault.kind == "garbled":
        body = reply.body[: len(reply.body) // 2] or b'{"'
        return Response(200 if reply.status == 204 else reply.status, body, reply.headers)
    if fault.body is not None:
        return Response(fault.status, fault.body, fault.headers)
    usual = cloud.error_response(fault.status, "injected fault")
    return Response(fault.status, usual.body, usual.headers | fault.headers)


class Server(socketserver.ThreadingTCPServer):
    """Serves `respond(request)` on the hub until closed. A crash in it goes into `crashes`."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, respond, crashes, tls_context=None, port=0):
        super().__init__((network.HUB, port), _Handler)
        self.respond = respond
        self.crashes = crashes
        self.tls_context = tls_context
        self.url = f"{'https' if tls_context else 'http'}://{network.HUB}:{self.server_address[1]}"
        self._closed = False
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self):
        self._closed = True
        self.socket.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def _serve(self):
        with contextlib.suppress(OSError):
            while not self._closed:
                self.process_request(*self.get_request())

    def finish_request(self, request, client_address):
        with contextlib.suppress(OSError):  # clients get killed
            if self.tls_context:
                request = self.tls_context.wrap_socket(request, server_side=True)
            with request:
                super().finish_request(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _handle(self):
        url = urlsplit(self.path)
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        query = parse_qs(url.query, keep_blank_values=True)
        request = Request(self.command, url.path, query, self.headers, body, self.client_address[0])
        try:
            response = self.server.respond(request) if len(body) == length else None
        except Exception:
            self.server.crashes.append(traceback.format_exc())
            response = Response(500, "The fake crashed.")
        if response is None:
            self.close_connection = True
        else:
            self._send(response)

    def _send(self, response):
        payload = response.payload()
        self.send_response(response.status)
        kind = "text/plain" if isinstance(response.body, str) else "application/json"
        for name, value in {"Content-Type": kind, **response.headers}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(payload))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(payload)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = _handle

    def log_message(self, *_):
        pass
