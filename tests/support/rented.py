"""Renting a controller, and looking at what it does."""

from tests.fakes.waiting import eventually

NAME = "sky-ext-controller"


FOLDER = "/root/.sky_ext/controller /home/*/.sky_ext/controller 2>/dev/null"


def up(cli, cloud, *flags, **options):
    cloud.boot_delay = 0
    cli.configure(plan_timeout=120)
    place = cloud.one_node["infra"]
    result = cli.run("controller", "up", "-y", "--infra", place, *flags, timeout=600, **options)
    return result, cloud.nodes[0]


def key_flags(cli, cloud):
    """Return the flags that give a controller a key of its own for this cloud."""
    name = cloud.one_node["infra"].partition("/")[0]
    if name == "azure":
        cloud.add_identity("renter", "Owner")
        trust = "REQUESTS_CA_BUNDLE=/etc/ssl/certs/ca-certificates.crt"
        return "--identity", "renter", "--key", trust
    if name == "nebius":
        (cli.cwd / "key.json").write_text(cloud.iam.issue_key(cloud.tenant.subject))
        return "--key-file", ".nebius/credentials.json=key.json"
    return "--key", f"RUNPOD_API_KEY={cloud.second_key()}"


def working(cloud, *others):
    """The next node on which the job has begun."""

    def found():
        nodes = [node for node in cloud.nodes if node not in others and node.machine.running]
        return next((n for n in nodes if n.machine.path("/tmp/begun").exists()), None)

    return eventually(found, 240, lambda: story(others[0]))


def story(controller):
    if not controller.machine.running:
        return controller.machine.console()
    logs = "$f/../agent.log $f/state/logs/*.log $f/state/logs/jobs/*.log"
    return controller.machine.run(f"for f in $(ls -d {FOLDER}); do tail -n 30 {logs}; done", False)
