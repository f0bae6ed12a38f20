"""Write chosen records of a shard in the shard's own format, as they were stored."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from keepline.filtering.documents import Batch
from keepline.filtering.fields import replaced
from keepline.filtering.formats.base import CODECS, split_name

ROW_GROUP_BYTES = 64_000_000


class TierFiles:
    """Files under `folder`, opened on their first record, so that an empty tier leaves no empty file."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._stack = folder, ExitStack()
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

    def write(self, tier: str, batch: Batch, indices: list[int], edited: Mapping[int, str]) -> None:
        """Append records of `batch` to a tier. Those in `edited` get that text in place of their own."""
        block, name = batch.block, f"{tier}/{batch.shard.name}"
        changed = {
            at: replaced(batch.records[at], batch.reading.text_field, edited[at]) for at in indices if at in edited
        }
        if not isinstance(block.raw, list):
            rows = block.raw.take(indices)
            if changed:
                column = next(key for record in changed.values() for key in record if _holds_text(key, batch))
                values = [changed.get(at, batch.records[at])[column] for at in indices]
                place = rows.schema.get_field_index(column)
                rows = rows.set_column(place, rows.field(place), pa.array(values, rows.field(place).type))
            self._write_columns(name, rows)
            return
        stored = [block.render(changed[at]) if at in changed else block.raw[at] for at in indices]
        if block.unit == "file":
            for at, text in zip(indices, stored, strict=True):
                with ExitStack() as stack:
                    self._create(f"{tier}/{batch.shard.names[block.places[at] - 1]}", stack).write(_encoded(text))
            return
        first = name not in self._open
        file, frame = self.file(name), block.frame
        if first:
            self._stack.callback(file.write, _encoded(frame.tail))
        file.write(_encoded((frame.head if first else frame.separator) + frame.separator.join(stored)))


def _holds_text(column: str, batch: Batch) -> bool:
    field = batch.reading.text_field.casefold()
    return column.strip().casefold() in (field, field.partition(".")[0])


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
