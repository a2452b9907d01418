"""What stands in for Docker images. A name that is not listed here gives the standard root."""

from dataclasses import dataclass, field
from pathlib import Path

from tests.fakes import prepare

BARE = "fakes/bare:1"  # neither sshd nor python3, and apt can install both
NO_PACKAGES = "fakes/no-packages:1"  # nor any way to install them
WITH_ENV = "fakes/with-env:1"
PRIVATE = "fakes/private:1"
MISSING = "fakes/missing:1"
LOGIN = ("robot", "s3cret 'pass' $word")

ENV = {
    "PATH": f"/opt/image/bin:{prepare.SYSTEM_PATH}",
    "IMAGE_GREETING": "it's the image's \"own\" $value",
}


@dataclass(frozen=True)
class Image:
    root: str = "standard"  # a folder that prepare.py builds
    env: dict[str, str] = field(default_factory=dict)
    files: dict[str, str | None] = field(default_factory=dict)  # None removes
    binds: dict[str, Path] = field(default_factory=dict)
    command: tuple[str, ...] = ("sleep", "infinity")


IMAGES = {
    BARE: Image("bare", binds={"/srv/repository": prepare.REPOSITORY}),
    NO_PACKAGES: Image("bare", files={"/usr/bin/apt-get": None, "/usr/bin/apt": None}),
    WITH_ENV: Image(env=ENV, files={"/opt/image/bin/image-tool": "#!/bin/sh\necho image tool\n"}),
    PRIVATE: Image(files={"/etc/private-image": "private\n"}),
}


def find(name):
    return IMAGES.get(_short(name), Image())


def pull_error(name, login=None):
    """Docker's words for why this pull fails, if it does. `login` is (user, password)."""
    if _short(name) == MISSING:
        return f"manifest for {name} not found: manifest unknown"
    if _short(name) == PRIVATE and tuple(login or ()) != LOGIN:
        repository = name.rpartition(":")[0]
        return (
            f"pull access denied for {repository}, repository does not exist or may require "
            "'docker login': denied: requested access to the resource is denied"
        )
    return None


def _short(name):
    """The name without its registry."""
    return "/".join(name.split("/")[-2:])
