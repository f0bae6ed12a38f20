"""CSV and TSV, as spreadsheets and scripts save them."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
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
    line_end,
    lines,
    not_utf8,
    open_text,
)
from keepline.filtering.formats.quoting import is_quoted, quoted_row
from keepline.filtering.records.fields import below

HEADER_WITHIN = 20
DELIMITERS = ",\t;|"


def _delimiters(shard: Shard) -> str:
    return "\t" + DELIMITERS if shard.kind == ".tsv" else DELIMITERS


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _find_header(top: list[str], shard: Shard, column: str) -> tuple[int, str]:
    """The header is the first line that names `column`, and its separator the one that splits it most."""
    for index, line in enumerate(top):
        fits = [mark for mark in _delimiters(shard) if column.casefold() in map(str.casefold, _cells(line, mark))]
        if fits:
            return index, max(fits, key=lambda mark: len(_cells(line, mark)))
    if broken := not_utf8("".join(top)):
        raise InputError(f"{shard.name}: {broken.reason}")
    raise InputError(
        f"{shard.name}: no header with a {column!r} column in the first {HEADER_WITHIN} lines; the file starts "
        f"{top[0][:80]!r}. A corpus without a header needs corpus.columns, which `keepline init` writes"
    )


def _guess_rows(top: list[str], shard: Shard) -> tuple[str, list[list[str]]]:
    """With no header to go by, the separator is the one that splits most rows alike, and then most cleanly."""
    if shard.kind == ".tsv":
        return "\t", [line.rstrip("\r\n").split("\t") for line in top if line.strip()]
    tables = {mark: [row for row in csv.reader(top, delimiter=mark) if any(row)] for mark in DELIMITERS}
    alike = {mark: Counter(len(row) for row in rows if len(row) > 1) for mark, rows in tables.items()}
    ragged = {mark: sum(cell[:1] == " " or '"' in cell for cell in chain(*rows)) for mark, rows in tables.items()}
    best = max(DELIMITERS, key=lambda mark: (max(alike[mark].values(), default=0), -ragged[mark]))
    return best, tables[best]


def first_rows(shard: Shard) -> list[list[str]]:
    """The top of a file whose columns are not known yet."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    with open_text(shard.urls[0]) as file:
        return _guess_rows(list(islice(lines(file, shard.name), HEADER_WITHIN)), shard)[1]


@dataclass(frozen=True)
class _Table:
    """`spaced` says that a space belongs to the separator. `quoted` is asked only once a cell opens with a mark."""

    header: list[str]
    delimiter: str
    spaced: bool
    quoted: Callable[[], bool]

    def row(self, line: str, source: Iterator[str]) -> tuple[list[str], list[str]]:
        opens = line.startswith('"') or f'{self.delimiter}"' in line
        if (opens or self.spaced) and self.quoted():
            return quoted_row(line, source, self.delimiter, self.spaced)
        return line.rstrip("\r\n").split(self.delimiter), [line]

    def entries(self, source: Iterator[str], number: int, name: str) -> Iterator[Entry]:
        header = self.header
        for line in source:
            try:
                cells, taken = self.row(line, source)
            except csv.Error as error:
                raise InputError(
                    f"{name}, line {number}: a quoted cell is broken or cut short ({error}). "
                    "If quotation marks are part of a corpus's text, set corpus.quoted: false"
                ) from None
            raw, place = "".join(taken), number
            number += len(taken)
            if not any(map(str.strip, cells)) or cells == header:
                continue
            record = not_utf8(raw) or dict(zip(header, cells, strict=False))
            if any(cells[len(header) :]):
                record = Broken(f"it has {len(cells)} cells under a header of {len(header)}; quote cells as CSV does")
            yield record, raw if raw[-1] in "\r\n" else raw + "\n", place

    def edit(self, raw: str, old: dict[str, Any], new: dict[str, Any]) -> str:
        source = io.StringIO(raw, newline="")
        cells = self.row(next(source), source)[0]
        for index, name in enumerate(self.header[: len(cells)]):
            if new[name] is not old[name]:
                cells[index] = new[name]
        if not self.quoted():
            return self.delimiter.join(cells) + line_end(raw)
        row = io.StringIO()
        csv.writer(row, delimiter=self.delimiter).writerow(cells)
        return row.getvalue().removesuffix("\r\n") + line_end(raw)


def read(shard: Shard, wanted: Wanted) -> Iterator[Block]:
    csv.field_size_limit(MAX_RECORD_CHARS)
    with open_text(shard.urls[0]) as file:
        source = lines(file, shard.name)
        top = list(islice(source, HEADER_WITHIN))
        if not "".join(top).strip():
            return
        if shard.columns:
            header, delimiter = list(shard.columns), _guess_rows(top, shard)[0]
            start = int(_cells(top[0], delimiter) == header)
        else:
            index, delimiter = _find_header(top, shard, wanted.text_field)
            header, start = _cells(top[index], delimiter), index + 1
        head = top[start - 1] if start else ""
        for name, count in Counter(map(str.casefold, header)).items():
            if name and count > 1 and below(name, wanted.paths) != []:
                raise InputError(f"{shard.name}, line {start}: two columns have one name, {name!r}; rename one")

        @cache
        def quoted() -> bool:
            if shard.quoted is not None:
                return shard.quoted
            if delimiter != "\t" or '"' in head:
                return True
            with open_text(shard.urls[0]) as again:
                return is_quoted(islice(lines(again, shard.name), start, None), len(header), shard.name)

        table = _Table(header, delimiter, f"{delimiter} " in head, quoted)
        entries = table.entries(chain(top[start:], source), start + 1, shard.name)
        yield from in_blocks(entries, frame=Frame(head=head), edit=table.edit)
