"""Which rclone this node runs. Those that distributions package are too old to trust."""

from __future__ import annotations

import time

from . import node, pinned, tools
from .wire import Refusal

RELEASE = pinned.Release(
    "rclone",
    # Mounts by 1.53, 1.60 and 1.61 were seen to lose a folder that is renamed as it uploads.
    (1, 63, 1),
    "https://github.com/rclone/rclone/releases/download/v{version}/rclone-v{version}-{os}-{arch}.zip",
    # The checksums are the ones in cashapp/hermit-packages, and unrelated projects pin the same.
    (
        pinned.Pin(
            "1.73.3",
            "sha256",
            {
                "linux-amd64": "70278c22b98c7d02aed01828b70053904dbce4c8a1a15d7781d836c6fdb036ea",
                "linux-arm64": "ed2a638b4cb15abe4f01d6d9c015f3a1cb41aa7a17c96db2725542c61f353b8e",
            },
        ),
        pinned.Pin(
            "1.75.0",
            "sha256",
            {
                "linux-amd64": "aa2804e08f48250e71009c727124b6341cd0288465804a9a09d14663cabafbaa",
                "linux-arm64": "d0ad88ba4c8e285b7c9efa591e0ab643280a91741e13c27f3a9c0957ccfa5203",
            },
        ),
    ),
)
_CHOICE_SECONDS = 300  # so that a launch with several buckets waits for a dead address once


def choose(url: str | None, sha256: str | None, network: dict[str, str]) -> list[str]:
    """Settle on a program, for all later work on buckets. Returns warnings.

    `network` has the task's variables for proxies and certificates.
    """
    before, source = node.load(_choice()), [url, sha256, network]
    if before and before["source"] == source and time.time() < before["until"]:
        return []
    warnings = []
    try:
        path = pinned.ensure(RELEASE, f"{node.LASTING}/programs", url, sha256, network=network)
    except pinned.Unavailable as error:
        cause, hint = error.args
        try:  # an old one still copies, and some hosts reach only a package mirror
            path = tools.ensure("rclone")
        except Refusal as refusal:
            raise Refusal(f"{cause} {refusal.args[0]}", hint) from None
        warnings.append(f"{cause} The older {path} is used. {hint}")
    choice = {"path": path, "version": pinned.version(path), "source": source}
    node.save(_choice(), {**choice, "until": time.time() + _CHOICE_SECONDS})
    return warnings


def chosen() -> tuple[str, tuple[int, ...]]:
    """The program and its version."""
    if choice := node.load(_choice()):
        return choice["path"], tuple(choice["version"])
    path = tools.ensure("rclone")  # an earlier release attached the buckets, with the node's own
    return path, pinned.version(path)


def check_can_mount() -> None:
    if (version := chosen()[1]) < RELEASE.oldest:
        raise Refusal(
            f"a mount by rclone {'.'.join(map(str, version))} can lose writes",
            "Launch again once the node can fetch a newer one: see rclone_url in config.yaml.",
        )


def _choice() -> str:
    return f"{node.MEMORY}/rclone.json"
