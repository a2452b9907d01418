"""The TLS proxy: a rented gateway's public Caddy, which passes /NAME/ to that service's proxy.

It has the certificates. Its configuration names no service, so they come and go without a reload.
It runs as a user of its own, which can read no key and no token.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import time
from contextlib import suppress
from typing import Any

from .. import node, programs
from ..wire import Refusal
from . import caddy, service_proxy
from .caddy import Json

_SETTINGS = f"{node.PERSISTENT_DIR}/front.json"
_LOG = f"{node.PERSISTENT_DIR}/front.log"
_RESTARTED = f"{node.MEMORY}/front-restarted"  # It holds how long the log was at the last restart.
_FOLDER = "/var/lib/sky-ext-gateway"
_USER = 65532
_AS_USER = (
    f"sudo -n setpriv --reuid={_USER} --regid={_USER} --clear-groups --no-new-privs "
    "--inh-caps=+net_bind_service --ambient-caps=+net_bind_service"
)
_INSTALL = f"""
set -e
put() {{ sudo -n install -m "$1" "$2" {_FOLDER}/draft; sudo -n mv {_FOLDER}/draft "{_FOLDER}/$3"; }}
sudo -n install -d -m 755 {_FOLDER}
sudo -n install -d -m 700 -o {_USER} {_FOLDER}/data
put 755 "$PROGRAM" caddy
for name in caddy.json root.pem; do put 644 "$DRAFTS/$name" $name; done
{_AS_USER} sh -c 'kill "$(cat {_FOLDER}/data/pid)"' || :
"""
_RUN = (
    f"exec {_AS_USER} env -i HOME={_FOLDER}/data {_FOLDER}/caddy run "
    f"--config {_FOLDER}/caddy.json --pidfile {_FOLDER}/data/pid"
)


def install(settings: dict[str, Any]) -> None:
    os.makedirs(service_proxy.ROOT, mode=0o700, exist_ok=True)
    settings = {**settings, "format": 2}
    # After a failed order, Caddy waits for up to six hours unless it is restarted.
    if node.load(_SETTINGS) != settings or certificate_problem():
        programs.ensure("ssh")
        program = caddy.program(service_proxy.ROOT, settings["caddy"])
        node.write(f"{node.MEMORY}/caddy.json", json.dumps(_config(settings)))
        node.write(f"{node.MEMORY}/root.pem", settings["acme_root"] or "")
        _run(_INSTALL, PROGRAM=program, DRAFTS=node.MEMORY)
        node.save(_RESTARTED, service_proxy.read_file(_LOG, 0, 1)[1])
        node.save(_SETTINGS, settings)
    wake()


def wake() -> None:
    """Start the daemon, if this node is a gateway. It keeps the service proxies running too."""
    if os.path.exists(_SETTINGS):
        _run(f"sudo -n install -d -m 755 -o {os.getuid()} {caddy.SOCKETS}")
        node.start_daemon("front", _keep_running)


def certificate_problem() -> str:
    """Return why the gateway has no certificate, or an empty text once it has one."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # Clients judge that.
    with suppress(OSError), socket.create_connection(("127.0.0.1", 443), 5) as plain:
        context.wrap_socket(plain, server_hostname=node.load(_SETTINGS)["host"]).close()
        return ""
    log = service_proxy.read_file(_LOG, node.load(_RESTARTED) or 0, 0)[0]
    errors = [line for line in log.splitlines() if "ERROR" in line]
    return errors[-1].partition("ERROR")[2].strip()[:600] if errors else "it has asked for one"


def _run(script: str, **env: str) -> None:
    if (done := programs.run_script(script, env, 120))["code"] != 0:
        raise Refusal(f"The gateway could not be set up: {done['output'].strip()[-300:]}")


def _keep_running() -> None:
    while True:
        with suppress(OSError), open(_LOG, "ab") as log:
            process = subprocess.Popen(["sh", "-c", _RUN], stdout=log, stderr=log)
            while process.poll() is None:
                caddy.trim_log(_LOG)
                with suppress(OSError):
                    service_proxy.wake()
                time.sleep(0.5)
        time.sleep(0.5)


def _config(settings: dict[str, Any]) -> Json:
    host = settings["host"]
    issuer: Json = {"module": "acme", "email": settings["email"] or ""}
    if settings["acme_url"]:
        issuer.update(ca=settings["acme_url"], test_ca=settings["acme_url"])
    elif not settings["is_domain"]:
        issuer["profile"] = "shortlived"  # Let's Encrypt takes an address only under this profile.
    if settings["acme_root"]:
        issuer["trusted_roots_pem_files"] = [f"{_FOLDER}/root.pem"]
    unknown = caddy.refusal(404, "no_service", "No such service runs on this gateway.")
    text = (
        "The service's part of the gateway did not answer, and is being restarted. The request "
        "may have begun. See `sky-ext serve logs --load-balancer`."
    )
    failed = caddy.refusal(502, "gateway_failed", text, X_Should_Retry="false")
    errors = [{"match": [caddy.error_says("no such file")], "handle": [unknown]}]
    server = {
        "listen": [":443"],
        "protocols": ["h1", "h2"],
        "read_header_timeout": "30s",
        "tls_connection_policies": [{"default_sni": host}],  # A client names no address.
        "routes": [_to_service_proxy(host), {"handle": [unknown]}],
        "errors": {"routes": [*errors, {"handle": [failed]}]},
    }
    apps = {
        "tls": {"automation": {"policies": [{"subjects": [host], "issuers": [issuer]}]}},
        "http": {"grace_period": "1s", "servers": {"front": server}},
    }
    return caddy.whole_config({"disabled": True}, apps)


def _to_service_proxy(host: str) -> Json:
    name = "{http.regexp.service.1}"
    proxy = {
        "handler": "reverse_proxy",
        "upstreams": [{"dial": f"unix/{caddy.SOCKETS}/{name}"}],
        "transport": {"protocol": "http", "compression": False, "keep_alive": {"enabled": False}},
        "headers": {"request": {"set": {"X-Forwarded-Prefix": [f"/{name}"]}}},
    }
    pattern = {"name": "service", "pattern": "^/([a-zA-Z][-_.a-zA-Z0-9]{0,62})(/|$)"}
    passing = [{"handler": "rewrite", "strip_path_prefix": f"/{name}"}, proxy]
    return {"match": [{"host": [host], "path_regexp": pattern}], "handle": passing}
