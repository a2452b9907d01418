"""How a task names a bucket: by URL, or by a mapping with `name` and `store`."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from sky_ext.task import values
from sky_ext.task.forms import Either, Fields, Key, ListOf, Scalar, Section, ignored
from sky_ext.task.parts import Bucket
from sky_ext.task.problems import Invalid, Report

SCHEMES = {
    "s3": "s3",
    "gs": "gcs",
    "r2": "r2",
    "cos": "ibm",
    "oci": "oci",
    "nebius": "nebius",
    "cw": "coreweave",
    "vastdata": "vastdata",
}
_NO_HF = "Download it in `setup`, with `hf download`."
_NAME_RULE = "Use letters, digits, '-', '_' and '.'. If it comes from a variable, give it a value."
_NO_TUNING = "Mounts are not tuned per bucket."


def _name(text: str) -> str:
    return values.match(r"[a-z0-9][-\w.]{0,254}", text)[0]


def _at_region(text: str) -> tuple[str, str | None]:
    """OCI's buckets may be written NAME@REGION."""
    name, at, region = text.partition("@")
    if at and not re.fullmatch(r"[-a-zA-Z0-9]+", region):
        raise Invalid("has no valid region after '@'", "Write it like my-bucket@us-ashburn-1.")
    return name, region.lower() or None


def _name_key(text: str) -> str:
    _name(_at_region(text)[0])
    return text


def _source(text: str) -> Bucket | str:
    """A bucket whose path on the node is still to be set, or a local path."""
    if not (url := re.match(r"([a-zA-Z][a-zA-Z0-9]*)://(.*)", values.word(text))):
        return text
    scheme, rest = url[1].lower(), url[2]
    account = region = None
    if azure := re.fullmatch(r"([a-z0-9]+)\.blob\.core\.windows\.net/(.*)", rest, re.IGNORECASE):
        store, account, rest = "azure", azure[1].lower(), azure[2]
        if "?" in rest:
            raise Invalid("carries a token", "Remove it, and give credentials as secrets.")
    elif scheme in SCHEMES:
        store = SCHEMES[scheme]
    else:
        known = ", ".join(f"{name}://" for name in SCHEMES)
        fix = f"Use {known} or https://ACCOUNT.blob.core.windows.net/; fetch others in `setup`."
        raise Invalid("is not a URL of a supported store", _NO_HF if scheme == "hf" else fix)
    if store == "ibm":
        region, _, rest = rest.partition("/")
    name, _, prefix = rest.partition("/")
    if store == "oci":
        name, region = _at_region(name)
    try:
        return Bucket("", store, _name(name), prefix.strip("/"), account=account, region=region)
    except ValueError:
        raise Invalid("has no valid bucket name", _NAME_RULE) from None


SOURCE = Scalar(_source, "a path or a URL", "Write a local path, or a URL such as s3://bucket.")
_STORE = values.choice(*SCHEMES.values(), "azure", "volume", "hf")
STORAGE = Section(
    {
        "name": Key(Scalar(_name_key, "a bucket's name", _NAME_RULE), "Made when it is missing."),
        "source": Key(Either(SOURCE, ListOf(SOURCE, "")), "A bucket's URL, or paths to upload."),
        "store": Key(_STORE, "Who keeps the bucket. The default is s3."),
        "mode": Key(values.choice("MOUNT", "COPY", "MOUNT_CACHED"), "The default is MOUNT."),
        "persistent": Key(values.BOOLEAN, "Buckets are never deleted; false draws a notice."),
        "type": ignored(_NO_TUNING),
        "config": ignored(_NO_TUNING),
    }
)


def from_storage(fields: Fields, uploads: tuple[Path, ...], report: Report) -> Bucket | None:
    place, store, source = fields.place, fields.get("store"), fields.get("source")
    mode = fields.get("mode", "MOUNT")
    if fields.get("persistent") is False:
        text = f"{place}.persistent is ignored. Buckets are never deleted."
        report.notice(fields.line_of("persistent"), text)
    name, region = _at_region(fields.get("name", ""))
    if region and (source.store if isinstance(source, Bucket) else store) != "oci":
        cause = f"{place}.name: only a bucket of the store oci takes '@REGION'."
        report.problem(fields.line_of("name"), cause, "Remove that part, or add `store: oci`.")
    elif store == "hf":
        report.problem(fields.line_of("store"), f"{place}: the store hf is not supported.", _NO_HF)
    elif isinstance(source, Bucket):
        _check_beside_url(fields, source, report)
        return replace(source, mode=mode, region=source.region or region)
    elif isinstance(source, list) and any(isinstance(item, Bucket) for item in source):
        cause = f"{place}.source: a list holds local paths only."
        report.problem(fields.line_of("source"), cause, "Give each bucket a mount of its own.")
    elif name:
        if "store" not in fields.nodes:
            report.notice(fields.line, f"{place} names no store, so s3 is taken.")
        named = Bucket("", store or "s3", name, mode=mode, region=region)
        return replace(named, create=True, uploads=uploads)
    elif "name" not in fields.nodes and (source is not None or "source" not in fields.nodes):
        fix = "Add `name`, or give its URL as `source`. To copy local files, write `PATH: LOCAL`."
        report.problem(fields.line, f"{place} names no bucket.", fix)
    return None


def _check_beside_url(fields: Fields, bucket: Bucket, report: Report) -> None:
    if fields.get("store", bucket.store) != bucket.store:
        cause = f"{fields.place}: store is {fields['store']}, but the URL is of {bucket.store}."
        report.problem(fields.line_of("store"), cause, "Remove `store`, or change the URL.")
    if _at_region(fields.get("name", bucket.name))[0] != bucket.name:
        text = f"{fields.place}.name is ignored. The URL names the bucket."
        report.notice(fields.line_of("name"), text)
