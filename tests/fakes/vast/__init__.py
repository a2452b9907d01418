"""A fake Vast.ai, after its OpenAPI document, SDK 1.9.1, recorded replies and users' reports."""

from tests.fakes.vast.cloud import FakeVast

Fake = FakeVast
