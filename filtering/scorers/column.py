"""A score that the records already hold."""

from typing import Annotated, Any, ClassVar

import numpy as np
import pyarrow as pa
from pydantic import BeforeValidator

from keepline.filtering.formats.base import Block
from keepline.filtering.readers.documents import Batch
from keepline.filtering.records.fields import ABSENT, column, lookup, number
from keepline.filtering.scorers.base import Scorer, Scores
from keepline.filtering.scorers.spans import SIGNALS, Spans, are_flags, score_of_spans
from keepline.settings import as_list

Precision = type[np.floating[Any]]
_NARROW: dict[Any, Precision] = {pa.float32(): np.float32, pa.float16(): np.float16}


def _number_type(kind: Any, path: str) -> Any:
    """The Arrow type of the numbers that `lookup` finds at `path`."""
    head, _, rest = path.partition(".")
    if isinstance(kind, pa.StructType | pa.Schema):
        fields = {field.name: field.type for field in kind}
        whole = lookup(fields, path)
        return _number_type(lookup(fields, head), rest) if whole is ABSENT else _number_type(whole, "")
    if isinstance(kind, pa.MapType):
        return _number_type(kind.item_type, rest)
    if isinstance(kind, pa.BaseExtensionType):
        return _number_type(kind.storage_type, path)
    return _number_type(kind.value_type, rest) if hasattr(kind, "value_type") else kind


def precision_of(block: Block, path: str) -> Precision:
    """A number that is written as text has no precision of its own."""
    if not isinstance(block.raw, pa.RecordBatch):
        return np.float64
    return _NARROW.get(_number_type(block.raw.schema, path), np.float64)


def read_scores(batch: Batch, values: list[Any], name: str, precision: Precision, flags: bool | None) -> Scores:
    """Where `flags` is None, each record's own spans tell whether they are flags."""
    if set(map(type, values)) <= {float}:
        return np.array(values, precision)
    scores = np.full(len(batch), np.nan, precision)
    for index in np.flatnonzero(batch.status == 0).tolist():
        # A tagger that finds nothing to flag may leave its attribute out.
        value = [] if flags and values[index] is ABSENT else values[index]
        try:
            if isinstance(value, list):
                value = score_of_spans(value, batch.texts[index], are_flags([value]) if flags is None else flags)
            scores[index] = number(value)
        except (ValueError, TypeError, OverflowError) as error:
            batch.reject(index, f"{name!r} is no score ({error})")
    return scores


class Column(Scorer):
    """`aliases` are the field's names in other releases of a data set."""

    main_setting: ClassVar[str] = "field"

    field: str
    aliases: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    spans: Spans = "auto"

    def identity(self) -> object:
        return self.model_dump(exclude_defaults=True)

    def fields(self) -> tuple[str, ...]:
        return (self.field, *self.aliases)

    def score(self, batch: Batch) -> Scores:
        name, values = self.field, column(batch.records, self.field)
        for alias in self.aliases:
            if all(value is ABSENT for value in values):
                name, values = alias, column(batch.records, alias)
        flags = None if self.spans == "auto" and SIGNALS not in name else self.spans == "flags"
        return read_scores(batch, values, name, precision_of(batch.block, name), flags)
