"""Builds what the real VM boots, and unpacks qemu.

As for the fakes' machines, packages come from this machine's apt sources and go into `.cache/`.
"""

import platform
import shutil

from tests.fakes import prepare
from tests.fakes.prepare import _derive, _download, _empty, _index, _inside, _run

ROOT = prepare.ROOTS / "booted"
IMAGES = prepare.CACHE / "qemu-images"  # a tar file for each Docker image
TOOLS = prepare.CACHE / "qemu"

# Like a cloud's image, it has neither pip nor venv, but apt can install them.
SYSTEM = """
    apparmor ca-certificates cloud-init dbus docker.io fuse3 iproute2 libpam-systemd
    linux-image-cloud-amd64 openssh-server procps python3 sudo systemd-sysv udev
""".split()  # noqa: SIM905
INSTALLABLE = ["python3-pip", "python3-venv"]
CONTAINER = ["python3", "openssh-server"]
# Docker unpacks slowly under emulation, so one image is pruned and the other has two programs.
UNUSED = ["usr/share", "usr/lib/*/perl*", "usr/lib/*/libperl*", "usr/lib/*/gconv", "var/cache"]
TINY = ["usr/bin/cat", "usr/bin/printenv", "usr/lib/*/libc.so.6", "usr/lib*/ld-*", "usr/lib/*/ld-*"]
PROGRAMS = ["qemu-system-x86", "e2fsprogs"]

# Docker starts at its first use, by its socket, and loads its own AppArmor profile.
SERVICES = """
systemctl enable systemd-networkd
systemctl disable apparmor docker containerd
systemctl mask systemd-networkd-wait-online apt-daily.timer apt-daily-upgrade.timer
rm /usr/sbin/policy-rc.d
"""


def ensure():
    if platform.machine() != "x86_64":
        raise RuntimeError("The real VM needs an x86-64 machine.")
    prepare.ensure_more("qemu", _unpack_programs, PROGRAMS)
    prepare.ensure_more("booted", _build_root, prepare.BARE, SYSTEM, INSTALLABLE, SERVICES)
    prepare.ensure_more("qemu-images", _build_images, prepare.BARE, CONTAINER, UNUSED, TINY)


def _unpack_programs():
    for package in _download(PROGRAMS, "", _empty(TOOLS) / "debs"):
        _run("dpkg-deb", "--extract", package, TOOLS)
    shutil.rmtree(TOOLS / "debs")


def _build_root():
    _derive(ROOT.name, "bare", SYSTEM)
    _inside(ROOT, SERVICES)
    _index(_download(INSTALLABLE, ROOT, ROOT / "srv/repository"), ROOT / "srv/repository")


def _build_images():
    _derive("container", "bare", CONTAINER)
    root = prepare.ROOTS / "container"
    unused = [f"--exclude=./{pattern}" for pattern in UNUSED]
    _run("tar", "-cf", _empty(IMAGES) / "debian.tar", *unused, ".", cwd=root)
    tiny = [path.relative_to(root) for pattern in TINY for path in root.glob(pattern)]
    _run("tar", "-cf", IMAGES / "tiny.tar", *tiny, "lib", "lib64", cwd=root)
    shutil.rmtree(root)
