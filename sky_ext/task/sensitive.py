"""Tells which envs look like secrets, and masks their values for listings."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

MASK = "***"

_SECRET_WORD = (
    r"(^|_)([A-Z]*(PASSWORD|PASSWD|PASSPHRASE|SECRET|APIKEY|CREDENTIAL)S?"
    r"|(API|ACCESS|PRIVATE|AUTH)_?(KEYS?|TOKEN)|CONNECTION_STRING|SERVICE_ACCOUNT_JSON|WEBHOOK)"
    r"(_|$)"
)
# These words have other meanings too, so their place in the name counts.
_AMBIGUOUS_WORD = r"_TOKEN_|TOKEN$|(^|_)KEY$|_(PASS|PWD|PAT|AUTH|AUTHORIZATION|SAS|JWT|COOKIE)$"
_HARMLESS_USE = (
    r"(^|_)(MAX|MIN|NUM|N|PER|[BE]O[ST]|PAD|UNK|SEP|CLS|MASK|STOP|START|END|SPECIAL|FIRST|LAST|NEXT"
    r"|IMAGE|VIDEO|AUDIO|PLACEHOLDER|SORT|CACHE|PUBLIC|PRIMARY|FOREIGN|PARTITION|GROUP|TEXT|LABEL"
    r"|INPUT|OUTPUT|TARGET|METRIC|DATA|DATASET|CONFIG|PROMPT|OBJECT|RANDOM|P?RNG|FORWARD|BACKWARD"
    r"|SECOND|SINGLE|MULTI|ONE|TWO|LOW|HIGH|USE)_?(TOKEN|KEY|PASS|AUTH)(_|$)"
)
# Such a name says something about a secret, and does not hold it.
_DESCRIPTION = (
    r"_(FILE|PATH|DIR|IDS?|NAME|TYPE|LIMIT|LEN|LENGTH|COUNT|SIZE|BUDGET|TTL|RATE|RATIO|PROB"
    r"|DROPOUT|MODE|DIM|INDEX)$"
)
_KEY_SHAPE = r"(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|rpa_)[-\w]{20,}"
_IN_URL = (
    r"(://[^/:@\s]*:)(?!\d+/)\S+(?=@)",
    r"(https?://)[^/:@\s]+(?=@)",
    r"(?i)([?&;][-\w]*(?:token|password|secret|signature|sig|api_?key)=)[^&;\s]+",
)


def masked(envs: Mapping[str, str]) -> dict[str, str]:
    """Return the envs as a listing may show them. Of a URL, only the password is hidden."""
    return {name: _shown(name, value) for name, value in envs.items()}


def names_in(envs: Mapping[str, str]) -> list[str]:
    """Return the names of the envs that look like secrets, whether masked already or not."""
    unmasked = {name: value.replace(MASK, "x") for name, value in envs.items()}
    return [name for name, value in unmasked.items() if _shown(name, value) != value]


def advice(names: Iterable[str]) -> str:
    """Return the notice for these envs."""
    first, *others = names
    subject = f"{', '.join([first, *others])} look like secrets"
    return (
        f"{subject if others else f'{first} looks like a secret'}. Listings mask such values, but "
        f"envs are stored on disk, here and on the nodes. With --secret {first} or --secret-file, "
        "they are not."
    )


def _shown(name: str, value: str) -> str:
    if value.lower() in ("", "0", "1", "true", "false"):
        return value
    if _is_secret_name(name) or re.fullmatch(_KEY_SHAPE, value) or "PRIVATE KEY-----" in value:
        return MASK
    for pattern in _IN_URL if "://" in value else ():
        value = re.sub(pattern, rf"\g<1>{MASK}", value)
    return value


def _is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).upper().rstrip("_0123456789")
    if re.search(_DESCRIPTION, words):
        return False
    if re.search(_SECRET_WORD, words):
        return True
    return bool(re.search(_AMBIGUOUS_WORD, words)) and not re.search(_HARMLESS_USE, words)
