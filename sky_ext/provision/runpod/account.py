"""Who the key is, and what it may do."""

from __future__ import annotations

from sky_ext import parallel
from sky_ext.provision.instances import Account
from sky_ext.provision.runpod import community, credentials
from sky_ext.provision.runpod.api import CLUSTERS, GPU_TYPES, PODS, REGISTRIES, Api
from sky_ext.provision.runpod.refusals import Forbidden
from sky_ext.provision.runpod.settings import Settings


def get_account(settings: Settings) -> str:
    return credentials.find().fingerprint


def check_credentials(settings: Settings) -> Account:
    api = Api()
    if settings.community_cloud:  # or every plan would rule RunPod out
        community.require_sdk()
    api.probe(PODS)
    without = {
        GPU_TYPES: "prices come from the snapshot",
        CLUSTERS: "tasks with several nodes fail",
        REGISTRIES: "private images fail",
    }
    notes = []
    for kind, outcome in zip(without, parallel.attempt_all(api.probe, without), strict=True):
        if isinstance(outcome, Forbidden):
            notes.append(f"The key may not list {kind.noun}s, so {without[kind]}. {outcome.hint}")
        elif outcome is not None:
            raise outcome
    return Account(api.key.fingerprint, api.key.source, notes=tuple(notes))
