"""Using an installed program or fetching a pinned one, with scripts for programs."""

import hashlib
import shutil
import socket
import threading

import pytest

from sky_ext.agent import pinned
from sky_ext.agent.wire import Refusal
from tests.fakes.releases import serve_folder


def write_program(folder, version):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tool").write_text(f"#!/bin/sh\necho '{version}'; echo '- go 9.9'\n")
    (folder / "tool").chmod(0o755)
    return str(folder / "tool")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(pinned, "_PAUSES", (0,))
    with serve_folder(tmp_path, "127.0.0.1") as serving:
        yield serving


@pytest.fixture
def publish(server, tmp_path):
    def make(form="zip", version="tool v2.11.4", inner="tool-2.11.4"):
        write_program(tmp_path / "source" / inner, version)
        path = tmp_path / shutil.make_archive(tmp_path / "release", form, tmp_path / "source")
        checksum = hashlib.sha256(path.read_bytes()).hexdigest()
        sums = {f"{os}-{arch}": checksum for os in ("linux", "mac") for arch in ("amd64", "arm64")}
        return pinned.Release("tool", (2, 10), f"{server.url}/{path.name}", sums)

    return make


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
        pinned.ensure(publish()._replace(sha256={}), f"{tmp_path}/kept")
