"""Text that is stored in pieces: a list of strings, or of chat messages. Its pieces are joined by newlines."""

import re
from collections.abc import Callable
from typing import Any

# Where a message, or a part of one, has its text: OpenAI's two names, and ShareGPT's.
TEXT_KEYS = ("content", "text", "value")
_SURROGATE = re.compile("[\ud800-\udfff]")


def encodable(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def mapped(value: Any, change: Callable[[str], str]) -> Any:
    """`value` with `change` applied to each piece in turn. TypeError if it holds something else."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [mapped(item, change) for item in value]
    if isinstance(value, dict):
        key = next((key for key in TEXT_KEYS if value.get(key) is not None), None)
        if key or {"role", "type", *TEXT_KEYS} & value.keys():  # a call of a tool, or an image, has no text
            return value | {key: mapped(value[key], change)} if key else value
    if value is not None:
        raise TypeError
    return None


def joined(value: list[Any]) -> str | None:
    """None if `value` is a list of something else."""
    found: list[str] = []

    def collect(piece: str) -> str:
        found.append(piece)
        return piece

    try:
        mapped(value, collect)
    except TypeError, RecursionError:
        return None
    return "\n".join(found)
