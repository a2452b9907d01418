"""Runs a command, or a shell, with every fake cloud up, credentials set and a scratch home."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests.fakes import cloud, network, prepare, releases
from tests.fakes.laptop import Laptop
from tests.fakes.seeded_market import SeededMarket

KEPT_VARIABLES = ("TERM", "COLORTERM", "NO_COLOR", "COLUMNS", "TZ", "PYTHONPATH")
USAGE = """usage: python -m tests.fakes [COMMAND...]

Runs COMMAND, or a shell, in a private network with every fake cloud. All of it is gone when the
command ends. FAKE_BOOT_DELAY sets the seconds that a machine takes to start. With
FAKE_MARKET_SPEED=20, hosts are slow or dead by chance, and time runs 20 times as fast for them."""


def main(command):
    if command[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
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
        kept = {name: os.environ[name] for name in KEPT_VARIABLES if name in os.environ}
        if not command:
            print(f"Fake clouds: {', '.join(cloud.names())}. `exit` ends them.", file=sys.stderr)
        code = run(command or ["bash", "--norc"], kept | laptop.environment())
        for fake in fakes:
            if holdings := fake.holdings():
                print(f"The fake {fake.name} still held: {', '.join(holdings)}", file=sys.stderr)
        return code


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
