"""The replicas' server. It tells the witness of each request before it does anything else.

It runs on a node as `server.py HOST PORT RUN [FOLDER]`, and leaves a file in FOLDER for each POST.
"""

import os
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOST, PORT, RUN, *FOLDERS = sys.argv[1:]
LAST_BREATH = 1.5  # A doomed server exits so many seconds after its first probe.


def ask(verb, *words):
    with socket.create_connection((HOST, int(PORT))) as connection:
        connection.sendall(" ".join([verb, RUN, *words]).encode() + b"\n")
        with connection.makefile("rb") as answer:
            return answer.read()


def write(name):
    for folder in FOLDERS:
        path = Path(folder, f"run{RUN}", name)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(ask("content", f"run{RUN}/{name}", "4000"))
        ask("wrote", f"run{RUN}/{name}")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        name = self.path.strip("/")
        if name == "health":
            if ask("probed") == b"die":
                threading.Timer(LAST_BREATH, os._exit, [1]).start()
        elif ask("request", name, *self.headers.values()) == b"die":
            os._exit(1)
        elif self.rfile.read(int(self.headers.get("Content-Length", 0))):
            write(name)
        data = f"{name} {os.environ['JOB']}".encode()
        self.send_response(200)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = answer


write("started")
if os.environ["SKYPILOT_NODE_RANK"] != "0":
    threading.Event().wait()
port = int(os.environ["SKY_EXT_SERVE_PORT"])
ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
