"""Data that is given in memory. It becomes Parquet files in the study, and from there on is a corpus like any other."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import xxhash

from keepline.errors import InputError
from keepline.files import atomic_file
from keepline.filtering.formats import arrow_values
from keepline.filtering.formats.columnar import BATCH_ROWS, ParquetWriter

SHARD_BYTES = 64_000_000  # chosen: a few seconds of a worker's time
_OTHER_DATASETS = {
    "DatasetDict": "choose a split, as in data['train']",
    "IterableDatasetDict": "name it as hf:owner/name",
    "IterableDataset": "name it as hf:owner/name, or gather it with Dataset.from_list(list(data))",
}


def _is(value: Any, module: str, *kinds: str) -> bool:
    """A library that is not yet imported has made no object."""
    return any(isinstance(value, getattr(sys.modules.get(module), kind, ())) for kind in kinds)


def is_frame(value: Any) -> bool:
    return _is(value, "pandas", "DataFrame") or _is(value, "datasets", "Dataset", *_OTHER_DATASETS)


class Frame:
    """A pandas data frame or a `datasets.Dataset`, given for the setting `place`."""

    def __init__(self, data: Any, place: str) -> None:
        self._data, self._place = data, place

    def __repr__(self) -> str:
        return f"a {type(self._data).__name__}"

    @contextmanager
    def _converting(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"{self._place}: cannot store {self} as a table ({str(error)[-200:]}); "
                "give each column one type and a name of its own, or drop it"
            ) from None

    @cached_property
    def _rows(self) -> Any:
        """What gives an Arrow table when it is sliced."""
        data = self._data
        if mend := next((mend for kind, mend in _OTHER_DATASETS.items() if _is(data, "datasets", kind)), None):
            raise InputError(f"{self._place}: {self} is not one table; {mend}")
        if not all(data.shape):
            raise InputError(f"{self._place}: {self} without rows or columns holds no text; give one that has some")
        if _is(data, "pandas", "DataFrame"):
            named = [name for name in data.index.names if name is not None and name not in data.columns]
            return pa.Table.from_pandas(data.reset_index(named) if named else data, preserve_index=False)
        if data.format["type"] == "custom":
            raise InputError(f"{self._place}: the Dataset has a transform, which is not stored; apply it with `map`")
        return data.with_format("arrow")

    def _batches(self, start: int, stop: int) -> Iterator[pa.Table]:
        for first in range(start, stop, BATCH_ROWS):
            yield self._rows[first : first + BATCH_ROWS].replace_schema_metadata()

    @cached_property
    def _content(self) -> tuple[str, list[int]]:
        """A digest, and the row at which each shard ends. Both follow from the values, however Arrow lays them out."""
        with self._converting():
            schema = self._rows[:1].schema
            types = [re.sub(r"large_|_view|\b(item|element): ", "", str(kind)) for kind in schema.types]
            content, ends, rows, size = xxhash.xxh3_128(repr(types).encode()), [], 0, 0
            for batch in self._batches(0, len(self._rows)):
                values = arrow_values.records(batch, None)
                content.update(written := orjson.dumps(values, repr, orjson.OPT_PASSTHROUGH_DATETIME))
                rows, size = rows + len(batch), size + len(written)
                if size >= SHARD_BYTES or rows == len(self._rows):
                    ends.append(rows)
                    size = 0
        return content.hexdigest()[:24], ends

    @property
    def folder(self) -> str:
        """Below a study's storage. Sentences name an evaluation's data by the last part."""
        return f"cache/frames/{self._content[0]}/in-memory"

    def write(self, storage: Path) -> None:
        ends = self._content[1]
        for number, (start, stop) in enumerate(zip([0, *ends], ends, strict=False)):
            if not (path := storage / self.folder / f"part-{number:05}.parquet").exists():
                with self._converting(), atomic_file(path) as file:
                    table = pa.concat_tables(self._batches(start, stop))
                    with ParquetWriter(file, table.schema) as writer:
                        writer.write_table(table)
