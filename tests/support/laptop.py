"""What befalls the user's computer: its network, its disk, its Python and its virtualenv."""

import contextlib
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from types import SimpleNamespace

from tests.fakes import faults, forwarding, linux

CHECKOUT = Path(__file__).parents[2]


class Uplink:
    """The laptop's way to the clouds and to published ports. Make it before the first command."""

    def __init__(self, cli, monkeypatch):
        self._cli = cli
        self._should_cut = lambda size: False
        copy = forwarding._copy

        def metered(source, sink):
            def receive(size):
                data = source.recv(size)
                return b"" if self._should_cut(len(data)) else data

            copy(SimpleNamespace(recv=receive), sink)

        monkeypatch.setattr(forwarding, "_copy", metered)

    def cut_when(self, judge):
        """Show the judge the size of all that passes, and hang up whenever it returns True."""
        self._should_cut = judge

    @contextlib.contextmanager
    def offline(self):
        rules = [cloud.inject(faults.hang(0), times=None) for cloud in self._cli.clouds]
        self.cut_when(lambda size: True)
        try:
            yield
        finally:
            self.cut_when(lambda size: False)
            for rule in rules:
                rule.cancel()

    @contextlib.contextmanager
    def asleep(self):
        """Freeze the laptop. No answer that was on its way is there when it wakes."""
        with self._cli.asleep(), self.offline():
            yield


class Home:
    """`~/.sky-ext` on a small drive of its own. Make it before the first command."""

    def __init__(self, cli):
        self._folder = cli.state
        cli.env["TMPDIR"] = cli.folder
        self._folder.mkdir(exist_ok=True)
        linux.mount("home", self._folder, "tmpfs", options="size=16m,mode=700")

    def fill(self):
        with contextlib.suppress(OSError), (self._folder / "filler").open("wb", 0) as filler:
            while True:
                filler.write(bytes(4096))

    def free(self):
        (self._folder / "filler").unlink()

    @contextlib.contextmanager
    def read_only(self):
        subprocess.run(["mount", "-o", "remount,ro", self._folder], check=True)
        try:
            yield
        finally:
            subprocess.run(["mount", "-o", "remount,rw", self._folder], check=True)

    def close(self):
        linux.unmount(self._folder)


@contextlib.contextmanager
def unwritable(folder, how, size="4m"):
    """The folder's files, on a disk that is "full" or "read-only"."""
    copy = folder.with_name("copy")
    subprocess.run(["cp", "-a", folder, copy], check=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    try:
        subprocess.run(["cp", "-a", f"{copy}/.", folder], check=True)
        if how == "full":
            subprocess.run(["dd", "if=/dev/zero", f"of={folder}/filler"], capture_output=True)
        else:
            subprocess.run(["mount", "-o", "remount,ro", folder], check=True)
        yield
    finally:
        subprocess.run(["umount", "-l", folder], check=True)
        shutil.rmtree(copy)


def spoil_python(cli, code):
    """Run this code first in every Python that later commands start, such as the controller.

    Return a file that exists once one has run it.
    """
    (folder := cli.folder / "spoiled").mkdir()
    has_run = folder / "has-run"
    (folder / "sitecustomize.py").write_text(f"{code}\nopen({str(has_run)!r}, 'w').close()\n")
    cli.env["PYTHONPATH"] = folder
    return has_run


class Virtualenv:
    """A copy of the checkout, laid out as pip installs it, with this environment's libraries."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder, symlinks=True)
        (self._site / "libraries.pth").write_text("\n".join(site.getsitepackages()))
        shutil.copytree(CHECKOUT / "sky_ext", self._package)
        for name in ("templates", "catalogs"):
            shutil.copytree(CHECKOUT / name, self._package / name)

    @property
    def _site(self):
        return self.folder / Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)

    @property
    def _package(self):
        return self._site / "sky_ext"

    @property
    def prelude(self):
        """Return the `prelude` that makes a command run from this environment."""
        python = str(self.folder / "bin/python")
        program = [python, "-c", "from sky_ext.cli.main import main; main()"]
        return f"import os, sys; os.execv({python!r}, {program!r} + sys.argv[1:])"

    def move(self):
        self.folder = self.folder.rename(self.folder.with_name("moved"))

    def upgrade(self):
        """Replace every source file, and keep the version, as an install from git does."""
        for file in self._package.rglob("*.py"):
            text = file.read_text()
            os.unlink(file)
            file.write_text(f"{text}\n# A later commit.\n")
