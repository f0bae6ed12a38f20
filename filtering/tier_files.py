"""Write chosen records of a shard in the shard's own format, as they were stored."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from keepline.filtering.fields import replaced
from keepline.filtering.formats.base import CODECS, Block, Shard, as_stored, split_name

ROW_GROUP_BYTES = 64_000_000


class TierFiles:
    """Files under `folder`, opened on their first record, so that an empty tier leaves no empty file."""

    def __init__(self, folder: Path, shard: Shard, text_field: str) -> None:
        self._folder, self._shard, self._text_field, self._stack = folder, shard, text_field, ExitStack()
        self._open: dict[str, Any] = {}
        self._pending: dict[str, list[pa.RecordBatch]] = {}

    def __enter__(self) -> "TierFiles":
        return self

    def __exit__(self, *error: object) -> None:
        with self._stack:
            for name in self._pending:
                self._flush(name)

    def _create(self, name: str, stack: ExitStack) -> IO[bytes]:
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        file, codec = stack.enter_context(path.open("wb")), split_name(name)[1]
        return stack.enter_context(CODECS[codec](file, "wb")) if codec else file

    def file(self, name: str) -> IO[bytes]:
        if name not in self._open:
            self._open[name] = self._create(name, self._stack)
        file: IO[bytes] = self._open[name]
        return file

    def _flush(self, name: str) -> None:
        if self._pending[name]:
            self._open[name].write_table(pa.Table.from_batches(self._pending[name]))
            self._pending[name].clear()

    def _write_columns(self, name: str, rows: pa.RecordBatch) -> None:
        if name not in self._open:
            file = self._create(name, self._stack)
            is_arrow = split_name(name)[0] == ".arrow"
            writer = (
                pa.ipc.new_stream(file, rows.schema)
                if is_arrow
                else pq.ParquetWriter(file, rows.schema, compression="zstd")
            )
            self._open[name], self._pending[name] = self._stack.enter_context(writer), []
        self._pending[name].append(rows)
        if sum(part.nbytes for part in self._pending[name]) > ROW_GROUP_BYTES:
            self._flush(name)

    def write(self, tier: str, block: Block, indices: list[int], edited: Mapping[int, str]) -> None:
        """Append records of `block` to a tier. Those in `edited` get that text in place of their own."""
        name = f"{tier}/{self._shard.name}"
        records: Any = block.records if edited else []
        changed = {at: replaced(records[at], self._text_field, edited[at]) for at in indices if at in edited}
        if not isinstance(block.raw, list):
            rows = block.raw.take(indices)
            if changed:
                field = self._text_field.casefold()
                roots = (field, field.partition(".")[0])
                column = next(key for key in rows.schema.names if key.strip().casefold() in roots)
                values = [changed.get(at, records[at])[column] for at in indices]
                place = rows.schema.get_field_index(column)
                rows = rows.set_column(place, rows.field(place), pa.array(values, rows.field(place).type))
            self._write_columns(name, rows)
            return
        stored = [as_stored(block.render(changed[at])) if at in changed else block.raw[at] for at in indices]
        if block.unit == "file":
            for at, text in zip(indices, stored, strict=True):
                with ExitStack() as stack:
                    self._create(f"{tier}/{self._shard.names[block.places[at] - 1]}", stack).write(text)
            return
        first = name not in self._open
        file, (head, separator, tail) = self.file(name), map(as_stored, block.frame)
        if first:
            self._stack.callback(file.write, tail)
        file.write(head if first else separator)
        file.write(separator.join(stored))
