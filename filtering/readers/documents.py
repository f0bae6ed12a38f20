"""A shard as batches of documents: each record's text, or the reason that it has none."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keepline.errors import InputError
from keepline.filtering.formats import FORMATS
from keepline.filtering.formats.base import CORRUPT, Block, Broken, Record, Shard, Wanted
from keepline.filtering.hub.ranges import Unfetched
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shard_splits import WHOLE, ShardSplit
from keepline.filtering.records.fields import ABSENT, column, label, leaves, lookup
from keepline.filtering.records.partitions import partition_of
from keepline.filtering.records.pieces import encodable, joined


class Status(IntEnum):
    USABLE = 0
    EMPTY = 1
    NO_TEXT = 2
    BROKEN = 3
    UNSAMPLED = 4


@dataclass(frozen=True)
class Batch:
    """Records `start` onwards of a shard. An unusable record has empty text, and empty fields if it is broken."""

    shard: Shard
    start: int
    block: Block
    records: list[dict[str, Any]]
    texts: list[str]
    encoded: list[bytes]
    status: NDArray[np.int8]
    reading: ReaderSettings
    # Token ids and counts by tokenizer file: the counting tokenizer is often the scoring one too.
    encodings: dict[str, tuple[NDArray[np.uint32], NDArray[np.int64]]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def rows(self) -> slice:
        return slice(self.start, self.start + len(self))

    @cached_property
    def sources(self) -> list[str]:
        """Empty where a record names none."""
        name = self.reading.source_field
        return [label(value) or "" for value in column(self.records, name)] if name else [self.shard.source] * len(self)

    def set_aside(self, index: int, status: Status) -> None:
        self.texts[index], self.encoded[index], self.status[index] = "", b"", status

    def reject(self, index: int, reason: str) -> None:
        """Stop at a bad record, or set it aside if the user has asked for that."""
        if not self.reading.skip_bad_records:
            unit, place = self.block.unit, self.block.places[index]
            where = self.shard.names[place - 1] if unit == "file" else f"{self.shard.name}, {unit} {place}"
            raise InputError(
                f"{where}: {reason}. Mend it, or set skip_bad_records: true to count and skip such records"
            )
        self.set_aside(index, Status.BROKEN)


def batch_of(shard: Shard, start: int, block: Block, reading: ReaderSettings) -> Batch:
    name = reading.text_field
    records = [record if isinstance(record, dict) else {} for record in block.records]
    texts = column(records, name)
    batch = Batch(shard, start, block, records, texts, [], np.zeros(len(texts), np.int8), reading)
    for index, text in enumerate(texts):
        if type(text) is list and (whole := joined(text)) is not None:
            text = texts[index] = whole
        if type(text) is str and text:
            try:
                batch.encoded.append(text.encode())
            except UnicodeEncodeError:
                texts[index] = encodable(text)
                batch.encoded.append(texts[index].encode())
            continue
        batch.encoded.append(b"")
        if isinstance(record := block.records[index], Broken):
            batch.reject(index, record.reason)
        elif text is None or text is ABSENT or text == "":
            batch.set_aside(index, Status.EMPTY if text == "" else Status.NO_TEXT)
        else:
            batch.reject(index, f"{name!r} holds {type(text).__name__}, not text or a list of texts or messages")
    return batch


def _with_partition(block: Block, partition: dict[str, str | None]) -> list[Record]:
    return [partition | record if isinstance(record, dict) else record for record in block.records]


@contextmanager
def uncorrupted(shard: Shard, place: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except Unfetched:
        raise
    except CORRUPT as error:
        raise InputError(
            f"{shard.name} is truncated or corrupt {place()} ({error}). Fetch it again or remove it"
        ) from None


def read_blocks(shard: Shard, wanted: Wanted) -> Iterator[tuple[int, Block]]:
    """Each block of a shard, with the row at which it starts."""
    start, place = 0, "at its start"
    # The files of a group of text files each have their own.
    partition = {} if shard.kind == ".txt" else partition_of(shard.name)
    with uncorrupted(shard, lambda: place):
        for block in FORMATS[shard.kind](shard, wanted):
            yield start, replace(block, parse=partial(_with_partition, block, partition)) if partition else block
            start, place = start + len(block), f"after {block.unit} {block.places[-1]}"


def _check_empty(shard: Shard, text_field: str) -> None:
    """A shard without the text field must have no other."""
    for _, block in read_blocks(shard, Wanted(text_field)):
        if example := next((record for record in block.records if isinstance(record, dict) and record), None):
            present = ", ".join(name for name, _ in leaves(example))[:300]
            raise InputError(f"{shard.name} has no field {text_field!r}; set text_field to one of: {present}")


def read_documents(
    shard: Shard, reading: ReaderSettings, fields: Iterable[str] | None = None, shard_split: ShardSplit = WHOLE
) -> Iterator[Batch]:
    """The records of a shard or a split of it. `fields` names what is needed besides the text; None is all."""
    reading = reading.of(shard)
    named = (reading.text_field, reading.source_field or reading.text_field)
    wanted = Wanted(reading.text_field, None if fields is None else (*named, *fields))
    has_text = False
    for index, (start, block) in enumerate(read_blocks(shard, wanted)):
        if not has_text:
            records = [record for record in block.records if isinstance(record, dict)]
            has_text = any(lookup(record, reading.text_field) is not ABSENT for record in records)
        if index % shard_split.of == shard_split.number:
            yield batch_of(shard, start, block, reading)
    if not has_text:
        _check_empty(shard, reading.text_field)
