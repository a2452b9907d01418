"""Builds the root file systems of the fake clouds' machines: `python -m tests.fakes.prepare`.

Packages come from this machine's own apt and pip sources, and go into `.cache/`. Nothing is
installed on this machine, and no service is started.
"""

import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys

from tests.fakes import cache, linux

CACHE = cache.FOLDER / "machines"
ROOTS = CACHE / "roots"
REPOSITORY = CACHE / "repository"  # what a bare node can install, with no network
LAYERS = ROOTS / "vm/var/lib/layers"  # a podman store that holds the other roots
EXTRAS = CACHE / "extras"  # packages that an image may lay over its root
VM_REPOSITORY = CACHE / "vm-repository"  # what a VM can install
INDEX = CACHE / "index"  # a layer that takes the place of PyPI, for pip and uv
MPI = CACHE / "mpi"  # a layer from which apt and pip install Open MPI
CONTAINERS = CACHE / "kubernetes"  # a layer with what Kubernetes runs on
PEBBLE = CACHE / "pebble"  # a certificate authority
DEPENDENCIES = CACHE / "dependencies"  # a layer from which pip gets ours, for a controller
HOST_BIN = CACHE / "host" / "wrappers"

BARE = ["?essential", "apt", "mawk"]
INSTALLABLE = ["python3", "openssh-server", "ca-certificates"]
STANDARD = [*INSTALLABLE, "curl", "git", "iproute2", "procps", "rsync", "tmux", "unzip"]
VM = ["crun", "fuse3", "podman", "sudo"]
SLURM = ["mount", "munge", "slurm-client", "slurmctld", "slurmd"]
KUBERNETES = ["containerd", "containernetworking-plugins", "etcd-server", "mount", "runc"]
ACCOUNTING = ["mariadb-server", "slurmdbd"]
EXTRA = ["python3-pip", "python3-venv", "rclone", "sudo"]
WHEELS = ["cowsay", "iniconfig", "six", "uv"]  # all that the look-alikes' package index has
VM_INSTALLABLE = ["python3-pip", "python3-venv"]
DOCKER = "/usr/libexec/docker"  # the stand-in, which the package docker.io puts on the PATH
HOST_PROGRAMS = {"git": "git", "ip": "iproute2", "rclone": "rclone", "ssh": "openssh-client"}

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
DPKG_SETTINGS = """force-unsafe-io
path-exclude=/usr/share/doc/*
path-exclude=/usr/share/locale/*
"""


@functools.cache
def ensure():
    """Build whatever is missing or out of date. Safe to call from many processes at once."""
    linux.require_root()
    CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds set-uid programs
    with cache.locked(CACHE / "lock"):
        _step("bare", _build_bare, BARE)
        _step("repository", _build_repository, BARE, INSTALLABLE)
        _step("standard", lambda: _derive("standard", "bare", STANDARD), BARE, STANDARD)
        _step("vm", lambda: _derive("vm", "standard", VM), BARE, STANDARD, VM)
        _step("slurm", lambda: _derive("slurm", "standard", SLURM), BARE, STANDARD, SLURM)
        _step("kubernetes", _build_kubernetes, BARE, STANDARD, KUBERNETES)
        _step("layers", _build_layers, BARE, STANDARD, VM)
        _step("extras", _build_extras, BARE, STANDARD, EXTRA)
        _step("index", _build_index, WHEELS)
        _step("vm-repository", _build_vm_repository, BARE, STANDARD, VM, VM_INSTALLABLE, DOCKER)
        _step("host", _fetch_host_programs, _missing_programs())


def ensure_more(name, build, *inputs):
    """Build something that only some tests need. The steps share apt's lists, and so the lock."""
    ensure()
    with cache.locked(CACHE / "lock"):
        _step(name, build, *inputs)


def ensure_mpi():
    ensure_more("mpi", _build_mpi, BARE, STANDARD, VM_INSTALLABLE)


def ensure_dependencies():
    ensure_more("dependencies", _build_dependencies, _dependencies())


def ensure_accounting():
    build = functools.partial(_derive, "accounting", "slurm", ACCOUNTING)
    ensure_more("accounting", build, BARE, STANDARD, SLURM, ACCOUNTING)


def ensure_pebble():
    ensure_more("pebble", _build_pebble)


def become_root():
    """Start this very command again under sudo, if that is needed and possible."""
    if os.geteuid() and shutil.which("sudo"):
        CACHE.parent.mkdir(exist_ok=True)  # the user has other uses for it, so must own it
        print("The fake clouds' machines need root: using sudo.", file=sys.stderr)
        keep = [f"PATH={os.environ['PATH']}", "PYTHONDONTWRITEBYTECODE=1"]
        os.execvp("sudo", ["sudo", "env", *keep, sys.executable, *sys.orig_argv[1:]])


def path():
    """A PATH on which the programs that this machine lacked are found."""
    return f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin:{HOST_BIN}"


def layer(root):
    """The digest and size of a root as a Docker layer."""
    return json.loads((LAYERS / f"{root}.json").read_text())


def _step(name, build, *inputs):
    cache.build_if_stale(CACHE / f"{name}.done", build, inputs)


def _run(*command, check=True, **options):
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options
    )
    if check and done.returncode:
        output = (done.stdout + done.stderr)[-3000:]
        raise RuntimeError(f"{' '.join(map(str, command))[:200]} failed:\n{output}")
    return done.stdout


def _empty(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


@functools.cache
def _apt():
    """apt-get with package lists of its own."""
    if not shutil.which("apt-get"):
        raise RuntimeError("The fake clouds' machines are built with apt: use Debian or Ubuntu.")
    lists = CACHE / "lists"
    (lists / "partial").mkdir(parents=True, exist_ok=True)
    settings = [f"Dir::State::lists={lists}", f"Dir::Cache={CACHE}", "APT::Sandbox::User=root"]
    command = ["apt-get", "-qy", "-oDebug::NoLocking=1", *(f"-o{each}" for each in settings)]
    # A third party's source may be down. If one that matters is, the download says so.
    _run(*command, "update", check=False)
    return command


def _download(packages, root, folder):
    """Fetch the packages, and what they need that `root` lacks."""
    (_empty(folder) / "partial").mkdir()
    places = [
        f"-oDir::State::status={root}/var/lib/dpkg/status",
        f"-oDir::Cache::archives={folder}",
    ]
    _run(*_apt(), *places, "install", "--download-only", "--no-install-recommends", *packages)
    return sorted(folder.glob("*.deb"))


def _inside(root, script):
    """Run a script in `root`, with no network, in namespaces that end with it."""
    mounts = """mount --bind "$0" "$0"; mount -t proc proc "$0/proc"; mount --rbind /dev "$0/dev"
        cd "$0"; mount --move . /; exec chroot . "$@" """
    environment = {"PATH": SYSTEM_PATH, "DEBIAN_FRONTEND": "noninteractive", "LC_ALL": "C"}
    namespaces = ["unshare", "--mount", "--net", "--pid", "--uts", "--kill-child"]
    _run(*namespaces, "sh", "-ec", mounts, root, "sh", "-ec", script, env=environment)


def _write(file, text, mode=0o644):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(mode)


def _new_root(root):
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    return root


def _unpack(packages, root):
    unpack = 'dpkg-deb --fsys-tarfile "$0" | tar -x --keep-directory-symlink -C "$1"'
    for package in packages:
        _run("sh", "-c", unpack, package, root)


def _build_bare():
    """What debootstrap does, but with this machine's apt sources, proxies and keys."""
    root = _new_root(_empty(ROOTS / "bare"))
    _write(root / "var/lib/dpkg/status", "")
    _write(root / "etc/dpkg/dpkg.cfg.d/small", DPKG_SETTINGS)
    _write(root / "usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n", 0o755)
    _unpack(_download(BARE, root, root / "debs"), root)
    _inside(
        root,
        """ln -s mawk /usr/bin/awk
        dpkg --force-depends -i /debs/base-passwd_* /debs/base-files_*
        dpkg --force-depends -i /debs/dpkg_* /debs/libc6_*
        rm /usr/bin/awk
        dpkg --force-depends -i /debs/mawk_*
        dpkg --force-depends -i /debs/debconf_*
        dpkg --force-depends --skip-same-version --unpack /debs/*.deb
        dpkg --force-depends --configure -a
        rm -r /debs""",
    )
    _write(root / "etc/apt/sources.list", "deb [trusted=yes] file:/srv/repository ./\n")


def _build_repository():
    _index(_download(INSTALLABLE, ROOTS / "bare", REPOSITORY), REPOSITORY)


def _build_extras():
    """Only unpacked, as these need no more, and a root for each mix would take minutes."""
    debs = _empty(EXTRAS) / "debs"
    for name in EXTRA:
        _unpack(_download([name], ROOTS / "standard", debs), _new_root(EXTRAS / name))
    shutil.rmtree(debs)


def _add_wheels(names, layer):
    for name in names:
        folder = layer / "srv/simple" / name
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
        _run(*pip, "--constraint", CACHE.parents[1] / "constraints.txt", "--dest", folder, name)
        (wheel,) = folder.iterdir()
        _write(folder / "index.html", f'<!DOCTYPE html><a href="{wheel.name}">{wheel.name}</a>\n')


def _build_index():
    _add_wheels(WHEELS, _empty(INDEX))
    _write(INDEX / "etc/pip.conf", "[global]\nindex-url = file:///srv/simple\n")
    _write(INDEX / "etc/uv/uv.toml", 'index-url = "file:///srv/simple"\n')


def _build_mpi():
    _add_wheels(["mpi4py"], _empty(MPI))
    repository = MPI / "srv/repository"
    _index(_download(["openmpi-bin", *VM_INSTALLABLE], ROOTS / "standard", repository), repository)


def _build_dependencies():
    folder = _empty(DEPENDENCIES) / "srv/wheels"
    pip = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--python-version=3.11"]
    pins = CACHE.parents[1] / "constraints.txt"
    _run(*pip, "--constraint", pins, "--dest", folder, *_dependencies())
    _write(DEPENDENCIES / "etc/pip.conf", "[global]\nno-index = true\nfind-links = /srv/wheels\n")


def _dependencies():
    """Those of sky-ext itself, and of the extras that the tests give a controller keys for."""
    pairs = [each.partition(";")[::2] for each in importlib.metadata.requires("sky-ext")]
    wanted = ("", 'extra == "azure"', 'extra == "nebius"')
    todays = {name.strip() for name, marker in pairs if marker.strip() in wanted}
    return sorted(todays | {"pydantic>=2.7"})  # The controller of a release needs that too.


def _build_kubernetes():
    """Only unpacked, like the extras. A node lays it over the standard root."""
    debs = _empty(CONTAINERS) / "debs"
    _unpack(_download(KUBERNETES, ROOTS / "standard", debs), _new_root(CONTAINERS))
    shutil.rmtree(debs)


def _build_pebble():
    _unpack(_download(["pebble"], ROOTS / "standard", PEBBLE), _new_root(PEBBLE))


def _build_vm_repository():
    packages = _download(VM_INSTALLABLE, ROOTS / "vm", VM_REPOSITORY)
    docker = VM_REPOSITORY / "docker.io"
    fields = "Package: docker.io\nVersion: 0\nArchitecture: all\nDescription: stand-in\n"
    _write(docker / "DEBIAN/control", f"{fields}Maintainer: none\n")
    _write(docker / "usr/bin/docker", f'#!/bin/sh\nexec {DOCKER} "$@"\n', 0o755)
    _run("dpkg-deb", "--build", docker)
    _index([*packages, VM_REPOSITORY / "docker.io.deb"], VM_REPOSITORY)


def _index(packages, folder):
    entries = []
    for package in packages:
        package = package.rename(package.with_name(package.name.replace("%", "_")))
        data = package.read_bytes()
        entries.append(
            f"{_run('dpkg-deb', '--field', package).rstrip()}\nFilename: ./{package.name}\n"
            f"Size: {len(data)}\nSHA256: {hashlib.sha256(data).hexdigest()}\n"
        )
    (folder / "Packages").write_text("\n".join(entries))


def _derive(name, base, packages):
    root = _empty(ROOTS / name)
    _run("cp", "-a", f"{ROOTS / base}/.", root)
    repository = root / "srv/repository"
    _index(_download(packages, root, repository), repository)
    _inside(
        root,
        f"""apt-get update
        apt-get install -y --no-install-recommends {" ".join(packages)}
        rm -rf /srv/repository /etc/ssh/ssh_host_*""",
    )


def _build_layers():
    """Unpack the roots once for podman, so that a pull on a VM copies next to nothing."""
    names = ("bare", "standard")
    for root in names:
        _run("tar", "-cf", ROOTS / f"vm/{root}.tar", "-C", ROOTS / root, ".")
    _empty(LAYERS)
    podman = "podman --root /mnt --storage-driver overlay --cgroup-manager cgroupfs"
    _inside(
        ROOTS / "vm",
        f"""mkdir -p /var/lib/containers
        for folder in /run /mnt /var/tmp /var/lib/containers /dev/shm; do
            mount -t tmpfs scratch $folder
        done
        for root in {" ".join(names)}; do {podman} import /$root.tar; rm /$root.tar; done
        cp -a /mnt/overlay* /var/lib/layers""",
    )
    stored = json.loads((LAYERS / "overlay-layers/layers.json").read_text())
    for root, entry in zip(names, stored, strict=True):
        facts = {"digest": entry["diff-digest"], "size": entry["diff-size"]}
        (LAYERS / f"{root}.json").write_text(json.dumps(facts))


def _missing_programs():
    search = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
    search = ":".join(folder for folder in search.split(":") if folder != str(HOST_BIN))
    return [name for name in HOST_PROGRAMS if not shutil.which(name, path=search)]


def _fetch_host_programs():
    folder = _empty(HOST_BIN.parent)
    missing = _missing_programs()
    for package in _download([HOST_PROGRAMS[name] for name in missing], "", folder / "debs"):
        _run("dpkg-deb", "--extract", package, folder)
    shutil.rmtree(folder / "debs")
    libraries = ":".join(map(str, [*folder.glob("lib/*-gnu*"), *folder.glob("usr/lib/*-gnu*")]))
    programs = [*folder.glob("usr/bin/*"), *folder.glob("bin/*")]
    for program in programs:
        script = f'#!/bin/sh\nLD_LIBRARY_PATH="{libraries}" exec "{program}" "$@"\n'
        _write(HOST_BIN / program.name, script, 0o755)


if __name__ == "__main__":
    become_root()
    try:
        ensure()
    except RuntimeError as error:
        sys.exit(str(error))
