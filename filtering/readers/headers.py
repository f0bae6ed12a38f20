"""Guess, for `init`, whether a CSV or TSV file has a header, and which column holds its text."""

import re
from statistics import mode

from keepline.filtering.formats import FORMATS, delimited
from keepline.filtering.formats.base import Shard

NAME_CHARS, NAME_WORDS = 64, 5  # chosen: a longer cell is no column's name
TEXT_NAMES = ("text", "raw_content", "content", "contents", "body", "document", "sentence")


def _is_short(cell: str) -> bool:
    return len(cell) <= NAME_CHARS and len(cell.split()) <= NAME_WORDS


def _is_name(cell: str) -> bool:
    return _is_short(cell) and not re.fullmatch(r"[-+\d.,]+|.*[.!?]", cell)


def layout(shard: Shard) -> tuple[str, tuple[str, ...] | None]:
    """A column by which a CSV reader can find the header, and names for the columns if there is none."""
    rows = delimited.first_rows(shard) if FORMATS[shard.kind] is delimited.read else []
    parted = [[part.strip(' "') for cell in row for part in re.split("[,;\t|]", cell)] for row in rows]
    likely = (
        cell
        for row, parts in zip(rows, parted, strict=True)
        for cell in parts
        if cell.lower() in TEXT_NAMES and all(map(_is_short, row if cell in row else parts))
    )
    if (column := next(likely, None)) or not rows:
        return column or "text", None
    # The further lines of a quoted cell have no separator.
    width = mode([len(row) for row in rows if len(row) > 1] or [1])
    rows = [[cell.strip(' "') for cell in row] for row in rows if len(row) == width]
    if all(map(_is_name, rows[0])):
        return max(rows[0], key=len), None
    longest = max(range(width), key=lambda index: sum(len(row[index]) for row in rows))
    return "text", tuple("text" if index == longest else f"column_{index + 1}" for index in range(width))
