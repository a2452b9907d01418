"""Using an installed program or fetching a pinned one, with scripts for programs."""

import hashlib
import os
import shutil
import socket
import threading
from types import SimpleNamespace

import pytest

from sky_ext.agent import pinned
from sky_ext.agent.buckets import rclone
from sky_ext.agent.serve import caddy
from sky_ext.agent.wire import Refusal
from tests.fakes import releases

PLATFORMS = [f"{system}-{arch}" for system in ("linux", "mac") for arch in ("amd64", "arm64")]


def write_program(folder, version):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tool").write_text(f"#!/bin/sh\necho '{version}'; echo '- go 9.9'\n")
    (folder / "tool").chmod(0o755)
    return str(folder / "tool")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(pinned, "_RETRIES", 1)
    monkeypatch.setattr(pinned, "_FIRST_PAUSE", 0)
    with releases.serve_folder(tmp_path, "127.0.0.1") as serving:
        yield serving


@pytest.fixture
def publish(server, tmp_path):
    def make(form="zip", version="tool v2.11.4", inner="tool", algorithm="sha256", label="2.11.4"):
        write_program(tmp_path / "source" / inner, version)
        path = tmp_path / shutil.make_archive(tmp_path / label, form, tmp_path / "source")
        checksum = hashlib.new(algorithm, path.read_bytes()).hexdigest()
        pin = pinned.Pin(label, algorithm, dict.fromkeys(PLATFORMS, checksum))
        url = f"{server.url}/{path.name.replace(label, '{version}')}"
        return pinned.Release("tool", (2, 10), url, (pin,))

    return make


@pytest.fixture
def two_pins(publish):
    """As Caddy has them: an older version by SHA-512, and then a later one by SHA-256."""
    older = publish(version="2.11.2", algorithm="sha512", label="2.11.2")
    return older._replace(pins=older.pins + publish().pins)


def pretend_to_be(monkeypatch, platform):
    system, arch = platform.split("-")
    machine = SimpleNamespace(machine={"amd64": "x86_64", "arm64": "aarch64"}[arch])
    monkeypatch.setattr(pinned, "sys", SimpleNamespace(platform=system.replace("mac", "darwin")))
    monkeypatch.setattr(os, "uname", lambda: machine)


def kept(tmp_path):
    return [path.name for path in (tmp_path / "kept").rglob("*") if path.is_file()]


@pytest.mark.parametrize("version", ["tool v2.10.0-DEV", "v2.11.4 h1:abc=", "10.0"])
def test_an_installed_program_that_is_new_enough_is_used(server, publish, tmp_path, version):
    own = write_program(tmp_path / "bin", version)

    assert pinned.ensure(publish(), f"{tmp_path}/kept") == own
    assert server.requests == []


@pytest.mark.parametrize(("form", "inner"), [("zip", "tool-2.11.4"), ("gztar", ".")])
@pytest.mark.parametrize("installed", [None, "tool v2.9.9", "unknown"])
def test_any_other_is_replaced_by_one_download(server, publish, tmp_path, form, inner, installed):
    if installed:
        write_program(tmp_path / "bin", installed)
    release = publish(form, inner=inner)

    first, second = (pinned.ensure(release, f"{tmp_path}/kept") for _ in range(2))

    assert (pinned.version(first), second) == ((2, 11, 4), first)
    assert (len(server.requests), kept(tmp_path)) == (1, ["tool"])


def test_a_download_with_another_checksum_is_never_run(publish, tmp_path):
    release = publish(version=f"'; : >{tmp_path}/ran; echo '2.11")

    with pytest.raises(Refusal, match="checksum") as caught:
        pinned.ensure(release, f"{tmp_path}/kept", sha256="0" * 64)

    assert not isinstance(caught.value, pinned.Unavailable)
    assert (kept(tmp_path), (tmp_path / "ran").exists()) == ([], False)


def test_a_release_that_is_too_old_itself_is_refused(publish, tmp_path):
    with pytest.raises(Refusal, match="holds no tool"):
        pinned.ensure(publish(version="2.9"), f"{tmp_path}/kept")
    assert kept(tmp_path) == []


def test_a_missing_file_is_named_without_its_token(server, publish, tmp_path):
    with pytest.raises(pinned.Unavailable) as caught:
        pinned.ensure(publish(), f"{tmp_path}/kept", f"{server.url}/{{os}}.zip?token=hidden")

    assert "tool_url" in caught.value.args[1]
    assert not any(word in caught.value.args[0] for word in ("hidden", "{os}"))


def test_a_download_that_is_cut_short_is_tried_again_and_is_no_wrong_checksum(publish, tmp_path):
    def answer():
        for _ in range(2):
            with listener.accept()[0] as client:
                client.recv(4096)
                client.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: 99\r\n\r\nhalf")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=answer, daemon=True)).start()
        with pytest.raises(pinned.Unavailable, match="cut short"):
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
            pinned.ensure(publish(), f"{tmp_path}/kept", url)
        thread.join()


def test_a_platform_with_no_pin_is_told_to_install_it(publish, tmp_path):
    with pytest.raises(pinned.Unavailable, match=r"Install tool 2\.10 or newer"):
        pinned.ensure(publish()._replace(pins=()), f"{tmp_path}/kept")


@pytest.mark.parametrize(
    ("release", "tested"),
    [
        (caddy.RELEASE, [releases.VERSIONS["caddy"], releases.LATER_CADDY]),
        (rclone.RELEASE, [releases.VERSIONS["rclone"]]),
    ],
    ids=["caddy", "rclone"],
)
def test_every_platform_downloads_a_version_that_the_tests_run(
    server, tmp_path, monkeypatch, release, tested
):
    mirror = release._replace(url=release.url.replace("https://github.com", server.url))
    assert mirror.url.startswith(server.url)

    for platform in {platform for pin in release.pins for platform in pin.checksums}:
        pretend_to_be(monkeypatch, platform)
        with pytest.raises(pinned.Unavailable, match="could not be fetched"):
            pinned.ensure(mirror, f"{tmp_path}/kept")

        *_, tag, file = server.requests[-1].split("/")
        # Most tests run only the first, so nodes, which are all Linux, must get that one.
        assert tag[1:] in (tested[:1] if "linux" in platform else tested), platform
        assert f"{tag[1:]}-{platform}." in file.replace("_", "-")


@pytest.mark.parametrize("pin", caddy.RELEASE.pins + rclone.RELEASE.pins)
def test_each_pinned_checksum_has_the_form_of_its_algorithm(pin):
    for checksum in pin.checksums.values():
        assert len(bytes.fromhex(checksum)) == hashlib.new(pin.algorithm).digest_size


@pytest.mark.parametrize(("platform", "got"), [("linux-arm64", 2), ("mac-arm64", 4)])
def test_a_platform_gets_the_first_pin_that_lists_it(
    server, two_pins, tmp_path, monkeypatch, platform, got
):
    del two_pins.pins[0].checksums["mac-arm64"]
    pretend_to_be(monkeypatch, platform)

    first, second = (pinned.ensure(two_pins, f"{tmp_path}/kept") for _ in range(2))

    assert (pinned.version(first), second) == ((2, 11, got), first)
    assert server.requests == [f"/2.11.{got}.zip"]


def test_an_archive_that_no_longer_has_its_sha512_is_never_run(publish, two_pins, tmp_path):
    publish(version=f"'; : >{tmp_path}/ran; echo '2.11.2", label="2.11.2")
    expected = two_pins.pins[0].checksums["linux-amd64"]

    with pytest.raises(
        Refusal, match=f"SHA-512 checksum [0-9a-f]{{128}}, not {expected}"
    ) as caught:
        pinned.ensure(two_pins, f"{tmp_path}/kept")

    assert not isinstance(caught.value, pinned.Unavailable)
    assert (kept(tmp_path), (tmp_path / "ran").exists()) == ([], False)


@pytest.mark.parametrize("patch", [2, 4])
def test_a_mirror_of_any_pin_needs_no_checksum(server, two_pins, tmp_path, monkeypatch, patch):
    pretend_to_be(monkeypatch, "linux-arm64")
    (tmp_path / f"2.11.{patch}.zip").rename(tmp_path / "linux_arm64.zip")
    url = f"{server.url}/{{os}}_{{arch}}.zip"

    first, second = (pinned.ensure(two_pins, f"{tmp_path}/kept", url) for _ in range(2))

    assert (pinned.version(first), second, len(server.requests)) == ((2, 11, patch), first, 1)


def test_the_users_sha256_replaces_every_pin(server, publish, two_pins, tmp_path):
    own = publish(version="3.0", label="own").pins[0].checksums["linux-amd64"]

    with pytest.raises(Refusal, match=f"SHA-256 checksum .*, not {own}"):
        pinned.ensure(two_pins, f"{tmp_path}/kept", sha256=own)
    path = pinned.ensure(two_pins, f"{tmp_path}/kept", f"{server.url}/own.zip", own)

    assert pinned.version(path) == (3, 0)


def test_a_pins_own_sha256_chooses_its_version(two_pins, tmp_path):
    later = two_pins.pins[1].checksums["linux-amd64"]

    assert pinned.version(pinned.ensure(two_pins, f"{tmp_path}/kept", sha256=later)) == (2, 11, 4)


def test_what_an_earlier_release_fetched_is_used_until_it_is_damaged(server, two_pins, tmp_path):
    folder = tmp_path / "kept" / f"tool-{two_pins.pins[1].checksums['linux-amd64'][:16]}"
    fetched = write_program(folder, "2.11.4")

    assert (pinned.ensure(two_pins, f"{tmp_path}/kept"), server.requests) == (fetched, [])

    (folder / "tool").write_text("")
    assert pinned.version(pinned.ensure(two_pins, f"{tmp_path}/kept")) == (2, 11, 2)
