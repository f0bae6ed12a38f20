"""Rows of finished runs, from a CSV file, an MLflow experiment or a data frame. Every cell is text."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from keepline.errors import InputError
from keepline.filtering.formats import delimited
from keepline.filtering.formats.base import Broken, Shard, Wanted, split_name
from keepline.sweep.config.runs import TableSettings
from keepline.sweep.reporting.mlflow_store import experiment_rows

MAX_RUNS = 20_000
EXPERIMENT = "mlflow:"
# What MLflow and W&B put before a column's name. Where two columns then share a name, the earlier kind wins.
PREFIXES = ("params.", "config.", "metrics.", "summary.", "tags.")

Rows = Iterator[tuple[str, Mapping[Any, Any]]]


@dataclass(frozen=True)
class Table:
    """Each row has its place, for messages, and its cells by `plain` name, both with and without a prefix."""

    name: str
    rows: list[tuple[str, dict[str, str]]]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for _, cells in self.rows for name in cells))


def plain(name: object) -> str:
    return "_".join(str(name).lower().split())


def _cells(record: Mapping[Any, Any]) -> dict[str, str]:
    cells = {plain(name): "" if value is None else str(value).strip() for name, value in record.items()}
    for prefix in PREFIXES:
        cells = {name.removeprefix(prefix): cell for name, cell in cells.items() if name.startswith(prefix)} | cells
    return cells


def _file_rows(path: str, metric: str) -> Rows:
    if not os.path.isfile(path):
        raise InputError(f"no file at {path}")
    shard = Shard((path,), (os.path.basename(path),), split_name(path)[0], 1)
    header = " ".join(chain(*delimited.first_rows(shard))).lower()
    column = next((prefix + metric for prefix in PREFIXES if prefix + metric.lower() in header), metric)
    for block in delimited.read(shard, Wanted(column, ())):
        for record, line in zip(block.records, block.places, strict=True):
            if isinstance(record, Broken):
                raise InputError(f"{path}, line {line}: {record.reason}")
            yield f"line {line}", record


def read_table(source: Any, settings: TableSettings) -> Table:
    """`source` is a path, `mlflow:` and an experiment's name, or a pandas frame."""
    rows: Rows
    if hasattr(source, "to_dict"):
        records = source.astype(object).where(source.notna(), None).to_dict("records")
        name, rows = "the data frame", ((f"row {index}", one) for index, one in zip(source.index, records, strict=True))
    elif (name := os.fspath(source)).startswith(EXPERIMENT):
        rows = experiment_rows(settings.uri, name.removeprefix(EXPERIMENT))
    else:
        rows = _file_rows(name, settings.metric)
    table = Table(name, [(place, _cells(record)) for place, record in islice(rows, MAX_RUNS + 1)])
    if not table.rows:
        raise InputError(f"{name} holds no runs")
    if len(table.rows) > MAX_RUNS:
        raise InputError(f"{name} holds over {MAX_RUNS:,} runs, which is the limit")
    return table
