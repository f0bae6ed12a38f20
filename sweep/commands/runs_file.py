"""Read a CSV of training runs that were made elsewhere."""

import math
import os
from dataclasses import dataclass

from keepline.errors import InputError
from keepline.filtering.formats import delimited
from keepline.filtering.formats.base import Broken, Shard, Wanted, split_name
from keepline.filtering.records.fields import ABSENT, number
from keepline.quantities import parse_quantity, parse_share

MAX_RUNS = 20_000
# Each column, and the other names that it goes by.
COLUMNS = {
    "params": ("params", "parameters"),
    "tokens": ("tokens", "tokens_trained"),
    "unique_tokens": ("unique_tokens",),
    "threshold": ("threshold",),
    "yield": ("yield", "share", "top_fraction"),
    "seed": ("seed",),
}
NO_THRESHOLD = ("", "none", "null", "no filter", "no-filter")


@dataclass(frozen=True)
class Run:
    """`threshold` is None for no filter, and so is `share` if the file gives none."""

    threshold: float | None
    share: float | None
    params: float
    tokens: float
    unique_tokens: float
    seed: str | None
    value: float


def _run(cells: dict[str, str], metric: str, pool_tokens: float | None) -> Run | None:
    def cell(column: str) -> str:
        return next((cells[name].strip() for name in COLUMNS[column] if name in cells), "")

    if not math.isfinite(value := number(cells.get(metric, ABSENT))):
        return None
    share = parse_share(cell("yield").replace(",", ".")) if cell("yield") else None
    threshold = None if cell("threshold").lower() in NO_THRESHOLD else number(cell("threshold"))
    if threshold is not None and not math.isfinite(threshold):
        raise ValueError(f"the threshold is {cell('threshold')!r}; give a number, or leave it empty for no filter")
    if not cell("unique_tokens") and not (share and pool_tokens):
        raise ValueError("it has no unique_tokens; add them, or give a yield column and pool_tokens=SIZE")
    unique = parse_quantity(cell("unique_tokens")) if cell("unique_tokens") else (share or 1) * (pool_tokens or 0)
    sizes = parse_quantity(cell("params")), parse_quantity(cell("tokens"))
    return Run(threshold, share, *sizes, unique, cell("seed") or None, value)


def read_runs(path: str, metric: str, pool_tokens: float | None) -> tuple[list[Run], int]:
    """The runs, and how many rows had no value for the metric."""
    if not os.path.isfile(path):
        raise InputError(f"no file at {path}")
    shard = Shard((path,), (os.path.basename(path),), split_name(path)[0], 1)
    runs: list[Run | None] = []
    for block in delimited.read(shard, Wanted(metric)):
        for record, line in zip(block.records, block.places, strict=True):
            if isinstance(record, Broken):
                raise InputError(f"{path}, line {line}: {record.reason}")
            cells = {"_".join(name.lower().split()): value for name, value in record.items()}
            for needed in (("params",), ("tokens",), ("threshold", "yield")):
                if not runs and not any(name in cells for column in needed for name in COLUMNS[column]):
                    raise InputError(f"{path} needs a column called {' or '.join(needed)}; it has {', '.join(record)}")
            try:
                runs.append(_run(cells, "_".join(metric.lower().split()), pool_tokens))
            except ValueError as error:
                raise InputError(f"{path}, line {line}: {error}") from None
        if len(runs) > MAX_RUNS:
            raise InputError(f"{path} holds over {MAX_RUNS:,} runs, which is the limit")
    usable = [run for run in runs if run]
    if len(usable) < 2:
        raise InputError(f"{path} holds fewer than two runs with a value for {metric!r}")
    return usable, len(runs) - len(usable)
