"""Rented gateways on the fake Azure and Nebius, with certificates from pebble."""

import http.client
import subprocess

import pytest

from tests.fakes.waiting import eventually
from tests.services import driver

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

DOMAIN = "llm.example.test"


def test_a_gateway_carries_services_over_https_and_survives_a_reboot(cli, azure, runpod, authority):
    azure.boot_delay = runpod.boot_delay = 0
    cli.configure(autostop="1m")
    url = cli.run("gateway", "up", "front", "--infra", "azure", "-y").stdout.strip()
    (vm,) = azure.nodes
    address = vm.machine.public_address
    assert url == f"https://{address}"
    assert sorted(vm.machine.published) == [22, 80, 443]
    assert not [each for each in azure.holdings() if "role" in each.lower()]
    assert cli.status()["gateway-front"]["limits"] is None

    one, two = (driver.Service(cli, name, runpod.one_node) for name in ("one", "Two.b"))
    for web in (one, two):
        web.up("--gateway", "front", word=web.name)
        web.tls = authority.client()
        seen = web.ask("/v1/a%2Fb?x=1", "POST", "body")
        assert (web.url, seen["word"]) == (f"{url}/{web.name}", web.name)
        assert (seen["path"], seen["body"]) == ("/v1/a%2Fb?x=1", "body")
        assert seen["headers"]["x-forwarded-proto"] == "https"
    for wrong in (None, f"Bearer {two.token}"):
        assert one.request(Authorization=wrong).status == 401
    with one.websocket() as talk:
        assert talk("hello") == "hello"
    assert next(one.stream(2, 3600))["number"] == 0
    plain = http.client.HTTPConnection(address)
    plain.request("GET", "/one/")
    assert plain.getresponse().headers["Location"] == f"{url}/one/"
    plain.close()

    key = vm.machine.path("/home/azureuser/.sky_ext/stations/one/key").read_text()
    (key_file := cli.home / "key").write_text(key)
    key_file.chmod(0o600)
    host, port = cli.status()["one-replica-1"]["nodes"][0]["address"].split(":")
    ssh = ["ssh", "-F", "/dev/null", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]
    ssh += ["-i", key_file, "-p", port, f"root@{host}"]
    quietly = {"env": cli.environment(), "input": "", "capture_output": True, "text": True}
    assert "uid=" not in subprocess.run([*ssh, "id"], **quietly, check=True).stdout
    assert "prohibited" in subprocess.run([*ssh, "-W", "localhost:22"], **quietly).stderr

    refused = cli.run("gateway", "down", "front", "-y", check=False)
    assert "carries Two.b, one" in refused.stderr

    driver.kill_controller(cli)
    azure.restart_node(vm)
    eventually(lambda: vm.machine.boots == 2 and one.answers() and two.answers())
    assert not cli.controller()

    two.down()
    assert two.request().status == 404
    authority.point(DOMAIN, address)
    cli.run("gateway", "up", "front", "--infra", "azure", "--domain", DOMAIN, "-y")
    one.url, one.address = one.run("status", "--endpoint").stdout.strip(), address
    assert (one.url, one.ask()["replica"]) == (f"https://{DOMAIN}/one", 1)
    assert f"Gateway front (UP): https://{DOMAIN}" in cli.run("status").stdout

    one.down()
    cli.run("gateway", "down", "front", "-y")
    assert (azure.holdings(), runpod.holdings(), cli.status()) == ([], [], {})
    assert "gateway-front" in cli.run("cost-report").stdout


def test_a_plain_down_of_a_gateway_ends_its_services_too(cli, nebius, runpod, authority):
    nebius.boot_delay = runpod.boot_delay = 0
    cli.run("gateway", "up", "front", "--infra", "nebius", "-y")
    (vm,) = nebius.nodes
    assert vm.spec["network_interfaces"][0]["public_ip_address"] == {"static": True}
    assert not vm.spec.get("service_account_id")
    local = driver.Service(cli, "here")
    unreachable = cli.run("serve", "up", local.file(), "--gateway", "front", "-y", check=False)
    assert "cannot reach replicas on `local`" in unreachable.stderr
    web = driver.Service(cli, resources=runpod.one_node)
    web.up("--gateway", "front")
    web.tls = authority.client()
    assert web.ask()["replica"] == 1

    cli.run("down", "gateway-front", "-y")

    eventually(lambda: not cli.controller())
    assert (nebius.holdings(), runpod.holdings()) == ([], [])
    assert cli.run("status").stdout == "No clusters.\nTotal: $0.00/h\n"


def test_a_second_gateway_up_asks_for_the_certificate_again_at_once(cli, azure, authority):
    def up(patience):
        prelude = f"import sky_ext.serve.gateways as g; g._CERTIFICATE_SECONDS = {patience}"
        words = ("gateway", "up", "front", "--infra", "azure", "--domain", DOMAIN, "-y")
        return cli.run(*words, prelude=prelude, check=False)

    azure.boot_delay = 0
    early = up(8)
    assert "no certificate yet" in early.stderr
    assert "it has asked for one" not in early.stderr, "The first order must have failed."

    authority.point(DOMAIN, azure.nodes[0].machine.public_address)

    assert up(25).exit_code == 0, "Left alone, Caddy would wait a minute before its next order."
