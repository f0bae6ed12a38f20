"""Tables as pandas frames, and as CSV files that a spreadsheet shows without running."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keepline.errors import printable
from keepline.files import atomic
from keepline.sweep.method.suite import Evaluation
from keepline.sweep.method.trials import Result

if TYPE_CHECKING:
    import pandas as pd

Rows = Sequence[Mapping[str, Any]]


def frame(rows: Rows) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(list(rows))


def _cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_csv(path: Path, rows: Rows) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with atomic(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def distinct(results: Sequence[Result]) -> list[Result]:
    """Two questions can come down to one training run."""
    first: dict[str, Result] = {}
    for result in results:
        first.setdefault(result.key, result)
    return list(first.values())


def trial_rows(results: Sequence[Result], evaluations: Sequence[Evaluation]) -> list[dict[str, Any]]:
    return [
        {
            "arm": result.trial.arm.id,
            "threshold": result.trial.arm.threshold,
            "seed": result.trial.seed,
            "params": result.trial.rung.params,
            "tokens_trained": result.tokens_trained,
            "unique_tokens": result.unique_tokens,
            "epochs": result.epochs,
            "flops": result.trial.rung.flops,
            "role": result.trial.role,
            "status": "diverged" if result.diverged else "finished",
            "seconds": round(result.seconds, 1),
            "trial": result.key,
        }
        | {one.name: None if result.diverged else result.metrics[one.name][one.metric] for one in evaluations}
        for result in distinct(results)
    ]
