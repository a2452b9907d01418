"""Resource Manager's conventions: paths, errors, pages and strict bodies."""

import importlib
from urllib.parse import urlencode

from tests.fakes.web import HttpError

SUBSCRIPTION = "/subscriptions/{subscription}"
GROUP = SUBSCRIPTION + "/resourceGroups/{group}"
COMPUTE = "/providers/Microsoft.Compute"
NETWORK = "/providers/Microsoft.Network"


def refusal(status, code, message, **more):
    return HttpError(status, {"error": {"code": code, "message": message, **more}})


def page(cloud, request, items):
    start = int(request.query.get("$skiptoken", 0))
    end = start + cloud.page_size
    query = urlencode(request.query | {"$skiptoken": end})
    more = {"nextLink": f"{cloud.url}{request.path}?{query}"} if end < len(items) else {}
    return {"value": items[start:end], **more}


def body(request, package, model):
    """The request's JSON. The SDKs send any dict as it is, so their models judge the keys."""
    models = importlib.import_module(f"azure.mgmt.{package}.models")
    _check(getattr(models, model)(request.json))
    return request.json


def _check(value):
    if fields := getattr(value, "_attr_to_rest_field", None):
        if unknown := set(value) - {field._rest_name for field in fields.values()}:
            message = f"Could not find member '{min(unknown)}' on '{type(value).__name__}'."
            raise refusal(400, "BadRequest", message)
        value = list(value._data.values())
    for each in value if isinstance(value, list) else ():
        _check(each)


def check_tags(tags):
    for key, value in (tags or {}).items():
        if set(key) & set("<>%&\\?/") or len(key) > 512:
            raise refusal(400, "InvalidTagNameCharacters", f"The tag name '{key}' is invalid.")
        if not isinstance(value, str) or len(value) > 256 or len(tags) > 50:
            raise refusal(400, "InvalidTag", f"The tag '{key}' is invalid.")
