"""One port that speaks gRPC to the SDK and plain HTTP to the VMs. Handlers see JSON."""

import contextlib
import functools
import importlib
import json
import os
import socket
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

# Before gRPC loads: its fork handlers and logs would disturb every subprocess of the tests.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc
from nebius.api.google.rpc import Status
from nebius.api.nebius.common.v1 import REGISTRY

from tests.fakes import web
from tests.fakes.faults import Call, Injected

KINDS = {"Create": "create", "Delete": "delete", "Stop": "stop", "Start": "start"}


class Refusal(Exception):
    """An error as Nebius gives it: a status code, and at most one typed detail."""

    def __init__(self, code, message, **detail):
        super().__init__(code, message)
        self.code, self.message, self.detail = grpc.StatusCode[code], message, detail

    def status(self):
        details = [
            {
                "@type": "type.googleapis.com/nebius.common.v1.ServiceError",
                "service": "compute",
                "code": field.title().replace("_", ""),
                field: value,
            }
            for field, value in self.detail.items()
        ]
        return {"code": self.code.value[0], "message": self.message, "details": details}


class Server(web.Server):
    def __init__(self, cloud, router, handle):
        """`handle(service, method, request, headers)` answers a gRPC call."""
        self._socket_file = str(cloud.home / "grpc")
        self._pool = ThreadPoolExecutor(64)
        self._grpc = grpc.server(self._pool, handlers=[_Handler(cloud, handle)])
        self._grpc.add_insecure_port(f"unix:{self._socket_file}")
        self._grpc.start()
        super().__init__(functools.partial(web.answer, cloud, router), cloud.crashes)

    def close(self):
        super().close()
        self._grpc.stop(None).wait()
        self._pool.shutdown()

    def finish_request(self, client, address):
        with contextlib.suppress(OSError):
            if client.recv(3, socket.MSG_PEEK | socket.MSG_WAITALL) != b"PRI":  # HTTP/2's greeting
                super().finish_request(client, address)
                return
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with client, socket.socket(socket.AF_UNIX) as server:
                server.connect(self._socket_file)
                threading.Thread(target=_relay, args=(client, server), daemon=True).start()
                _relay(server, client)


def _relay(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class _Handler(grpc.GenericRpcHandler):
    def __init__(self, cloud, handle):
        self._cloud, self._handle = cloud, handle

    def service(self, details):
        return grpc.unary_unary_rpc_method_handler(functools.partial(self._serve, details.method))

    def _serve(self, path, payload, context):
        try:
            return self._answer(path, payload, dict(context.invocation_metadata()))
        except Refusal as error:
            refusal = error
        except Injected as injected:
            if injected.fault.kind == "garbled":
                return b"\x0a\x7fcut short"  # a field that promises 127 bytes
            refusal = _refusal_for(injected.fault)
        except Exception:
            self._cloud.crashes.append(traceback.format_exc())
            refusal = Refusal("INTERNAL", "The fake crashed.")
        status = Status.from_json(json.dumps(refusal.status())).SerializeToString()
        context.set_trailing_metadata([("grpc-status-details-bin", status)])
        return context.abort(refusal.code, refusal.message)

    def _answer(self, path, payload, headers):
        service, method, request_type, reply_type = _signature(path)
        request = request_type.FromString(payload).to_json(preserving_proto_field_name=True)
        request = json.loads(request)
        if service == "Instance" and method in KINDS:
            kind = KINDS[method]
        else:
            kind = "other" if method in (*KINDS, "Exchange") else "read"

        def effect():
            return json.dumps(self._handle(service, method, request, headers))

        reply = self._cloud.dispatch(Call(f"{service}/{method}", kind, request=request), effect)
        return _encode(reply_type, reply)


@functools.lru_cache(256)
def _encode(reply_type, text):
    """Cached, since the SDK's protobuf is slow Python and the same lists recur."""
    return reply_type.from_json(text).SerializeToString()


@functools.cache
def _signature(path):
    """From a path such as /nebius.compute.v1.InstanceService/Create."""
    _, full_name, method = path.split("/")
    package, _, service = full_name.rpartition(".")
    client = getattr(importlib.import_module(f"nebius.api.{package}"), f"{service}Client")
    if retired := client.__service_deprecation_details__:
        raise Refusal("UNIMPLEMENTED", retired)
    described = client.get_descriptor().methods_by_name[method]
    types = (described.input_type, described.output_type)
    classes = [REGISTRY.message_class(each.full_name) for each in types]
    return service.removesuffix("Service"), method, *classes


def _refusal_for(fault):
    if fault.status == 429:
        return Refusal(
            "RESOURCE_EXHAUSTED", "injected fault", too_many_requests={"violation": "rps"}
        )
    codes = {400: "INVALID_ARGUMENT", 401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}
    codes |= {404: "NOT_FOUND", 500: "INTERNAL"}
    return Refusal(codes.get(fault.status, "UNAVAILABLE"), "injected fault")
