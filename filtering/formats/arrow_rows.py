"""Choose rows of an Arrow batch and change their text, leaving every other value in Arrow's hands."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from operator import is_
from typing import Any

import pyarrow as pa

# `take` refuses these, or brings the values of the other rows along.
_SHARING = (
    pa.types.is_string_view,
    pa.types.is_binary_view,
    pa.types.is_list_view,
    pa.types.is_large_list_view,
    pa.types.is_run_end_encoded,
)
_PLAIN = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def types_in(kind: Any) -> Iterator[Any]:
    yield kind
    if isinstance(kind, pa.BaseExtensionType):
        yield from types_in(kind.storage_type)
    for index in range(kind.num_fields):
        yield from types_in(kind.field(index).type)


def without_views(kind: Any) -> Any:
    if not any(inner.id in _PLAIN for inner in types_in(kind)):
        return kind
    if isinstance(kind, pa.BaseExtensionType):
        return without_views(kind.storage_type)
    if kind.id in _PLAIN:
        return _PLAIN[kind.id]
    fields = [field.with_type(without_views(field.type)) for field in map(kind.field, range(kind.num_fields))]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_map(kind):
        return pa.map_(*fields[0].type)
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return pa.large_list(fields[0]) if is_list else kind


def _pick(column: Any, indices: Any) -> Any:
    if not any(test(kind) for kind in types_in(column.type) for test in _SHARING):
        return column.take(indices)
    rows = indices.to_pylist()
    breaks = [at for at in range(1, len(rows)) if rows[at] != rows[at - 1] + 1]
    picked = pa.concat_arrays([column.slice(rows[at], end - at) for at, end in pairwise([0, *breaks, len(rows)])])
    # Views still point into the buffers of all rows, which an Arrow file would then hold.
    with suppress(pa.ArrowNotImplementedError):
        return picked.cast(without_views(column.type)).cast(column.type)
    return picked


def pick(batch: pa.RecordBatch, indices: list[int]) -> pa.RecordBatch:
    chosen = pa.array(indices, pa.int64())
    return pa.RecordBatch.from_arrays([_pick(column, chosen) for column in batch.columns], schema=batch.schema)


def _edit_fields(names: list[str], columns: list[Any], old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    # Of two fields with one name, a record holds the last.
    for name, index in {name: index for index, name in enumerate(names)}.items():
        columns[index] = _edit(columns[index], *([(row or {}).get(name) for row in rows] for rows in (old, new)))
    return columns


def _edit(column: Any, old: Sequence[Any], new: Sequence[Any]) -> Any:
    kind = column.type
    if all(map(is_, old, new, strict=True)):
        return column
    if pa.types.is_struct(kind):
        fields = _edit_fields(kind.names, [column.field(index) for index in range(kind.num_fields)], old, new)
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=column.is_null())
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        items = _edit(column.flatten(), *([item for row in rows for item in row or ()] for rows in (old, new)))
        offsets = list(accumulate((len(row or ()) for row in old), initial=0))
        return type(column).from_arrays(offsets, items, kind, mask=column.is_null())
    return pa.array(new, kind)


def edit(batch: pa.RecordBatch, old: Sequence[Any], new: Sequence[Any]) -> pa.RecordBatch:
    """`batch`, whose records are `old`, with those values of `new` that are other objects."""
    return pa.RecordBatch.from_arrays(_edit_fields(batch.schema.names, batch.columns, old, new), schema=batch.schema)
