"""A plugin's `Settings` dataclass is read and checked by its annotations."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NewType, Optional, TypedDict

import pytest

from sky_ext.config import Config, cloud_settings
from sky_ext.errors import UsageError
from sky_ext.provision import registry


class Tier(enum.Enum):
    FAST = "fast"
    SLOW = 2


@dataclass(frozen=True)
class Hop:
    host: str
    port: int = 22
    via: "Hop | None" = None


class Size(NamedTuple):
    least: int
    most: int


class Tags(TypedDict):
    team: str


@dataclass(frozen=True)
class Settings:
    user: str | None = None
    password: str | None = None
    count: int = 1
    zone: str | None = "a"
    derived: str = field(default="", init=False)

    def __post_init__(self):
        if self.count < 1:
            raise ValueError("count must be at least 1")
        if self.password and not self.user:
            raise ValueError("password needs user")


def read(kind, value):
    model = make_dataclass("Settings", [("key", kind, None)], frozen=True)
    return cloud_settings.read("acme", model, {"key": value}).key


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (str, " 010 ", " 010 "),
        (bool, "No", False),
        (bool, "1", True),
        (bool, False, False),
        (int, "-3", -3),
        (int, "3.0", 3),
        (float, "4", 4.0),
        (float | None, "1e-3", 0.001),
        (Optional[int], "0", 0),  # noqa: UP045
        (int | str, "3", "3"),
        (int | float, "0.5", 0.5),
        (str | dict[str, str] | None, {"a": "b"}, {"a": "b"}),
        (tuple[str, ...], ["NO"] * 300, ("NO",) * 300),
        (tuple[int, str], ["1", "2"], (1, "2")),
        (list[int], ["1"], [1]),
        (Sequence[bool], ["on"], [True]),
        (frozenset[str], ["a", "a"], frozenset("a")),
        (Mapping[int, list[float]], {"1": ["2"]}, {1: [2.0]}),
        (dict, {"a": ["1"]}, {"a": ["1"]}),
        (Any, ["1", {"a": "b"}], ["1", {"a": "b"}]),
        (Literal["a", 2], "2", 2),
        (Tier, "fast", Tier.FAST),
        (Tier, "2", Tier.SLOW),
        (Path, "~/key", Path("~/key")),
        (Decimal, "0.10", Decimal("0.10")),
        (date, "2026-01-02", date(2026, 1, 2)),
        (timedelta, "5m", timedelta(minutes=5)),
        (Annotated[int, "a note"], "3", 3),
        (NewType("Port", int), "3", 3),
        (Hop, {"host": "a", "via": {"host": "b", "port": "2"}}, Hop("a", 22, Hop("b", 2))),
        (Size, ["1", "2"], Size(1, 2)),
        (Size, {"least": "1", "most": "2"}, Size(1, 2)),
        (Tags, {"team": "a"}, {"team": "a"}),
    ],
)
def test_each_annotation_gives_a_value_of_its_type(kind, value, expected):
    assert repr(read(kind, value)) == repr(expected)


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        (int, "1.5", "acme.key: '1.5' is not a whole number."),
        (float | None, "cheap", "acme.key: 'cheap' is not a number."),
        (bool, "maybe", "is not true or false"),
        (str, ["a"], "acme.key cannot be a list."),
        (tuple[str, ...], "US", "Write a list, such as [a, b]."),
        (tuple[int, int], ["1"], "needs 2 items, and has 1"),
        (dict[str, int], {"a": "b"}, "acme.key.a: 'b' is not a whole number."),
        (Tier, "quick", "Use one of: fast, 2."),
        (Decimal, "much", "is not a valid Decimal"),
        (Hop, {"port": "2"}, "'host'"),
        (Hop, {"hots": "a"}, "acme.key.hots is not a setting.\nDid you mean 'host'?"),
    ],
)
def test_a_wrong_value_is_refused_by_name(kind, value, words):
    with pytest.raises(UsageError, match=r"Mend it in config\.yaml") as caught:
        read(kind, value)
    assert words in str(caught.value)


def test_the_dataclass_has_the_last_word():
    with pytest.raises(UsageError, match="acme has a wrong setting: count must be at least 1"):
        cloud_settings.read("acme", Settings, {"count": "0"})
    with pytest.raises(UsageError, match=r"Its settings are: user, password, count, zone\."):
        cloud_settings.read("acme", Settings, {"derived": "x"})


def test_a_null_is_none_only_where_the_field_allows_that():
    found = cloud_settings.read("acme", Settings, {"zone": None, "count": None})

    assert found == Settings(zone=None, count=1)


@pytest.mark.parametrize("wrong", [{"count": "many"}, {"count": "0"}, {"cuont": "2"}])
def test_ending_a_bill_leaves_out_only_the_wrong_setting(wrong):
    given = {**wrong, "user": "me", "password": "secret"}

    assert cloud_settings.read_usable("acme", Settings, given) == Settings("me", "secret")


def test_a_clouds_own_settings_are_read_from_text():
    given = {"countries": ["US"], "verified_only": "false", "min_direct_ports": "3"}
    given |= {"min_reliability": "0.9", "min_hours_left": "4", "max_bandwidth_cost": "2.5"}

    loaded = registry.load("vast", Config(clouds={"vast": given})).settings

    assert repr([getattr(loaded, key) for key in given]) == "[('US',), False, 3, 0.9, 4.0, 2.5]"
