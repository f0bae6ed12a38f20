"""CSV and TSV, as spreadsheets and scripts save them."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from keepline.errors import InputError
from keepline.filtering.formats.base import (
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

HEADER_WITHIN = 20
DELIMITERS = ",\t;|"


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _find_header(top: list[str], shard: Shard, column: str) -> tuple[int, str]:
    """The header is the first line that names `column`, and its separator the one that splits it most."""
    delimiters = "\t" + DELIMITERS if shard.kind == ".tsv" else DELIMITERS
    for index, line in enumerate(top):
        fits = [mark for mark in delimiters if column.casefold() in map(str.casefold, _cells(line, mark))]
        if fits:
            return index, max(fits, key=lambda mark: len(_cells(line, mark)))
    if broken := not_utf8("".join(top)):
        raise InputError(f"{shard.name}: {broken.reason}")
    raise InputError(
        f"{shard.name}: no header with a {column!r} column in the first {HEADER_WITHIN} lines; "
        f"the file starts {top[0][:80]!r}"
    )


def _entries(
    source: Iterable[str], header: list[str], delimiter: str, spaced: bool, number: int, name: str
) -> Iterator[Entry]:
    consumed: list[str] = []

    def tapped() -> Iterator[str]:
        for line in source:
            consumed.append(line)
            yield line

    try:
        for cells in csv.reader(tapped(), delimiter=delimiter, skipinitialspace=spaced, strict=True):
            raw, place = "".join(consumed), number
            number += len(consumed)
            consumed.clear()
            if not any(map(str.strip, cells)) or cells == header:
                continue
            record = not_utf8(raw) or dict(zip(header, cells, strict=False))
            if any(cells[len(header) :]):
                record = Broken(f"it has {len(cells)} cells under a header of {len(header)}; quote cells as CSV does")
            yield record, raw if raw[-1] in "\r\n" else raw + "\n", place
    except csv.Error as error:
        raise InputError(f"{name}, line {number}: a quoted cell is broken or cut short ({error})") from None


def read(shard: Shard, wanted: Wanted) -> Iterator[Block]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    with open_text(shard.urls[0]) as file:
        source = lines(file, shard.name)
        top = list(islice(source, HEADER_WITHIN))
        if not "".join(top).strip():
            return
        index, delimiter = _find_header(top, shard, wanted.text_field)
        header = _cells(top[index], delimiter)
        names = [name.casefold() for name in header if name]
        if len(set(names)) < len(names):
            raise InputError(f"{shard.name}, line {index + 1}: two columns have one name; rename one")

        def render(record: dict[str, Any]) -> str:
            row = io.StringIO()
            csv.writer(row, delimiter=delimiter).writerow(record.get(name, "") for name in header)
            return row.getvalue()

        spaced = f"{delimiter} " in top[index]  # then the space belongs to the separator, not to the text
        entries = _entries(chain(top[index + 1 :], source), header, delimiter, spaced, index + 2, shard.name)
        yield from in_blocks(entries, frame=Frame(head=top[index]), render=render)
