"""Whether the quotation marks of a TSV file are CSV's, as pandas and Excel write them, or part of the text."""

import csv
import re
from collections.abc import Iterator

from keepline.errors import InputError

SURE_AFTER = 1000  # chosen: rows that only a CSV writer would have made
_CELL = r'(?:"[^"]*+(?:""[^"]*+)*+"|[^"\t]*+)'
_WELL_QUOTED = re.compile(rf"{_CELL}(?:\t{_CELL})*+[\r\n]*")


def quoted_row(first: str, source: Iterator[str], delimiter: str, spaced: bool = False) -> tuple[list[str], list[str]]:
    """The cells of the CSV row that starts with the line `first`, and all of its lines."""
    taken = [first]

    def tapped() -> Iterator[str]:
        yield first
        for line in source:
            taken.append(line)
            yield line

    return next(csv.reader(tapped(), delimiter=delimiter, skipinitialspace=spaced, strict=True)), taken


def is_quoted(source: Iterator[str], width: int, name: str) -> bool:
    """`source` are the lines of a table of `width` columns. Lines that are whole rows are not merged without proof."""
    # `proofs` are rows that had to be quoted, and `stray` is a mark that no CSV writer would have left.
    proofs, stray, merges, doubtful, every_row, commas = 0, False, False, width == 1, True, False
    for line in source:
        if '"' not in line:
            every_row &= not line.strip()
            continue
        try:
            cells, taken = quoted_row(line, source, "\t")
        except csv.Error:
            stray = True
            break
        whole = all(one.count("\t") == width - 1 for one in (taken[0], taken[-1]))
        spans, escapes = len(taken) > 1, any('"' in cell for cell in cells)
        if not _WELL_QUOTED.fullmatch(raw := "".join(taken)) or (whole and len(cells) != width):
            stray = True
        elif whole and spans:
            doubtful |= escapes
        elif escapes or spans or any("\t" in cell for cell in cells):
            proofs += 1
        merges |= whole and spans
        commas |= "," in raw  # Excel quotes a cell for a comma
        if (stray and not proofs) or proofs >= SURE_AFTER:
            break
    if merges and (stray if proofs else doubtful and not stray):
        raise InputError(
            f"{name}: quotation marks join several lines, which may be one row or many. "
            "Set corpus.quoted to true if cells are quoted as in CSV, or to false if the marks are text"
        )
    return bool(proofs) or (not stray and not merges and (every_row or commas))
