"""The images that pods pull from the stand-in registry.

The large layers are folders that prepare.py has built. In a manifest, each is a tiny layer that
only names its folder. A node pulls those as it first boots, and swaps each for a link to the
folder. So later pulls are real ones, yet copy only what is the image's own.
"""

import functools
import io
import tarfile
from pathlib import Path, PurePosixPath

from tests.fakes import images, prepare, registry

PYTHON = "python:3.12-bookworm"
PRIVATE = f"registry.example.com/{images.PRIVATE}"
SANDBOX = "registry.example.com/fakes/pause:1"
MARKER = "stands-for"
_PIP = ("python3-pip", "python3-venv")
# The layers that nodes have, from the bottom up, by the image that brings them.
SEEDS = {
    SANDBOX: [prepare.ROOTS / "bare", prepare.INDEX],
    "registry.example.com/fakes/seed:1": [
        prepare.ROOTS / "standard",
        prepare.INDEX,
        *(prepare.EXTRAS / extra for extra in reversed(_PIP)),
    ],
}
FOLDERS = sorted({folder for folders in SEEDS.values() for folder in folders})


def on_node(folder):
    """Where a node has one of `FOLDERS`."""
    return f"/srv/layers/{folder.name}"


@functools.cache
def manifest(name):
    if seed := SEEDS.get(f"registry.example.com/{name}"):
        return registry.manifest(images.Image(), [*map(_placeholder, seed)])
    image = _python() if name == f"library/{PYTHON}" else images.find(name)
    folders = [prepare.ROOTS / image.root, prepare.INDEX]
    folders += [prepare.EXTRAS / extra for extra in reversed(image.extras)]
    layers = []
    for count, folder in enumerate(folders, 1):
        seeded = any(seed[:count] == folders[:count] for seed in SEEDS.values())
        layers.append(_placeholder(folder) if seeded else _archive({".": folder}))
    own = image.binds | image.shipped | image.files
    return registry.manifest(image, [*layers, _archive(own, image.user)])


def _python():
    """Like the official image, it has git, curl and an ssh client, and a pip that installs."""
    status = (prepare.ROOTS / "standard/var/lib/dpkg/status").read_text().split("\n\n")
    absent = tuple(f"Package: {name}\n" for name in ("openssh-server", "rsync", "tmux"))
    links = {"python": "python3", "python3": "python3", "pip": "pip3", "pip3": "pip3"}
    gone = ["sbin/sshd", "bin/rsync", "bin/tmux", "lib/python3.11/EXTERNALLY-MANAGED"]
    return images.Image(
        env={"PATH": f"/usr/local/bin:{prepare.SYSTEM_PATH}", "LANG": "C.UTF-8"},
        command=("python3",),
        binds={"/srv/repository": prepare.REPOSITORY},
        shipped={
            "/var/lib/dpkg/status": "\n\n".join(p for p in status if not p.startswith(absent)),
            **{f"/usr/local/bin/{k}": PurePosixPath("/usr/bin", v) for k, v in links.items()},
            **{f"/usr/{path}": None for path in gone},
        },
        extras=_PIP,
    )


def _placeholder(folder):
    return _archive({MARKER: on_node(folder)})


def _archive(contents, user=""):
    """A layer of texts, links, removals and this machine's files. `user` owns what is in /home."""
    entries = {PurePosixPath(path.lstrip("/")): content for path, content in contents.items()}
    homes = {folder for path in entries for folder in path.parents if _is_in_a_home(folder)}
    with io.BytesIO() as buffer:
        with tarfile.open(fileobj=buffer, mode="w") as tar:
            for path in sorted({*entries, *homes}):
                content, entry, data = entries.get(path), tarfile.TarInfo(str(path)), b""
                if isinstance(content, Path):
                    tar.add(content, entry.name)
                    continue
                if path in homes:
                    entry.type, entry.mode = tarfile.DIRTYPE, 0o755
                elif content is None:
                    entry.name = str(path.with_name(f".wh.{path.name}"))
                elif isinstance(content, str):
                    data = content.encode()
                    entry.size, entry.mode = len(data), 0o755 if data[:2] == b"#!" else 0o644
                else:
                    entry.type, entry.linkname = tarfile.SYMTYPE, str(content)
                if user and _is_in_a_home(path):
                    entry.uid, entry.gid = map(int, user.split(":"))
                tar.addfile(entry, io.BytesIO(data))
        return buffer.getvalue()


def _is_in_a_home(path):
    return len(path.parts) > 1 and path.parts[0] == "home"
