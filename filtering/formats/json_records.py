"""JSON Lines, and files that hold one JSON array of records."""

import io
import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from typing import IO, Any

import orjson

from keepline.errors import InputError
from keepline.filtering.formats.base import (
    BLOCK_CHARS,
    BLOCK_RECORDS,
    MAX_RECORD_CHARS,
    Block,
    Broken,
    Entry,
    Frame,
    Record,
    Shard,
    Wanted,
    decoded,
    from_stored,
    in_blocks,
    not_utf8,
    open_bytes,
    too_long,
)
from keepline.filtering.records.json_edits import edit

_OPENING = ord("{")
_GAP = re.compile(r"[\s,]*")
_TOO_DEEP = "it is nested more than about 1,000 levels deep"


def _record(value: Any) -> Record:
    return value if type(value) is dict else Broken("it is not a JSON object")


def _integer(digits: str) -> int | Decimal:
    """Python refuses to make an `int` of thousands of digits."""
    return int(digits) if len(digits) < 600 else Decimal(digits)


_DECODER = json.JSONDecoder(parse_int=_integer)


def as_written(raw: bytes) -> Any:
    """A record whose numbers are their own JSON text. Parsing rounds a long integer, and respells a fraction."""
    return json.loads(from_stored(raw).lstrip("\ufeff"), parse_int=orjson.Fragment, parse_float=orjson.Fragment)


def _parse_leniently(line: str) -> Record:
    """Python writes lone surrogates and NaN, which orjson refuses. `cat` leaves a BOM in mid-file."""
    try:
        return not_utf8(line) or _record(_DECODER.decode(line.lstrip("\ufeff")))
    except json.JSONDecodeError as error:
        return Broken(f"it is not valid JSON ({error.msg}: column {error.pos + 1}); each line holds one whole object")
    except RecursionError:
        return Broken(_TOO_DEEP)


def _parse(lines: list[bytes]) -> list[Record]:
    records = []
    for line in lines:
        try:
            records.append(_record(orjson.loads(line)))
        except orjson.JSONDecodeError:
            records.append(_parse_leniently(from_stored(line)))
    return records


def _next_chunk(pending: int) -> int:
    """Doubling keeps the cost of a long record in proportion to its length."""
    return max(BLOCK_CHARS, min(pending, MAX_RECORD_CHARS + 1 - pending))


def _whole_lines(file: IO[bytes], name: str) -> Iterator[tuple[int, list[bytes]]]:
    """Runs of lines with their ends, each with the number of its first."""
    number, rest = 1, b""
    while chunk := file.read(_next_chunk(len(rest))):
        # The last line may go on in the next chunk, if only with the second half of its end.
        *lines, rest = (rest + chunk).splitlines(True)
        for start in range(0, len(lines), BLOCK_RECORDS):
            yield number + start, lines[start : start + BLOCK_RECORDS]
        number += len(lines)
        if len(rest) > MAX_RECORD_CHARS:
            raise too_long(f"{name}, line {number}")
    yield number, [rest if rest.endswith((b"\r", b"\n")) else rest + b"\n"]


def _line_blocks(file: IO[bytes], name: str) -> Iterator[Block]:
    for first, lines in _whole_lines(file, name):
        places = [place for place, line in enumerate(lines, first) if line[0] == _OPENING or from_stored(line).strip()]
        if filled := [lines[place - first] for place in places]:
            yield Block(filled, partial(_parse, filled), places, edit=edit)


def _array_entries(file: IO[str], name: str) -> Iterator[Entry]:
    buffer = file.read(1 << 16)
    decode, at, number = _DECODER.raw_decode, buffer.index("[") + 1, 1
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
            if pending > MAX_RECORD_CHARS:
                raise too_long(f"{name}, record {number}") from None
            if not (more := file.read(_next_chunk(pending))):
                reason = getattr(error, "msg", error)
                raise InputError(f"{name}, record {number}: the JSON array is broken or cut short ({reason})") from None
            buffer, at = buffer[at:] + more, 0
            continue
        yield not_utf8(buffer[at:end]) or _record(value), buffer[at:end], number
        at, number = end, number + 1


def read(shard: Shard, wanted: Wanted) -> Iterator[Block]:
    with open_bytes(shard.urls[0]) as opened:
        file = io.BufferedReader(opened, 1 << 16)  # type: ignore[type-var]
        if file.peek().startswith(BOM_UTF8):
            file.read(len(BOM_UTF8))
        if re.match(rb"\s*\[\s*[{\]]", file.peek()):
            entries = _array_entries(decoded(file), shard.name)
            yield from in_blocks(entries, unit="record", frame=Frame("[\n", ",\n", "\n]\n"), edit=edit)
        else:
            yield from _line_blocks(file, shard.name)
