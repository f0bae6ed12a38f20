"""JSON Lines, and files that hold one JSON array of records."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Any

import orjson

from keepline.filtering.errors import InputError
from keepline.filtering.formats.base import (
    BLOCK_CHARS,
    MAX_RECORD_CHARS,
    Block,
    Broken,
    Entry,
    Frame,
    Shard,
    Wanted,
    in_blocks,
    lines,
    not_utf8,
    open_text,
)

_GAP = re.compile(r"[\s,]*")
_TOO_DEEP = "it is nested more than about 1,000 levels deep"


def _record(value: Any) -> dict[str, Any] | Broken:
    return value if type(value) is dict else Broken("it is not a JSON object")


def _parse_leniently(line: str) -> dict[str, Any] | Broken:
    """Python writes lone surrogates and NaN, which orjson refuses. `cat` leaves a BOM in mid-file."""
    try:
        return not_utf8(line) or _record(json.loads(line.lstrip("\ufeff")))
    except json.JSONDecodeError as error:
        return Broken(f"it is not valid JSON ({error.msg}: column {error.pos + 1}); each line holds one whole object")
    except ValueError as error:
        return Broken(str(error))
    except RecursionError:
        return Broken(_TOO_DEEP)


def _line_entries(source: Iterable[str]) -> Iterator[Entry]:
    for number, line in enumerate(source, 1):
        try:
            record = _record(orjson.loads(line))
        except orjson.JSONDecodeError:
            if not line.strip():
                continue
            record = _parse_leniently(line)
        yield record, line if line[-1] in "\r\n" else line + "\n", number


def _array_entries(buffer: str, file: IO[str], name: str) -> Iterator[Entry]:
    decode, at, number = json.JSONDecoder().raw_decode, 0, 1
    while True:
        at = _GAP.match(buffer, at).end()  # type: ignore[union-attr]
        if buffer[at : at + 1] == "]":
            if (buffer[at + 1 :] + file.read(BLOCK_CHARS)).strip():
                raise InputError(f"{name}: text follows the JSON array; give one array, or one object a line")
            return
        try:
            value, end = decode(buffer, at)
        except RecursionError:
            raise InputError(f"{name}, record {number}: {_TOO_DEEP}") from None
        except ValueError as error:
            pending = len(buffer) - at
            more = file.read(max(BLOCK_CHARS, pending)) if pending <= MAX_RECORD_CHARS else ""
            if not more:
                reason = getattr(error, "msg", error)
                raise InputError(f"{name}, record {number}: the JSON array is broken or cut short ({reason})") from None
            buffer, at = buffer[at:] + more, 0
            continue
        yield not_utf8(buffer[at:end]) or _record(value), buffer[at:end], number
        at, number = end, number + 1


def read(shard: Shard, wanted: Wanted) -> Iterator[Block]:
    with open_text(shard.urls[0]) as file:
        start = file.read(256)
        if re.match(r"\s*\[\s*[{\]]", start):
            entries = _array_entries(start.lstrip()[1:], file, shard.name)
            yield from in_blocks(entries, unit="record", frame=Frame("[\n", ",\n", "\n]\n"), render=json.dumps)
        else:
            source = lines(file, shard.name)
            opening = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", start + next(source, ""))
            yield from in_blocks(_line_entries(chain(opening, source)), render=lambda record: json.dumps(record) + "\n")
