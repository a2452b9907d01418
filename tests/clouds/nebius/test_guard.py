"""The halt script, on real machines."""

import dataclasses

from sky_ext.provision import nebius as provisioner
from sky_ext.provision.instances import InstanceState
from sky_ext.provision.nebius import Settings
from tests.clouds.nebius.conftest import AUTODOWN, Cluster, wish
from tests.fakes import faults
from tests.fakes.waiting import eventually


def halt(vm, action):
    """As the agent does it: as the login user. Returns what it printed and its exit code."""
    eventually(lambda: vm.machine.path("/run/sky-ext/ready").exists())
    command = f"su ubuntu -c 'sh /run/sky-ext/halt {action} idle' 2>&1; echo exit $?"
    return vm.machine.run(command, check=False)


def calls_from_nodes(cloud):
    return [call.name for call in cloud.calls if call.from_node]


def test_a_vm_with_no_credential_stops_by_powering_off_and_stays_off(cloud):
    cluster = Cluster(cloud).up()
    [vm] = cloud.nodes
    assert halt(vm, "down") == "This VM cannot delete itself.\nexit 1\n"

    halt(vm, "stop")

    eventually(lambda: vm.state == "STOPPED")
    assert cluster.statuses()[0].state is InstanceState.STOPPED
    assert (vm.machine.boots, calls_from_nodes(cloud)) == (1, [])


def test_under_the_default_recovery_policy_a_poweroff_would_go_on_billing(cloud):
    cluster = Cluster(cloud)
    del cluster.config.node_config["recovery_policy"]
    cluster.up()
    [vm] = cloud.nodes

    halt(vm, "stop")

    eventually(lambda: vm.machine.boots == 2)
    assert cloud.is_billing(vm)


def test_vms_stop_and_delete_themselves_with_rights_on_nothing_else(cloud):
    cluster = Cluster(cloud, wish(num_nodes=2, spot=True, needs=AUTODOWN)).up()
    head, worker = cloud.nodes
    account = head.spec["service_account_id"]
    assert not cloud.iam.may(account, "viewer", cluster.provider["project_id"])
    assert not cloud.iam.may(account, "viewer", cluster.provider["firewall_id"])
    assert cloud.token not in str(head.spec)

    halt(worker, "down")
    halt(head, "stop")

    eventually(lambda: cloud.nodes == [head] and not cloud.is_billing(head))
    assert [status.state for status in cluster.statuses()] == [InstanceState.STOPPED]
    cluster.down()
    assert cloud.holdings() == []


def test_a_vm_that_the_api_refuses_says_so_and_still_stops(cloud):
    Cluster(cloud, wish(needs=AUTODOWN)).up()
    [vm] = cloud.nodes
    cloud.inject(faults.status(403), on=lambda c: c.from_node and c.kind != "read", times=None)

    refused = halt(vm, "down")
    halt(vm, "stop")

    assert "403" in refused
    assert refused.endswith("exit 1\n")
    eventually(lambda: not cloud.is_billing(vm))


def test_a_passing_refusal_does_not_make_a_vm_power_off(cloud):
    cloud.honours_fail_policy = False
    Cluster(cloud, wish(needs=AUTODOWN)).up()
    [vm] = cloud.nodes
    cloud.inject(faults.status(503), on=lambda c: c.from_node and c.kind == "stop")

    halt(vm, "stop")

    eventually(lambda: vm.state == "STOPPED")
    assert (vm.spec["stopped"], vm.machine.boots) == (True, 1)


def test_a_vm_that_no_launcher_claims_stops_itself(cloud):
    Cluster(cloud, guard=0).bootstrap().run()
    [vm] = cloud.nodes

    eventually(lambda: vm.machine.boots and not cloud.is_billing(vm))

    assert cloud.nodes == [vm]


def test_the_metadata_address_is_a_setting_and_follows_the_endpoint(cloud):
    offer = provisioner.catalog_offers(wish(), Settings())[0]
    offer = dataclasses.replace(offer, details={"identity": True})

    def script(**settings):
        return provisioner.node_setup("name", offer, wish(), Settings(**settings)).halt_script

    assert f"'metadata': '{cloud.url}'" in script()
    assert f"'metadata': '{cloud.url}/other'" in script(metadata_url=f"{cloud.url}/other/")
    assert "nebius.internal" not in script()
