"""Python records from Arrow rows. Only the fields that are asked for are converted."""

from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa

from keepline.filtering.records.fields import below


def _value(scalar: Any) -> Any:
    """What Python cannot hold, such as the year 200,000 or text that is not UTF-8, comes as it is stored."""
    try:
        return scalar.as_py()
    except Exception:  # each type fails in a way of its own
        if isinstance(scalar, pa.StructScalar):
            return {field.name: _value(scalar[index]) for index, field in enumerate(scalar.type)}
        if isinstance(scalar, pa.ListScalar):
            return list(map(_value, scalar.values))
        if isinstance(scalar, pa.BinaryScalar):
            return scalar.as_buffer().to_pybytes()
        stored = getattr(scalar, "value", None)
        return _value(stored) if isinstance(stored, pa.Scalar) else stored


def _values(column: Any, paths: Collection[str] | None) -> list[Any]:
    if paths is not None and pa.types.is_struct(column.type):
        rows = _rows(column.type.names, column.flatten(), len(column), paths)
        return [row if valid else None for row, valid in zip(rows, column.is_valid().to_pylist(), strict=True)]
    try:
        return column.to_pylist()
    except Exception:
        return list(map(_value, column))


def _rows(names: Sequence[str], columns: Sequence[Any], count: int, paths: Collection[str] | None) -> list[Any]:
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, column in zip(names, columns, strict=True):
        if (inner := below(name, paths)) is None or inner:
            for row, value in zip(rows, _values(column, inner), strict=True):
                row[name] = value
    return rows


def records(batch: pa.RecordBatch, paths: Collection[str] | None) -> list[Any]:
    """Each row, with what `lookup` needs to find `paths`; None asks for all."""
    return _rows(batch.schema.names, batch.columns, len(batch), paths)
