"""The lines of `keep_ids.txt`."""

import json
from decimal import Decimal
from typing import Any

import orjson

from keepline.filtering.formats import FORMATS, json_records
from keepline.filtering.formats.base import Block, Shard
from keepline.filtering.records.fields import ABSENT, column, lookup


def _spelled(value: Any) -> str:
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, bool | list | dict | orjson.Fragment):
        try:
            return orjson.dumps(value, default=_spelled).decode()
        except orjson.JSONEncodeError:  # it holds a lone surrogate
            return json.dumps(value, default=_spelled)
    return str(value)


def id_lines(shard: Shard, block: Block, indices: list[int], id_field: str) -> bytes:
    """One id a line: bare where that is unambiguous, otherwise as JSON. A record without one is named by its place."""
    records: Any = block.records if indices else []
    lines, is_json = [], FORMATS[shard.kind] is json_records.read
    for at, value in zip(indices, column([records[at] for at in indices], id_field), strict=True):
        if is_json and isinstance(value, float | list | dict):
            value = lookup(json_records.as_written(block.raw[at]), id_field)
        text = f"{shard.name}:{block.places[at]}" if value is ABSENT or value is None else _spelled(value)
        bare = text.isprintable() and text == text.strip() and not text.startswith('"') and text
        lines.append(f"{bare or json.dumps(text)}\n")
    return "".join(lines).encode()
