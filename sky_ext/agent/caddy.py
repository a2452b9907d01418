"""Which Caddy a gateway runs, and what its two kinds of configuration share."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any

from . import pinned

Json = Any
# The checksums of 2.11.2 are those in the makers' caddyserver/caddy-docker, which has none for
# macOS. Those of 2.11.4 are the ones in cashapp/hermit-packages.
_SHA512_2_11_2 = {
    "linux-amd64": "2513b289054386b76642a9e8bfc10d217df2b5361e4cdd0c72672b0eeab57ae7"
    "37d57466eb70f1a44233cbcc697ecf21de88137ca45ef4b64f150a32b58f5f14",
    "linux-arm64": "630d1e096e3c9594fd2f4f7129356ee5d6c7e53d0ca1b9a0c7486612c6d752ff"
    "355c96738c7a28c60367a5f1da4b51afca731bb745fb0b97cda4c811214cdc48",
}
_SHA256_2_11_4 = {
    "linux-amd64": "527fbf917c39189a1e3b31d34fa955601680b2d5c8055d2a87b8b9588dec7bb9",
    "linux-arm64": "52d42ae12b3462097e9868da6dfed3c9648ae12edd3b3638102312af84cb6904",
    "mac-amd64": "34bc9e5cceee8d67844ef51da624f5b79e8d070f27236e050c3f0066a2dba534",
    "mac-arm64": "9efb0af2d6cf09cfb5053c0e51721b9b3d4956d346234f39368d943d25a3c9a7",
}
RELEASE = pinned.Release(
    "caddy",
    (2, 11, 2),
    "https://github.com/caddyserver/caddy/releases/download/v{version}/caddy_{version}_{os}_{arch}.tar.gz",
    (
        pinned.Pin("2.11.2", "sha512", _SHA512_2_11_2),
        pinned.Pin("2.11.4", "sha256", _SHA256_2_11_4),
    ),
)
SOCKETS = "/run/sky-ext-gateway"  # on a rented gateway: one per service, by its name
KEEP_WEBSOCKETS = "24h"  # or a reload would close them
CAUSE_HEADER = "X-Sky-Ext-Error"
_LOG_BYTES = 4 << 20


def program(root: str, source: list[str | None]) -> str:
    """`source` is the settings caddy_url and caddy_sha256."""
    return pinned.ensure(RELEASE, f"{root}/programs", *source)


def whole(admin: Json, apps: Json) -> Json:
    plain = {"format": "console", "time_format": "wall", "level_format": "upper"}
    # An error's entry would quote the request, whose query and headers may hold secrets.
    encoder = {"format": "filter", "wrap": plain, "fields": {"request": {"filter": "delete"}}}
    log = {"level": "ERROR", "encoder": encoder, "exclude": ["http.log.access"]}
    settings = {**admin, "config": {"persist": False}}
    return {"admin": settings, "logging": {"logs": {"default": log}}, "apps": apps}


def refusal(status: int, code: str, message: str, **headers: str) -> Json:
    """Return an answer that OpenAI's clients show, and that a script in any web page can read.

    Caddy fills in placeholders, so the message must be our own text.
    """
    fields = {
        "Content-Type": "application/json",
        "Access-Control-Allow-Origin": "*",
        "Access-Control-Expose-Headers": "*",
        CAUSE_HEADER: code,
        **headers,
    }
    error = {"message": message, "type": "gateway_error", "param": None, "code": code}
    return {
        "handler": "static_response",
        "status_code": status,
        "headers": {name.replace("_", "-"): [value] for name, value in fields.items()},
        "body": f"{json.dumps({'error': error})}\n",
    }


def error_says(text: str) -> Json:
    """A matcher. Every failed dial has the same status, so only the words tell them apart."""
    return {"expression": f"string({{http.error.message}}).contains('{text}')"}


def trim_log(path: str) -> None:
    """In place, since Caddy and ssh have it open for appending."""
    with suppress(OSError), open(path, "r+b") as file:
        if file.seek(0, os.SEEK_END) > _LOG_BYTES:
            file.seek(-_LOG_BYTES // 2, os.SEEK_END)
            kept = file.read().partition(b"\n")[2]
            file.seek(0)
            file.write(kept)
            file.truncate()
