"""Text files, one document each. A document's id is its path and its source is its top folder."""

from collections.abc import Iterator

from keepline.errors import InputError
from keepline.filtering.formats.base import (
    MAX_RECORD_CHARS,
    Block,
    Entry,
    Shard,
    Wanted,
    in_blocks,
    not_utf8,
    open_text,
)


def _entries(shard: Shard, text_field: str) -> Iterator[Entry]:
    for number, (url, name) in enumerate(zip(shard.urls, shard.names, strict=True), 1):
        with open_text(url) as file:
            raw = file.read(MAX_RECORD_CHARS + 1)
        if len(raw) > MAX_RECORD_CHARS:
            raise InputError(f"{name}: over {MAX_RECORD_CHARS:,} characters; a text file is one document, so split it")
        text = raw.replace("\r\n", "\n").replace("\r", "\n")
        record = {"id": name, "source": name.partition("/")[0] if "/" in name else None, text_field: text}
        yield not_utf8(raw) or record, raw, number


def read(shard: Shard, wanted: Wanted) -> Iterator[Block]:
    return in_blocks(_entries(shard, wanted.text_field), unit="file", render=lambda record: record[wanted.text_field])
