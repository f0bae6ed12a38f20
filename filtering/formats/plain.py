"""Text files, as one document each or one a line. A document's id is its place, and its source is its top folder."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from keepline.errors import InputError
from keepline.filtering.formats.base import (
    CORRUPT,
    MAX_RECORD_CHARS,
    Block,
    Entry,
    Shard,
    Wanted,
    in_blocks,
    line_end,
    lines,
    not_utf8,
    open_text,
)
from keepline.filtering.records.partitions import partition_of

LINES_KIND = "lines"
LINES_ADVICE = "If each line is a document, set corpus.lines: true"
# Chosen: files of lines are few or large, and have many lines with hardly a blank one.
FEW_FILES, LARGE_BYTES, MANY_LINES, BLANK_SHARE = 100, 1_000_000, 10, 0.1
FILES_SEEN, CHARS_SEEN = 5, 1 << 18


def _fields(name: str) -> dict[str, str | None]:
    return {"id": name, "source": name.partition("/")[0] if "/" in name else None} | partition_of(name)


def _files(shard: Shard, text_field: str) -> Iterator[Entry]:
    for number, (url, name) in enumerate(zip(shard.urls, shard.names, strict=True), 1):
        with open_text(url) as file:
            raw = file.read(MAX_RECORD_CHARS + 1)
        if len(raw) > MAX_RECORD_CHARS:
            raise InputError(
                f"{name}: over {MAX_RECORD_CHARS:,} characters; a text file is one document, so split it. "
                + LINES_ADVICE
            )
        text = raw.replace("\r\n", "\n").replace("\r", "\n")
        yield not_utf8(raw) or _fields(name) | {text_field: text}, raw, number


def read(shard: Shard, wanted: Wanted) -> Iterator[Block]:
    return in_blocks(_files(shard, wanted.text_field), unit="file", edit=lambda raw, old, new: new[wanted.text_field])


def _lines(shard: Shard, text_field: str) -> Iterator[Entry]:
    fields = _fields(shard.name)
    with open_text(shard.urls[0]) as file:
        for number, line in enumerate(lines(file, shard.name), 1):
            if not line.isspace():
                record = fields | {"id": f"{shard.name}:{number}", text_field: line.rstrip("\r\n")}
                yield not_utf8(line) or record, line if line[-1] in "\r\n" else line + "\n", number


def read_lines(shard: Shard, wanted: Wanted) -> Iterator[Block]:
    field = wanted.text_field
    return in_blocks(_lines(shard, field), edit=lambda raw, old, new: new[field] + line_end(raw))


def _has_many_lines(url: str) -> bool:
    # A file that cannot be read is reported when its turn comes.
    with suppress(*CORRUPT), open_text(url) as file:
        found = file.read(CHARS_SEEN).splitlines()
        return len(found) >= MANY_LINES and sum(not line.strip() for line in found) < BLANK_SHARE * len(found)
    return False


def look_like_lines(urls: Sequence[str], size: int) -> bool:
    """Whether text files of `size` bytes in all seem to hold a document a line."""
    if len(urls) >= FEW_FILES and size < LARGE_BYTES * len(urls):
        return False
    seen = urls[:: max(1, len(urls) // FILES_SEEN)][:FILES_SEEN]
    return 2 * sum(map(_has_many_lines, seen)) > len(seen)
