"""Write chosen records of a shard in the shard's own format, as they were stored."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from isal import igzip

from keepline.errors import InputError
from keepline.filtering.formats import arrow_rows, columnar
from keepline.filtering.formats.base import CODECS, Block, Shard, as_stored, from_stored, split_name
from keepline.filtering.records.fields import below, lookup, replaced
from keepline.filtering.records.pieces import encodable, mapped
from keepline.filtering.tables.shard_table import without

ROW_GROUP_BYTES = 64_000_000

Excisions = Mapping[int, Sequence[tuple[int, int]]]


def _cut(text: Any, excisions: Sequence[tuple[int, int]]) -> Any:
    """`text` without the byte ranges `excisions`. Pieces stay in their places, so no words pass to another speaker."""
    offset = 0

    def shortened(piece: str) -> str:
        nonlocal offset
        encoded, first = encodable(piece).encode(), offset
        offset += len(encoded) + 1
        here = [(max(0, start - first), end - first) for start, end in excisions if start < offset - 1 and end > first]
        return without(encoded, here) if here else piece

    return mapped(text, shortened)


class TierFiles:
    """Files under `folder`, opened on their first record, so that an empty tier leaves no empty file."""

    def __init__(self, folder: Path, shard: Shard, text_field: str) -> None:
        self._folder, self._shard, self._text_field, self._stack = folder, shard, text_field, ExitStack()
        self._open: dict[str, Any] = {}
        self._pending: dict[str, list[pa.RecordBatch]] = {}
        self._thread = ThreadPoolExecutor(1)
        self._writing = self._thread.submit(lambda: None)

    def __enter__(self) -> TierFiles:
        return self

    def __exit__(self, *error: object) -> None:
        with self._stack, self._thread:
            self._writing.result()
            for name in self._pending:
                self._flush(name)

    def _create(self, name: str, stack: ExitStack, compress: bool = True) -> IO[bytes]:
        path = self._folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        file, codec = stack.enter_context(path.open("wb")), split_name(name)[1]
        return stack.enter_context(CODECS[codec](file, "wb")) if codec and compress else file

    def file(self, name: str, compress: bool = True) -> IO[bytes]:
        if name not in self._open:
            self._open[name] = self._create(name, self._stack, compress)
        file: IO[bytes] = self._open[name]
        return file

    def _flush(self, name: str) -> None:
        if self._pending[name]:
            try:
                self._open[name].write_table(pa.Table.from_batches(self._pending[name]))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                raise InputError(
                    f"Arrow cannot write the columns of {self._shard.name} back ({error}); "
                    "set export.ids_only: true for the keep-list alone"
                ) from None
            self._pending[name].clear()

    def _must_wait(self, block: Block) -> bool:
        """An Arrow file has one dictionary for a column, and that of the text is known only after the last cut."""
        schema: Any = getattr(block.raw, "schema", ())
        texts = (field.type for field in schema if below(field.name, [self._text_field]) != [])
        coded = any(pa.types.is_dictionary(kind) for text in texts for kind in arrow_rows.types_in(text))
        return coded and block.writer is columnar.new_arrow_file

    def _write_columns(self, name: str, block: Block, indices: list[int], changed: Mapping[int, Any]) -> None:
        rows = arrow_rows.pick(block.raw, indices)
        if changed:
            old = [block.records[at] for at in indices]
            rows = arrow_rows.edit(rows, old, [changed.get(at, block.records[at]) for at in indices])
        if name not in self._open:
            assert block.writer
            writer = block.writer(self._create(name, self._stack), rows.schema)
            self._open[name], self._pending[name] = self._stack.enter_context(writer), []
        self._pending[name].append(rows)
        if sum(part.nbytes for part in self._pending[name]) > ROW_GROUP_BYTES and not self._must_wait(block):
            self._flush(name)

    def _write_text(self, name: str, block: Block, stored: list[bytes]) -> None:
        if split_name(name) == (".wet", ".gz"):  # WARC readers want a gzip member for each record
            self.file(name, compress=False).writelines(igzip.compress(record, mtime=0) for record in stored)
            return
        first = name not in self._open
        file, (head, separator, tail) = self.file(name), map(as_stored, block.frame)
        if first:
            self._stack.callback(file.write, tail)
        file.write(head if first else separator)
        file.write(separator.join(stored))

    def _edited(self, block: Block, at: int, old: Any, new: Any) -> bytes:
        if not block.edit:
            raise InputError(f"text cannot be cut out of a {self._shard.kind} file; choose another corpus.dedup")
        return as_stored(block.edit(from_stored(block.raw[at]), old, new))

    def write(self, block: Block, tiers: Mapping[str, list[int]], excisions: Excisions) -> None:
        """Append records of `block` to their tiers. Those in `excisions` lose these byte ranges of their text.

        A second thread compresses them while the caller reads on.
        """

        def write_all() -> None:
            for tier, indices in tiers.items():
                self._write_tier(tier, block, indices, excisions)

        self._writing.result()
        self._writing = self._thread.submit(write_all)

    def _write_tier(self, tier: str, block: Block, indices: list[int], excisions: Excisions) -> None:
        name, field = f"{tier}/{self._shard.name}", self._text_field
        records: Any = block.records if excisions else []
        changed = {
            at: replaced(records[at], field, _cut(lookup(records[at], field), excisions[at]))
            for at in indices
            if at in excisions
        }
        if block.writer:
            self._write_columns(name, block, indices, changed)
            return
        stored = [
            self._edited(block, at, records[at], changed[at]) if at in changed else block.raw[at] for at in indices
        ]
        if block.unit != "file":
            self._write_text(name, block, stored)
            return
        for at, text in zip(indices, stored, strict=True):
            with ExitStack() as stack:
                self._create(f"{tier}/{self._shard.names[block.places[at] - 1]}", stack).write(text)
