"""The lines of `keep_ids.txt`."""

import json
from typing import Any

from keepline.filtering.fields import ABSENT, column
from keepline.filtering.formats.base import Block, Shard


def id_lines(shard: Shard, block: Block, indices: list[int], id_field: str) -> bytes:
    """One id a line: bare where that is unambiguous, otherwise as JSON. A record without one is named by its place."""
    records: Any = block.records if indices else []
    lines = []
    for at, value in zip(indices, column([records[at] for at in indices], id_field), strict=True):
        text = f"{shard.name}:{block.places[at]}" if value is ABSENT or value is None else str(value)
        bare = text.isprintable() and text == text.strip() and not text.startswith('"') and text
        lines.append(f"{bare or json.dumps(text)}\n")
    return "".join(lines).encode()
