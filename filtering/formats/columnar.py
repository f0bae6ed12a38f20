"""Parquet files, and Arrow in its stream form, as `datasets` saves it, and its file form, which is Feather."""

from base64 import b64encode
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from keepline.filtering.formats import arrow_values
from keepline.filtering.formats.arrow_rows import without_views
from keepline.filtering.formats.base import BLOCK_CHARS, Block, Shard, TableWriter, Wanted, open_bytes, split_name
from keepline.filtering.hub import row_groups
from keepline.filtering.hub.hub_files import HubFile
from keepline.filtering.hub.ranges import PieceReader
from keepline.filtering.records.fields import below

BATCH_ROWS = 2048
FILE_MAGIC = b"ARROW1"


class ParquetWriter(pq.ParquetWriter):
    """Arrow cannot write a view within a struct. Parquet stores it as any string, and its Arrow schema says which."""

    def __init__(self, file: IO[bytes], schema: pa.Schema, **options: Any) -> None:
        fields = [field.with_type(without_views(field.type)) if field.type.num_fields else field for field in schema]
        plain = pa.schema(fields, schema.metadata)
        super().__init__(file, plain, compression="zstd", **options)
        if plain != schema:
            self.add_key_value_metadata({"ARROW:schema": b64encode(schema.serialize())})

    def write_table(self, table: pa.Table, row_group_size: int | None = None) -> None:
        pairs = zip(table.columns, self.schema.types, strict=True)
        columns = [column if column.type == kind else column.cast(kind) for column, kind in pairs]
        super().write_table(pa.Table.from_arrays(columns, schema=self.schema), row_group_size)


def blocks(batches: Iterable[pa.RecordBatch], wanted: Wanted, writer: TableWriter, row: int = 1) -> Iterator[Block]:
    for batch in batches:
        step = max(1, len(batch) * BLOCK_CHARS // max(1, batch.nbytes))
        for start in range(0, len(batch), step):
            part = batch.slice(start, step)
            parse = partial(arrow_values.records, part, wanted.paths)
            yield Block(part, parse, range(row, row + len(part)), unit="row", writer=writer)
            row += len(part)


def _int96_unit(file: IO[bytes], parquet: Any, columns: list[str]) -> str:
    """Spark's timestamps are read as nanoseconds, which wrap round in silence outside the years 1677 to 2262."""
    fine = next(parquet.iter_batches(1, columns=columns), None)
    try:
        for batch in pq.ParquetFile(file, coerce_int96_timestamp_unit="us").iter_batches(columns=columns):
            batch.cast(fine.schema)  # type: ignore[union-attr]
    except pa.ArrowInvalid:
        return "us"
    return "ns"


def _open_unbuffered(shard: Shard) -> Any:
    """A buffer would run on into the next column."""
    url = shard.urls[0]
    return url.open() if isinstance(url, HubFile) and not split_name(url)[1] else open_bytes(url)


def row_group_sizes(shard: Shard) -> list[int]:
    if not shard.size:
        return []
    with _open_unbuffered(shard) as file:
        metadata = pq.read_metadata(file)
    sizes = [0] * metadata.num_row_groups
    for chunk in row_groups.chunks(metadata):
        sizes[chunk.group] += chunk.size
    return sizes


def read_parquet(shard: Shard, wanted: Wanted) -> Iterator[Block]:
    if not shard.size:
        return
    with _open_unbuffered(shard) as file:
        opened = partial(pq.ParquetFile, file, buffer_size=1 << 20, pre_buffer=False)
        parquet, columns = opened(), None
        writer: TableWriter = ParquetWriter
        if not wanted.carry and wanted.paths is not None:
            columns = [name for name in parquet.schema_arrow.names if below(name, wanted.paths) != []]
        elif int96 := [column.path for column in parquet.schema if column.physical_type == "INT96"]:
            alone = all(column.logical_type.type != "TIMESTAMP" for column in parquet.schema)
            writer = partial(ParquetWriter, use_deprecated_int96_timestamps=alone)
            parquet = opened(coerce_int96_timestamp_unit=_int96_unit(file, parquet, int96))
        if isinstance(file, PieceReader):
            file.avoid(row_groups.unwanted(parquet.metadata, columns, shard.row_groups))
        batches = partial(parquet.iter_batches, BATCH_ROWS, columns=columns, use_threads=False)
        if shard.row_groups is None:
            yield from blocks(batches(), wanted, writer)
            return
        rows = (parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups))
        firsts = list(accumulate(rows, initial=1))
        for group in shard.row_groups:
            yield from blocks(batches(row_groups=[group]), wanted, writer, firsts[group])


def new_arrow_file(file: IO[bytes], schema: pa.Schema) -> Any:
    return pa.ipc.new_file(file, schema, options=pa.ipc.IpcWriteOptions(unify_dictionaries=True))


def read_arrow(shard: Shard, wanted: Wanted) -> Iterator[Block]:
    with open_bytes(shard.urls[0]) as file:
        start = file.read(len(FILE_MAGIC))
    with open_bytes(shard.urls[0]) as file:
        if start == FILE_MAGIC:
            reader = pa.ipc.open_file(file if file.seekable() else file.read())
            yield from blocks(map(reader.get_batch, range(reader.num_record_batches)), wanted, new_arrow_file)
        elif start:
            yield from blocks(pa.ipc.open_stream(file), wanted, pa.ipc.new_stream)
