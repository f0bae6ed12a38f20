"""Parquet files, and the Arrow files of a saved `datasets` folder."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from keepline.filtering.formats.base import BLOCK_CHARS, Block, Shard, Wanted, open_bytes

BATCH_ROWS = 2048


def _batches(file: IO[bytes], kind: str, wanted: Wanted) -> Iterator[pa.RecordBatch]:
    if kind == ".arrow":
        yield from pa.ipc.open_stream(file)
        return
    parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    names = parquet.schema_arrow.names
    roots = {form.casefold() for field in wanted.fields or () for form in (field, field.partition(".")[0])}
    columns = [name for name in names if name.strip().casefold() in roots]
    # Without the text column, whole records let the error list the fields that there are.
    has_text = wanted.text_field.partition(".")[0] in columns
    yield from parquet.iter_batches(BATCH_ROWS, columns=columns if has_text else None, use_threads=False)


def read(shard: Shard, wanted: Wanted) -> Iterator[Block]:
    if not shard.size:
        return
    row = 1
    with open_bytes(shard.urls[0]) as file:
        for batch in _batches(file, shard.kind, wanted):
            step = max(1, len(batch) * BLOCK_CHARS // max(1, batch.nbytes))
            for start in range(0, len(batch), step):
                part = batch.slice(start, step)
                yield Block(part, part.to_pylist, range(row, row + len(part)), unit="row")
                row += len(part)
