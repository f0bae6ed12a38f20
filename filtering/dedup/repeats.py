"""Find repeated keys across shards, a hash partition at a time, so that no process holds the whole corpus."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from keepline.files import atomic, atomic_file, readable, reading_back, remove, write_array
from keepline.filtering.formats.base import Shard
from keepline.filtering.readers.shard_splits import WHOLE, ShardSplit, call, fill
from keepline.workers import Workers

PARTITION_ROWS = 2_000_000  # chosen: a process holds one partition in memory


class Keyed(NamedTuple):
    """Among entries with one (`key`, `check`), the lowest (`tier`, `rank`, `tiebreak`) stays and the rest are repeats.

    `place` says where in its shard an entry came from.
    """

    key: NDArray[np.uint64]
    check: NDArray[np.uint64]
    tier: NDArray[np.int8]
    rank: NDArray[np.float64]
    tiebreak: NDArray[np.uint64]
    place: NDArray[np.int64]


Emit = Callable[[Any, ShardSplit], Iterable[Keyed]]


def _write_groups(path: Path, chunks: Iterable[tuple[np.ndarray, Sequence[np.ndarray]]], groups: int) -> None:
    """An Arrow file in which batch `i` belongs to group `i % groups`, so that a reader can take its own alone."""
    with atomic(path) as partial_path, pa.OSFile(str(partial_path), "wb") as file:
        writer = None
        for group, columns in chunks:
            order = np.argsort(group.astype(np.uint16 if groups < 2**16 else np.uint32), kind="stable")
            batch = pa.record_batch({str(index): column[order] for index, column in enumerate(columns)})
            writer = writer or pa.ipc.new_file(file, batch.schema)
            bounds = np.searchsorted(group[order], np.arange(groups + 1))
            for start, stop in zip(bounds, bounds[1:], strict=False):
                writer.write_batch(batch.slice(start, stop - start))
        (writer or pa.ipc.new_file(file, pa.schema([]))).close()


def _read_group(path: Path, group: int, groups: int) -> list[list[np.ndarray]]:
    with reading_back(path), pa.ipc.open_file(readable(path)) as reader:
        batches = [reader.get_batch(index) for index in range(group, reader.num_record_batches, groups)]
    return [[column.to_numpy() for column in batch.columns] for batch in batches]


def _scatter(emit: Emit, partitions: int, item: Any, shard_split: ShardSplit, targets: dict[str, Path]) -> None:
    _write_groups(
        targets["keys"], ((one.key % np.uint64(partitions), one) for one in emit(item, shard_split)), partitions
    )


def _join(target: Path, parts: list[Path]) -> None:
    readers = [pa.ipc.open_file(readable(part)) for part in parts]
    schema = max((reader.schema for reader in readers), key=len)
    with atomic_file(target) as file, pa.ipc.new_file(file, schema) as writer:
        for reader in readers:
            for index in range(reader.num_record_batches):
                writer.write_batch(reader.get_batch(index))


def _resolve(folder: Path, shards: int, partitions: int, partition: int) -> None:
    if (target := folder / f"repeats-{partition}.arrow").exists():
        return
    parts = [
        [*columns, np.full(len(columns[0]), shard)]
        for shard in range(shards)
        for columns in _read_group(folder / f"keys-{shard}.arrow", partition, partitions)
    ]
    found = []
    if parts:
        key, check, tier, rank, tiebreak, place, shard_of = map(np.concatenate, zip(*parts, strict=True))
        ordered = np.sort(key)
        shared = np.flatnonzero(pc.is_in(key, pa.array(ordered[1:][ordered[1:] == ordered[:-1]])))
        order = shared[np.lexsort([column[shared] for column in (place, shard_of, tiebreak, rank, tier, check, key)])]
        repeats = order[1:][(key[order[1:]] == key[order[:-1]]) & (check[order[1:]] == check[order[:-1]])]
        found.append((shard_of[repeats], [place[repeats]]))
    _write_groups(target, found, shards)


def _gather(folder: Path, shards: int, partitions: int, task: tuple[int, Path]) -> None:
    shard, target = task
    files = (folder / f"repeats-{partition}.arrow" for partition in range(partitions))
    places = [columns[0] for file in files for columns in _read_group(file, shard, shards)]
    write_array(target, np.unique(np.concatenate([np.empty(0, np.int64), *places])))


def find_repeats(
    emit: Emit, items: Sequence[Any], entries: int, folder: Path, workers: Workers, shards: Sequence[Shard] = ()
) -> list[Path]:
    """For each item, a file of the sorted places of its repeats.

    `entries` is about how many keys there are. `shards` are the items' files, if `emit` reads their text.
    """
    targets = [folder / f"{index}.npy" for index in range(len(items))]
    if not all(target.exists() for target in targets):
        partitions = max(1, math.ceil(entries / PARTITION_ROWS))
        scratch, scatter = folder / f"partitions-{partitions}", partial(_scatter, emit, partitions)
        keys = [{"keys": scratch / f"keys-{index}.arrow"} for index in range(len(items))]
        if shards:
            fill(workers, scatter, _join, shards, items, keys)
        else:
            tasks = [(item, WHOLE, one) for item, one in zip(items, keys, strict=True) if not one["keys"].exists()]
            list(workers.map(partial(call, scatter), tasks))
        # As a scan, so that a process holds one partition at a time.
        list(workers.scan(partial(_resolve, scratch, len(items), partitions), range(partitions), entries))
        list(workers.map(partial(_gather, scratch, len(items), partitions), list(enumerate(targets))))
        remove(scratch)
    return targets
