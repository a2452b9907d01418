"""The configuration of one service's Caddy.

A reload resets some connections, so what changes is in files that Caddy looks at for each request.
Each of a fixed number of slots holds the address of a replica's tunnel, or `EMPTY`. The token and
`CLOSED` count by their names alone, since Caddy allocates a megabyte for every file that it reads.
Paths are relative to the station's folder, and none of a task's text is in here.
"""

from __future__ import annotations

from typing import Any

from . import caddy
from .caddy import Json

ADMIN = "admin.sock"
SIGNS = "signs"  # a folder of empty files
CLOSED = "closed"  # a sign that no replica is going to come
EMPTY = "unix/empty"
_REPEATABLE_BYTES = 1 << 20


def slot_path(slot: int) -> str:
    return f"slots/{slot}"


def dial(slot: int) -> str:
    return f"{{file.{slot_path(slot)}}}"


def build(settings: dict[str, Any], check_port: int) -> Json:
    check = f"127.0.0.1:{check_port}"
    server: Json = {
        "listen": [f"127.0.0.1:{settings['port']}"],
        "protocols": ["h1", "h2"],
        "automatic_https": {"disable": True},
        "routes": [*_refusals(settings), {"handle": [_proxy(settings, check)]}],
        "errors": {"routes": [_NO_REPLICA]},
    }
    apps: Json = {}
    if settings["socket"]:
        server.update(listen=[f"unix/{settings['socket']}|0666"], trusted_proxies_unix=True)
    elif settings["tls"]:
        server["tls_connection_policies"] = [{"certificate_selection": {"any_tag": ["own"]}}]
        apps["tls"] = {"certificates": {"load_pem": [{**settings["tls"], "tags": ["own"]}]}}
    checks = {
        "listen": [check],
        "automatic_https": {"disable": True},
        "routes": [{"handle": [{"handler": "static_response"}]}],
    }
    apps["http"] = {"metrics": {}, "servers": {"service": server, "checks": checks}}
    return caddy.whole({"listen": f"unix/{ADMIN}"}, apps)


_NO_REPLICA = {
    "match": [{"expression": "{http.error.status_code} == 503"}, caddy.error_says("dial unix")],
    "handle": [caddy.refusal(503, "No replica was ready in time.", Retry_After="30")],
}
_PREFLIGHT = {
    "match": [{"method": ["OPTIONS"], "header": {"Access-Control-Request-Method": []}}],
    "handle": [
        {
            "handler": "static_response",
            "status_code": 204,
            "headers": {
                "Access-Control-Allow-Origin": ["*"],
                "Access-Control-Allow-Methods": ["*"],
                "Access-Control-Allow-Headers": ["Authorization, *"],
            },
        }
    ],
}


def _refusals(settings: dict[str, Any]) -> list[Json]:
    closed = {
        "match": [_has_sign(CLOSED)],
        "handle": [caddy.refusal(503, "The service has no replica. See `sky-ext serve status`.")],
    }
    if settings["auth"] != "token":
        return [closed]
    bearer = {"Authorization": {"name": "token", "pattern": "^(?i:bearer) (sx-[0-9a-f]{48})$"}}
    message = "Send the header `Authorization: Bearer TOKEN`. `sky-ext serve token` prints it."
    refuse = [caddy.refusal(401, message, WWW_Authenticate="Bearer")]
    return [
        _PREFLIGHT,  # a browser's never carries the token
        {"match": [{"not": [{"header_regexp": bearer}]}], "handle": refuse},
        {"match": [{"not": [_has_sign("{http.regexp.token.1}")]}], "handle": refuse},
        closed,
    ]


def _has_sign(name: str) -> Json:
    return {"file": {"root": SIGNS, "try_files": [f"/{name}"]}}


def _proxy(settings: dict[str, Any], check: str) -> Json:
    policy = {"policy": "round_robin" if settings["round_robin"] else "least_conn"}
    cookie = {"policy": "cookie", "name": settings["cookie"], "fallback": policy}
    transport: Json = {
        "protocol": "http",
        "compression": False,
        # Shorter than any server's own, so that a request never meets a closing connection.
        "keep_alive": {"idle_timeout": "1s", "max_idle_conns_per_host": 256},
    }
    if settings["stream_timeout"]:
        transport["read_timeout"] = f"{settings['stream_timeout']:.3f}s"
    hidden = [] if settings["auth"] == "passthrough" else ["Authorization"]
    return {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": dial(slot)} for slot in range(settings["slots"])],
        "transport": transport,
        "headers": {"request": {"delete": hidden}},
        "request_buffers": _REPEATABLE_BYTES,
        "stream_close_delay": caddy.KEEP_WEBSOCKETS,
        "load_balancing": {
            "selection_policy": cookie if settings["cookie"] else policy,
            "try_duration": f"{settings['hold']:.3f}s",
            "try_interval": "100ms",
            "retry_match": [{"expression": _REFUSED}],
        },
        "health_checks": {
            # Replicas are probed on their own machines. This only finds the empty slots: the check
            # of a TCP address goes to `upstream`, which always agrees, and that of `EMPTY` fails.
            "active": {"upstream": check, "uri": "/", "interval": "400ms"},
            "passive": {"fail_duration": "1s"},
        },
    }


# A tunnel accepts a connection that its replica then refuses, so Caddy sees no failed dial. What
# is dropped at once, with no answer, is sent again, provided that all of its body was kept.
_REFUSED = (
    "{http.request.duration_ms} < 1500.0 && ({http.request.header.Content-Length} == '' "
    "? {http.request.method} in ['GET', 'HEAD', 'OPTIONS', 'DELETE'] "
    f": int({{http.request.header.Content-Length}}) < {_REPEATABLE_BYTES})"
)
