"""A log file per command, for errors to point to. It gets no arguments: they may be secrets."""

from __future__ import annotations

import logging
import os
import time
from pathlib import Path

import sky_ext
from sky_ext import home
from sky_ext.errors import StateError

KEPT = 50


class DebugLog(logging.Handler):
    """Creates its file at the first record, so that quick commands leave none."""

    def __init__(self, verb: str) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(name)s %(message)s"))
        self._verb = verb
        self.path: Path | None = None
        logger = logging.getLogger("sky_ext")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(self)
        logger.propagate = False
        # Libraries would otherwise print their own warnings and tracebacks.
        logging.getLogger().addHandler(logging.NullHandler())

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.path = self.path or self._create()
            with self.path.open("a", encoding="utf-8", errors="replace") as file:
                file.write(self.format(record) + "\n")
        except (OSError, StateError):
            self.path = None  # a full disk must not hide the error that is being logged

    def _create(self) -> Path:
        folder = home.folder("logs", "debug")
        for old in sorted(folder.glob("*.log"))[: 1 - KEPT]:
            old.unlink(missing_ok=True)
        path = folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{self._verb}-{os.getpid()}.log"
        home.write(path, f"sky-ext {sky_ext.__version__} {self._verb}\n")
        return path
