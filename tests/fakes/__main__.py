"""Runs a command, or a shell, with every fake cloud up, credentials set and a scratch home."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from sky_ext import names
from tests.fakes import cloud, network, prepare, releases, sites
from tests.fakes.laptop import Laptop
from tests.fakes.seeded_market import SeededMarket

KEPT_VARIABLES = ("TERM", "COLORTERM", "NO_COLOR", "COLUMNS", "TZ", "PYTHONPATH")
USAGE = """usage: python -m tests.fakes [--with ssh] [--with slurm] [--with kubernetes] [COMMAND...]

Runs COMMAND, or a shell, in a private network with every fake cloud. All of it is gone when the
command ends. FAKE_BOOT_DELAY sets the seconds that a machine takes to start. With
FAKE_MARKET_SPEED=20, hosts are slow or dead by chance, and time runs 20 times as fast for them.

`--with ssh` adds two real OpenSSH hosts as ssh/lab, and `--with slurm` a real Slurm cluster as
slurm/lab. To log in yourself, use `ssh -F ~/ssh_config` with lab1, lab2 or lab-login.
`--with kubernetes` adds a real Kubernetes cluster as k8s/lab, and puts `kubectl` on the PATH."""
SITE_OPTIONS = {"ssh": {"hosts": 2}}


def main(command):
    if command[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    wanted, command = take_sites(command)
    prepare.become_root()
    releases.ensure()  # The network that follows has no way out.
    with network.inside(), contextlib.ExitStack() as stack:
        fakes = [stack.enter_context(cloud.load(name)()) for name in cloud.names()]
        for fake in fakes:
            fake.boot_delay = float(os.environ.get("FAKE_BOOT_DELAY", fake.boot_delay))
            if speed := os.environ.get("FAKE_MARKET_SPEED"):
                fake.luck = SeededMarket(fake.name, float(speed))
            fake.share_python()
        laptop = Laptop(fakes)
        laptop.configure(**stack.enter_context(releases.served("rclone")).settings)
        places = list(cloud.names())
        for name in wanted:
            site = sites.SITES[name](shared=fakes[0].shared, **SITE_OPTIONS.get(name, {}))
            stack.enter_context(site).introduce(laptop)
            places.append(site.infra)
        kept = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
        if not command:
            print(f"Fake clouds: {', '.join(places)}. `exit` ends them.", file=sys.stderr)
        code = run(command or ["bash", "--norc"], kept | laptop.environment())
        for fake in fakes:
            if holdings := fake.holdings():
                print(f"The fake {fake.name} still held: {', '.join(holdings)}", file=sys.stderr)
        return code


def take_sites(words):
    """Return the sites that the leading `--with` flags name, and the command after them."""
    wanted = []
    while words and words[0].partition("=")[0] == "--with":
        _, *words = [*words[0].split("=", 1), *words[1:]]
        if not words or names.cloud(words[0]) not in sites.SITES:
            raise RuntimeError("--with takes ssh, slurm or kubernetes.")
        wanted.append(names.cloud(words.pop(0)))
    return sorted(set(wanted)), words


def run(command, environment):
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command
    project = str(Path(__file__).parents[2])
    script = f"import sys; sys.path[0] = {project!r}; from tests.fakes import orphans as o; "
    script += "o.main(sys.argv[1:])"
    process = subprocess.Popen([sys.executable, "-c", script, *command], env=environment)
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    return process.wait()


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except RuntimeError as error:
        sys.exit(str(error))
