import pytest

from tests.fakes import linux


class Drive:
    """A drive of the laptop's, which is mounted at ./disk until a test takes it away."""

    def __init__(self, cli):
        self.path, self._store = cli.cwd / "disk", cli.folder / "store"
        self._is_mounted = False
        for folder in (self.path, self._store):
            folder.mkdir()
        linux.mount("tmpfs", self._store, "tmpfs", options="size=8m")
        self.mend()

    def unmount(self):
        if self._is_mounted:
            linux.unmount(self.path)
        self._is_mounted = False

    def make_read_only(self):
        linux.mount(None, self.path, flags=linux.REMOUNT | linux.BIND | linux.READ_ONLY)

    def fill(self):
        with pytest.raises(OSError, match="No space"):
            (self._store / "ballast").write_bytes(bytes(9 << 20))

    def mend(self):
        self.unmount()
        (self._store / "ballast").unlink(missing_ok=True)
        linux.mount(self._store, self.path, flags=linux.BIND)
        self._is_mounted = True

    def close(self):
        self.unmount()
        linux.unmount(self._store)


@pytest.fixture
def drive(cli):
    yield (made := Drive(cli))
    made.close()
