"""A fake cloud's VM that is a whole Debian under qemu, with systemd, cloud-init and Docker."""

import contextlib
import functools
import os
import subprocess
import tempfile
import threading
from pathlib import Path

from tests.fakes import network
from tests.fakes.machine import Machine
from tests.nodes.vm.prepare import ROOT, TOOLS

_PORTS = (22, 10022)  # the VM's sshd, and that of a task's container
_SEED = "/var/lib/cloud/seed/nocloud"
_PATHS = {
    "PATH": f"{TOOLS}/usr/bin:{TOOLS}/usr/sbin:{TOOLS}/sbin:/usr/bin:/usr/sbin:/bin:/sbin",
    "LD_LIBRARY_PATH": f"{TOOLS}/usr/lib/x86_64-linux-gnu:{TOOLS}/lib/x86_64-linux-gnu",
}
_QEMU = ["qemu-system-x86_64", "-nodefaults", "-display", "none"]
_FILES = {
    # With one data source, cloud-init probes no metadata address.
    "/etc/cloud/cloud.cfg.d/99-test.cfg": """\
datasource_list: [NoCloud]
network: {config: disabled}
resize_rootfs: false
cloud_config_modules: [runcmd]
ssh_genkeytypes: [ed25519]
""",
    "/etc/systemd/network/wired.network": """\
[Match]
Name=e*
[Network]
Address=10.0.2.15/24
Gateway=10.0.2.2
IPv6AcceptRA=no
""",
    "/etc/docker/daemon.json": '{"insecure-registries": ["198.18.0.0/16"]}\n',
    "/etc/fstab": "/dev/vda / ext4 defaults 0 0\n",
    "/etc/machine-id": "",
    "/etc/resolv.conf": "",
}


class QemuMachine(Machine):
    """qemu runs in the machine's own network namespace, so the guest has the machine's address.

    Only the power, the console and published ports work: reach the inside through the command.
    """

    _file = None  # the disk, which has no name, so that a killed run leaves none behind

    def stop(self, wipe=False):
        """A cloud presses the power button. The machine runs until the guest has shut down."""
        with self._lock:
            self.stops += 1
            if self.running and wipe:
                self._keeper.kill()
                self._keeper.wait()
            elif self.running:
                with contextlib.suppress(BrokenPipeError):
                    os.write(self._keeper.stdin.fileno(), b"system_powerdown\n")
            if wipe and self._file:
                self._file.close()
                self._file = None

    def _power_on(self):
        is_new = not self._file
        self._file = self._file or tempfile.TemporaryFile(dir=TOOLS.parent)  # noqa: SIM115
        disk = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        if is_new:
            self._make_disk(disk)
        forwards = "".join(
            f",hostfwd=tcp:{self.address}:{port}-10.0.2.15:{port}" for port in _PORTS
        )
        stack = f"/proc/{os.getpid()}/fd/{self._stack.descriptor}"
        command = [
            *("setpriv", "--pdeathsig", "KILL", "nsenter", f"--net={stack}", *_QEMU, *_firmware()),
            *(["-accel", "kvm", "-cpu", "host"] if has_kvm() else ["-accel", "tcg"]),
            *("-m", "2048", "-monitor", "stdio", "-device", "virtio-rng-pci"),
            *("-kernel", *ROOT.glob("boot/vmlinuz-*"), "-initrd", *ROOT.glob("boot/initrd.img-*")),
            *("-append", "root=/dev/vda rw console=ttyS0 quiet"),
            *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
            *("-netdev", f"user,id=net,ipv6=off{forwards}"),
            *("-device", "virtio-net-pci,netdev=net,romfile="),
            *("-chardev", f"file,id=log,path={self._console},append=on", "-serial", "chardev:log"),
        ]
        started = threading.Event()

        def keep():  # qemu dies with this thread, and so with a test run that is killed
            with self._console.open("a") as console:
                self._keeper = qemu = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=console,
                    env=_environment(),
                )
            started.set()
            with qemu:
                self._watch(qemu)

        threading.Thread(target=keep, daemon=True).start()
        assert started.wait(60), "qemu could not be started."

    def _make_disk(self, disk):
        _run("mkfs.ext4", "-q", "-N", "300000", "-d", ROOT, disk, f"{int(self.disk_gb)}G")
        files = {
            f"{_SEED}/user-data": self.user_data,
            f"{_SEED}/meta-data": f"instance-id: {self._name()}\nlocal-hostname: {self._name()}\n",
            "/etc/hosts": f"127.0.0.1 localhost {self._name()}\n",
            **_FILES,
            **self.files,
        }
        sources, steps = network.scratch("seed"), []
        for number, (path, text) in enumerate(files.items()):
            (sources / str(number)).write_text(text)
            steps += [f"mkdir {parent}" for parent in reversed(Path(path).parents[:-1])]
            steps += [f"rm {path}", f"write {sources}/{number} {path}"]
        # Making a folder that exists would leave a stray inode behind.
        steps = [s for s in dict.fromkeys(steps) if s[:5] != "mkdir" or not (ROOT / s[7:]).exists()]
        _run("debugfs", "-w", "-f", "-", disk, input="\n".join(steps).encode())


@functools.cache
def has_kvm():
    """Whether a kernel really runs with it: in a nested VM the device may open and then hang."""
    if os.environ.get("VM_ACCEL") == "tcg":
        return False
    command = [*_QEMU, *_firmware(), "-accel", "kvm", "-cpu", "host", "-m", "256", "-no-reboot"]
    # With no root to mount, the kernel panics, and qemu ends.
    command += ["-kernel", *ROOT.glob("boot/vmlinuz-*"), "-append", "panic=-1 console=ttyS0"]
    try:
        said = _run(*command, "-serial", "stdio", stdin=subprocess.DEVNULL, timeout=15)
    except subprocess.SubprocessError:
        return False
    return b"Unable to mount root" in said


def _firmware():
    return [word for name in ("qemu", "seabios") for word in ("-L", f"{TOOLS}/usr/share/{name}")]


def _environment():
    modules = TOOLS / "usr/lib/x86_64-linux-gnu/qemu"
    return _PATHS | ({"QEMU_MODULE_DIR": str(modules)} if modules.exists() else {})


def _run(*command, **options):
    done = subprocess.run(command, env=_environment(), capture_output=True, check=True, **options)
    return done.stdout
