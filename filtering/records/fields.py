"""Values inside a record, by dotted path."""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import orjson

from keepline.filtering.records import json_edits

ABSENT: Any = object()
_BLANKS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-"})
# 0,75 can only be a decimal; 1,234 could be a thousand.
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))([eE][-+]?\d+)?")


def _child(node: Any, key: str) -> Any:
    if isinstance(node, str) and node.startswith("{"):
        try:
            node = orjson.loads(node)
        except orjson.JSONDecodeError:
            return ABSENT
    if isinstance(node, list):
        return node[int(key)] if key.isdecimal() and int(key) < len(node) else ABSENT
    if not isinstance(node, dict):
        return ABSENT
    if key in node:
        return node[key]
    wanted = key.casefold()
    return next((value for name, value in node.items() if name.strip().casefold() == wanted), ABSENT)


def lookup(record: Any, path: str) -> Any:
    """The value at `path`, or ABSENT. An exact key wins; then letter case is ignored; then dots descend."""
    value = _child(record, path)
    if value is ABSENT and "." in path:
        head, _, rest = path.partition(".")
        return lookup(_child(record, head), rest)
    return value


def column(records: Sequence[dict[str, Any]], path: str) -> list[Any]:
    """`lookup` in each record, quickly where all of them have that very key, or none has one like it."""
    with suppress(KeyError):
        return [record[path] for record in records]
    names = {name.strip().casefold() for name in set().union(*records)}
    if names.isdisjoint(form.strip().casefold() for form in (path, path.partition(".")[0])):
        return [ABSENT] * len(records)
    return [lookup(record, path) for record in records]


def below(name: str, paths: Collection[str] | None) -> list[str] | None:
    """What `paths` need of the field `name`: paths within it, or None for all of it."""
    name, folded = name.strip().casefold(), [path.strip().casefold() for path in paths or ()]
    if paths is None or name in folded:
        return None
    return [rest for head, _, rest in (path.partition(".") for path in folded) if head == name]


def replaced(node: Any, path: str, value: Any) -> Any:
    """A copy of `node` in which `lookup` finds `value` at `path`. Every other value is the same object."""
    if isinstance(node, str):
        parsed = orjson.loads(node)
        return json_edits.edit(node, parsed, replaced(parsed, path, value))
    if _child(node, path) is ABSENT:
        path, _, rest = path.partition(".")
        value = replaced(_child(node, path), rest, value)
    if isinstance(node, list):
        return [value if index == int(path) else item for index, item in enumerate(node)]
    key = path if path in node else next(name for name in node if name.strip().casefold() == path.casefold())
    return node | {key: value}


def label(value: Any) -> str | None:
    """A value as the text that names it: ids and sources may be of any type."""
    if value is ABSENT or value is None:
        return None
    return str(value).encode(errors="replace").decode().strip() or None


def number(value: Any) -> float:
    """A score as a float: NaN when it is missing, ValueError when it is something else."""
    if value is ABSENT or value is None:
        return math.nan
    if isinstance(value, int | float | Decimal):
        return float(value)
    if isinstance(value, str):
        text = value.strip().replace("\u2212", "-")
        if text.lower() in _BLANKS:
            return math.nan
        with suppress(ValueError):
            return float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    raise ValueError(f"{str(value)[:60]!r} is not a number written like 1234.5")


def leaves(record: dict[str, Any], prefix: str = "", depth: int = 4) -> Iterator[tuple[str, Any]]:
    """Every dotted path of a record, with its value."""
    for name, value in record.items():
        if isinstance(value, dict) and depth:
            yield from leaves(value, f"{prefix}{name}.", depth - 1)
        else:
            yield f"{prefix}{name}", value
