"""Inside Vast's container: its sshd, its hooks, and the key with which a node halts itself."""

import socket

import pytest

from sky_ext.provision import vast as provisioner
from sky_ext.provision.instances import InstanceState
from tests.clouds.vast.conftest import Rental, wanting
from tests.fakes import faults
from tests.fakes.waiting import eventually

HALT = "sh ~/.sky_ext/memory/halt {} idle 2>&1; echo exit $?"


def test_ssh_works_directly_and_through_the_proxy_past_the_banner_and_tmux_hook(quick):
    rental = Rental().up(quick)
    direct, proxy = rental.head.ssh

    assert direct.host != proxy.host
    assert rental.ssh("echo hi", direct) == rental.ssh("echo hi", proxy) == "hi\n"
    assert rental.banner.startswith("Welcome to vast.ai.")

    rental.ssh("rm ~/.no_auto_tmux")
    assert "not a terminal" in rental.ssh("bash -ic true 2>&1; true")


def test_without_a_direct_port_the_proxy_is_the_only_way_in(quick):
    quick.market.only({})[0].direct_port = "missing"

    assert Rental().up(quick).head.ssh == (quick.nodes[0].proxy,)


def test_the_containers_variables_and_python_are_saved_for_logins_but_not_its_key(quick):
    rental = Rental().up(quick)

    saved = ". ~/.sky_ext/memory/env;"
    assert rental.ssh(f"{saved} echo $GPU_COUNT $CONDA_PREFIX") == "1 /venv/main\n"
    assert rental.ssh(f"{saved} in-vast-venv") == "in the venv\n"
    assert quick.nodes[0].key not in rental.ssh(f"{saved} env; cat /etc/environment")


def test_the_key_works_when_vast_never_delivers_it_and_the_host_has_loose_modes(quick):
    quick.delivers_keys = False
    quick.market.only({})[0].loose_modes = True

    assert Rental().up(quick).ssh("echo in") == "in\n"


def test_the_key_survives_vast_rewriting_the_file_and_is_never_an_account_key(quick):
    rental = Rental().up(quick)

    quick.rewrite_keys(quick.nodes[0])

    assert rental.ssh("echo in") == "in\n"
    assert "POST /api/v0/ssh/" not in [call.name for call in quick.calls]


def test_a_port_answers_at_its_public_address(quick):
    rental = Rental(wanting(ports=(8080,))).up(quick)
    serve = "import socket; socket.create_server(('', 8080)).accept()[0].send(b'hello')"
    quick.nodes[0].machine.spawn(f'python3 -c "{serve}"')
    (outside,) = rental.head.ports.values()

    def greeting():
        with socket.create_connection(outside, timeout=30) as connection:
            return connection.recv(5)

    assert outside.port != 8080 and eventually(greeting) == b"hello"


@pytest.mark.parametrize("spot", [False, True])
def test_a_node_stops_itself_with_its_own_key_and_a_bid_then_reads_as_outbid(quick, spot):
    rental = Rental(wanting(spot=spot)).up(quick)
    (node,) = quick.nodes

    node.machine.spawn(HALT.format("stop"))

    eventually(lambda: not quick.is_billing(node))
    assert rental.status.state is (InstanceState.PREEMPTED if spot else InstanceState.STOPPED)
    keys = {call.request.headers["Authorization"] for call in quick.calls if call.from_node}
    assert keys == {f"Bearer {node.key}"}


def test_a_node_destroys_itself_and_no_other(quick):
    Rental(wanting(num_nodes=2)).up(quick)
    head, worker = quick.nodes

    worker.machine.spawn(HALT.format("down"))

    eventually(lambda: quick.nodes == [head])


@pytest.mark.parametrize("fault", [faults.status(200, {"success": False}), faults.status(500)])
def test_a_halt_that_vast_refuses_is_a_failure_for_the_caller_to_retry(quick, fault):
    Rental().up(quick)
    quick.inject(fault, on=lambda call: call.from_node, times=None)  # the retry with curl too

    output = quick.nodes[0].machine.run(HALT.format("down"))

    assert "Vast.ai refused" in output and output.endswith("exit 1\n")


def test_a_node_without_its_key_does_not_claim_to_have_halted(quick):
    quick.market.only({})[0].gives_key = False
    Rental().up(quick)

    assert "exit 0" not in quick.nodes[0].machine.run(HALT.format("stop"))


def test_an_unclaimed_node_stops_itself_and_its_log_says_why(quick):
    rental = Rental(guard_seconds=0)
    rental.run()
    (node,) = quick.nodes

    eventually(lambda: not quick.is_billing(node))

    assert "halting: unclaimed" in provisioner.read_console(node.id, rental.provider)
