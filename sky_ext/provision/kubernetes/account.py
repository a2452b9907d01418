"""Which contexts may be asked, and what the user may do in their namespaces."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sky_ext import errors, parallel
from sky_ext.provision.instances import Account
from sky_ext.provision.kubernetes import api
from sky_ext.provision.kubernetes.api import Place
from sky_ext.provision.kubernetes.settings import Settings
from sky_ext.task.forms import suggest

Rights = Mapping[str, Sequence[str]]  # These are verbs, by resource.
NEEDED: Rights = {"pods": ("get", "list", "create", "delete"), "pods/exec": ("create",)}
FOR_A_LOGIN: Rights = {"secrets": ("create", "delete")}
FOR_A_CLAIM: Rights = {"configmaps": ("get", "list", "create", "delete")}
_HELPFUL: Rights = {"pods": ("watch",), "pods/log": ("get",), "events": ("list",)}
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
_NAME_ONE = (
    "Name one with --infra k8s/CONTEXT, or under kubernetes.allowed_contexts in config.yaml."
)


def get_account(settings: Settings) -> str:
    """Return a constant. Each cluster's own record has its kubeconfig, context and namespace."""
    return "your own kubeconfig"


def check_credentials(settings: Settings) -> Account:
    """Check the user's rights in each context that config.yaml names. One that works is enough."""
    if not (named := named_contexts(settings)):
        raise errors.CredentialsMissing("No Kubernetes context is named.", _NAME_ONE)

    def check(context: str) -> str:
        place = place_of(context, settings)
        place.items("pods", labelSelector="sky-ext/cluster=none")
        rules = rules_in(place)
        require(place, rules, NEEDED)
        lacking = _lacking(rules, _HELPFUL)
        return lacking and f"On {place.title} you may not {lacking}, so messages will say less."

    outcomes = parallel.attempt_all(check, named)
    errors.cloud_failures(outcomes, one_must_work=True)  # Those that it returns become notes.
    notes = tuple(" ".join(str(each).splitlines()) for each in outcomes if each)
    return Account(get_account(settings), f"kubectl, for {', '.join(named)}", notes=notes)


def named_contexts(settings: Settings) -> list[str]:
    """Return the contexts that the settings name. kubectl is not run unless they name all."""
    if settings.allowed_contexts == "all":
        return list(api.contexts(api.kubeconfig_files(settings.kubeconfig)))
    return settings.named_contexts


def contexts_for(region: str | None, settings: Settings) -> list[str]:
    """Return the contexts that a task means. The current one is no default, as it changes."""
    named = named_contexts(settings)
    if region:
        known = (*named, *api.contexts(_files(region, settings)))
        exact = region in known or region in settings.pinned
        context = (
            region if exact else next((e for e in known if e.lower() == region.lower()), region)
        )
        if isinstance(settings.allowed_contexts, tuple) and context not in named:
            raise errors.Unsupported(f"The context {context} is not among allowed_contexts.")
        return [context]
    if named := named or list(settings.pinned):
        return named
    files = api.kubeconfig_files(settings.kubeconfig)
    if len(every := list(api.contexts(files))) == 1:
        return every
    has = f"the contexts {', '.join(every)}" if every else "no context"
    raise errors.Unsupported(
        f"The task names no context, and {os.pathsep.join(files)} has {has}.", _NAME_ONE
    )


def place_of(context: str, settings: Settings) -> Place:
    files = _files(context, settings)
    if not (place := (known := api.contexts(files)).get(context)):
        has = f"It has: {', '.join(known)}." if known else "Set KUBECONFIG, or get a kubeconfig."
        raise errors.Unsupported(
            f"{os.pathsep.join(files)} has no context named {context!r}.",
            f"{suggest(context, list(known), '')} {has}".strip(),
        )
    pin, of_task = settings.pinned.get(context), settings.task_layers(context)[::-1]
    chosen = (*(each.namespace for each in of_task), pin and pin.namespace)
    namespace = next(filter(None, chosen), settings.options(context).namespace)
    return replace(place, namespace=namespace or place.namespace)


def pinned_settings(regions: Collection[str | None], settings: Settings) -> dict[str, Any]:
    """Return where these contexts lead now, which a later shell or `kubens` must not change."""
    pinned = {}
    for region in regions:
        with suppress(errors.CloudError):
            for place in (place_of(each, settings) for each in contexts_for(region, settings)):
                files = list(place.kubeconfig)
                pinned[place.context] = {"namespace": place.namespace, "kubeconfig": files}
    return {"pinned": pinned} if pinned else {}


def rules_in(place: Place) -> list[api.Object] | None:
    """Return the user's rules, or None if the server cannot list all, as with a cloud's own IAM."""
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": place.namespace},
    }
    try:
        status = place.ask(_REVIEWS, review)["status"]
    except (api.Refusal, api.NoRight):
        return None
    return None if status.get("incomplete") else list(status.get("resourceRules") or ())


def require(place: Place, rules: Iterable[api.Object] | None, *wanted: Rights) -> None:
    """Raise before anything is made that the user could not reach, or not delete again."""
    if lacking := ", or ".join(filter(None, (_lacking(rules, each) for each in wanted))):
        raise api.NoRight(
            f"In the namespace {place.namespace} of {place.title}, you may not {lacking}.",
            f"Set kubernetes.namespace if yours is another. Otherwise: {api.ROLE_HINT}",
        )


def _lacking(rules: Iterable[api.Object] | None, wanted: Rights) -> str:
    def allows(rule: api.Object, verb: str, resource: str) -> bool:
        resources = {"*", resource, f"*/{resource.partition('/')[2]}"}
        pairs = (({"*", verb}, "verbs"), (resources, "resources"), ({"*", ""}, "apiGroups"))
        is_for_all = not rule.get("resourceNames")
        return is_for_all and all(some & {*rule.get(key, ())} for some, key in pairs)

    if rules is None:
        return ""
    missing = {
        resource: [verb for verb in verbs if not any(allows(e, verb, resource) for e in rules)]
        for resource, verbs in wanted.items()
    }
    return ", or ".join(f"{', '.join(verbs)} {what}" for what, verbs in missing.items() if verbs)


def _files(context: str, settings: Settings) -> tuple[str, ...]:
    pin = settings.pinned.get(context)
    if pin and any(map(os.path.exists, pin.kubeconfig)):
        return pin.kubeconfig
    return api.kubeconfig_files(settings.kubeconfig)
