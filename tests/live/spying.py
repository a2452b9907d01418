"""Sees what passes between a provisioner and its cloud during a launch."""

import contextlib
from unittest import mock


@contextlib.contextmanager
def after(owner, method, note):
    """Collects what `note(result, self, *arguments)` returns after each call, unless None."""
    original, notes = getattr(owner, method), []

    def spy(*arguments, **options):
        result = original(*arguments, **options)
        if (noted := note(result, *arguments)) is not None:
            notes.append(noted)
        return result

    with mock.patch.object(owner, method, spy):
        yield notes
