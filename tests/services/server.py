"""The replicas' server. It tells who it is and what it got, streams, and echoes a WebSocket.

It writes each request that it begins into the file $BEGUN, exits $LIFE seconds after its first
probe, and refuses callers who lack $OWN_KEY, where those are set.
"""

import base64
import hashlib
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

ME = {"replica": int(os.environ["SKYPILOT_SERVE_REPLICA_ID"]), "word": os.environ.get("WORD")}
HOST = os.environ.get("HOST", "127.0.0.1")
state = {"sick": False, "probe": None, "drops": 0}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        url = urlsplit(self.path)
        query = {key: float(value) for key, value in parse_qsl(url.query)}
        if url.path != "/health" and (record := os.environ.get("BEGUN")):
            with open(record, "a") as file:
                file.write(f"{self.command} {url.path}\n")
        if url.path == "/crash":
            os._exit(1)
        if url.path == "/drop":
            state["drops"] += 1
            self.close_connection = True
            return None
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        asked = {"method": self.command, "path": self.path, "body": body}
        asked["headers"] = {name.lower(): value for name, value in self.headers.items()}
        if url.path == "/socket":
            return self.echo()
        if url.path == "/stream":
            return self.stream(int(query["count"]), query["gap"])
        if url.path == "/health":
            if "LIFE" in os.environ and not state["probe"]:
                threading.Timer(float(os.environ["LIFE"]), os._exit, [1]).start()
            state["probe"] = asked
        state["sick"] |= url.path == "/fall-sick"
        time.sleep(query.get("sleep", 0))
        data = json.dumps({**ME, **asked, **state}).encode()
        data += b" " * int(query.get("megabytes", 0) * 10**6)
        self.send_response(self.status(url.path))
        self.send_header("Content-Length", len(data))
        self.end_headers()
        return self.wfile.write(data if self.command != "HEAD" else b"")

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_HEAD = answer

    def status(self, path):
        if path == "/health":
            return 500 if state["sick"] else 200
        key = os.environ.get("OWN_KEY")
        return 401 if key and self.headers["Authorization"] != f"Bearer {key}" else 200

    def stream(self, count, gap):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for number in range(count):
            time.sleep(gap if number else 0)
            event = f"data: {json.dumps({**ME, 'number': number, 'sent': time.time()})}\n\n"
            self.wfile.write(f"{len(event):x}\r\n{event}\r\n".encode())
        self.wfile.write(b"0\r\n\r\n")

    def echo(self):
        """Short text frames only."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", accept)
        self.end_headers()
        self.close_connection = True
        while head := self.rfile.read(6):
            masked = self.rfile.read(head[1] & 127)
            text = bytes(byte ^ head[2 + at % 4] for at, byte in enumerate(masked))
            self.wfile.write(bytes([0x81, len(text)]) + text)

    def log_message(self, *_):
        pass


ThreadingHTTPServer.request_queue_size = 1024
server = ThreadingHTTPServer((HOST, int(os.environ["SKY_EXT_SERVE_PORT"])), Handler)
print(f"replica {ME['replica']} listens", flush=True)
server.serve_forever()
