"""An S3 server in the fakes' network: moto, behind a gate that knows one key and can refuse."""

import itertools
import threading
from urllib.parse import parse_qs

from moto.core import DEFAULT_ACCOUNT_ID
from moto.s3.models import s3_backends
from moto.server import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.wrappers import Request, Response

from tests.fakes import network

KEY_ID, SECRET = "TESTKEYID", "test-secret/7f3a+91"
_DENIED = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


def is_record(key):
    return "/.sky-ext/" in f"/{key}"


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


class Store:
    def __init__(self):
        self.key_id = KEY_ID  # signatures are not checked
        self.public = set()  # buckets that anybody may read
        self.refuse = lambda request: False
        self.uploads, self.downloads, self.deletions = [], [], []  # of "bucket/key", less records
        self._app = create_backend_app("s3")
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._server = make_server(network.HUB, 0, self._gate, True, request_handler=_Quiet)
        self.url = f"http://{network.HUB}:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self._server.shutdown()
        s3_backends.reset()

    @property
    def variables(self):
        """A task's `envs` and `secrets` for this store."""
        secrets = {"AWS_ACCESS_KEY_ID": self.key_id, "AWS_SECRET_ACCESS_KEY": SECRET}
        return {"envs": {"AWS_ENDPOINT_URL": self.url}, "secrets": secrets}

    def put(self, bucket, files):
        if bucket not in self._backend.buckets:
            self._backend.create_bucket(bucket, "us-east-1")
        for key, text in files.items():
            self._backend.put_object(bucket, key, text.encode())

    def files(self, bucket, records=False):
        """None if there is no such bucket. sky-ext's `records` are left out unless asked for."""
        if not (found := self._backend.buckets.get(bucket)):
            return None
        keys = [key for key in list(found.keys) if records or not is_record(key)]
        return {key: it.value.decode() for key in keys if (it := found.keys.get(key))}

    def cut_after(self, count):
        """Let so many writes through, as a machine does that is then lost. Lists those refused."""
        numbers, refused = itertools.count(), []

        def refuse(request):
            if request.method in ("GET", "HEAD") or next(numbers) < count:
                return False
            refused.append(request.path)
            return True

        self.refuse = refuse
        return refused

    def refuse_writes(self, refusing=True):
        self.refuse = lambda request: refusing and request.method not in ("GET", "HEAD")

    def _gate(self, environ, start_response):
        request = Request(environ)
        bucket, _, key = request.path[1:].partition("/")
        # Newer rclones upload through presigned URLs.
        signed = request.headers.get("Authorization", "")
        signed += "".join(parse_qs(request.query_string.decode()).get("X-Amz-Credential", ()))
        reads = request.method in ("GET", "HEAD")
        allowed = f"{self.key_id}/" in signed if signed else reads and bucket in self.public
        if not allowed or self.refuse(request):
            request.get_data()
            return Response(_DENIED, 403, mimetype="application/xml")(environ, start_response)
        log = {"PUT": self.uploads, "GET": self.downloads, "DELETE": self.deletions}
        is_copy = "X-Amz-Copy-Source" in request.headers
        if key and request.method in log and not (is_record(key) or is_copy):
            log[request.method].append(f"{bucket}/{key}")
        environ.setdefault("HTTP_AUTHORIZATION", "public")  # moto would apply its own ACLs
        return self._app(environ, start_response)
