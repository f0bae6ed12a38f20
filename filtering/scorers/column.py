"""A score that the records already hold."""

from typing import Any, ClassVar

import numpy as np

from keepline.filtering.documents import Batch
from keepline.filtering.fields import column, number
from keepline.filtering.scorers.base import Scorer, Scores


def _mean_of_spans(spans: list[Any]) -> float:
    """Dolma and RedPajama store `[[start, end, score], ...]`; several spans count by their length."""
    scored = [(max(1, end - start), number(score)) for start, end, score in spans if score is not None]
    if len(scored) < 2:
        return scored[0][1] if scored else np.nan
    return float(sum(length * score for length, score in scored) / sum(length for length, _ in scored))


def read_scores(batch: Batch, values: list[Any], name: str) -> Scores:
    if set(map(type, values)) <= {float}:
        return np.array(values)
    scores = np.full(len(batch), np.nan)
    for index in np.flatnonzero(batch.status == 0).tolist():
        value = values[index]
        try:
            scores[index] = _mean_of_spans(value) if isinstance(value, list) else number(value)
        except (ValueError, TypeError, OverflowError) as error:
            batch.reject(index, f"{name!r} is no score ({error})")
    return scores


class Column(Scorer):
    main_setting: ClassVar[str] = "field"

    field: str

    def fields(self) -> tuple[str, ...]:
        return (self.field,)

    def score(self, batch: Batch) -> Scores:
        return read_scores(batch, column(batch.records, self.field), self.field)
