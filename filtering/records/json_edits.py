"""Change values inside JSON text, and leave every other character as it was written."""

import json
import re
from typing import Any

_GAP = re.compile(r"[\s,:]*")
_decode = json.JSONDecoder(parse_int=str).raw_decode


def _skip(text: str, at: int) -> int:
    return _GAP.match(text, at).end()  # type: ignore[union-attr]


def _members(text: str, at: int) -> dict[Any, tuple[int, int]]:
    """Where each value of the object or array that opens at `at` lies. Of two with one key, the last counts."""
    spans: dict[Any, tuple[int, int]] = {}
    keyed, end = text[at] == "{", at + 1
    while text[at := _skip(text, end)] not in "}]":
        key, end = _decode(text, at) if keyed else (len(spans), at)
        end = _decode(text, at := _skip(text, end))[1]
        spans[key] = at, end
    return spans


def edit(text: str, old: Any, new: Any) -> str:
    """`text`, which was parsed as `old`, with those values of `new` that are other objects."""
    if isinstance(new, str):
        return json.dumps(new, ensure_ascii=text.isascii())
    spans = _members(text, text.index("{" if isinstance(old, dict) else "["))
    for key, (start, end) in sorted(spans.items(), key=lambda span: span[1], reverse=True):
        if new[key] is not old[key]:
            text = text[:start] + edit(text[start:end], old[key], new[key]) + text[end:]
    return text
