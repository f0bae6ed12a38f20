"""Find repeated keys across shards. DuckDB does the shuffle, in bounded memory, and each file is read once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from keepline.files import atomic_file, readable, reading_back, remove, staged_folder, write_array
from keepline.filtering.formats.base import Shard
from keepline.filtering.readers.shard_splits import WHOLE, ShardSplit, call, fill
from keepline.workers import THREADS, Workers, cores

# Chosen: DuckDB gets so much memory for each thread, and this share of the keys' size. The rest goes to disk.
THREAD_BYTES, SHARE_IN_MEMORY = 100_000_000, 0.025
CHUNK_ROWS = 250_000

_REPEATS = """
    SELECT shard, place FROM entries WHERE key IN (SELECT key FROM entries GROUP BY key HAVING count(*) > 1)
    QUALIFY row_number() OVER (PARTITION BY key, "check" ORDER BY tier, rank, tiebreak, shard, place) > 1
    ORDER BY shard
"""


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


_KEYED = pa.schema(zip(Keyed._fields, ("u8", "u8", "i1", "f8", "u8", "i8"), strict=True))
_ENTRIES = _KEYED.append(pa.field("shard", "i4"))

Emit = Callable[[Any, ShardSplit], Iterable[Keyed]]


def _write(path: Path, batches: Iterable[pa.RecordBatch]) -> None:
    with atomic_file(path) as file, pa.ipc.new_file(file, _KEYED) as writer:
        for batch in batches:
            writer.write_table(pa.Table.from_batches([batch]), CHUNK_ROWS)


def _read(path: Path) -> Iterator[pa.RecordBatch]:
    with reading_back(path), pa.ipc.open_file(readable(path)) as reader:
        yield from map(reader.get_batch, range(reader.num_record_batches))


def _write_keys(emit: Emit, item: Any, shard_split: ShardSplit, targets: dict[str, Path]) -> None:
    _write(targets["keys"], (pa.record_batch(list(one), _KEYED) for one in emit(item, shard_split)))


def _join(target: Path, parts: list[Path]) -> None:
    _write(target, chain.from_iterable(map(_read, parts)))


def _chunks(files: Sequence[Path]) -> Iterator[pa.Table]:
    """Small files are taken together, since each statement has a fixed cost."""
    held, rows = [], 0
    for shard, file in enumerate(files):
        for batch in _read(file):
            held.append(batch.append_column("shard", pa.array(np.full(len(batch), shard, np.int32))))
            if (rows := rows + len(batch)) >= CHUNK_ROWS:
                yield pa.Table.from_batches(held).combine_chunks()
                held, rows = [], 0
    yield pa.Table.from_batches(held, _ENTRIES).combine_chunks()


def _by_shard(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, np.ndarray]]:
    for batch in batches:
        shards, starts = np.unique(batch["shard"].to_numpy(), return_index=True)
        yield from zip(shards.tolist(), np.split(batch["place"].to_numpy(), starts[1:]), strict=True)


def _resolve(files: Sequence[Path], targets: Sequence[Path]) -> None:
    import duckdb

    threads, without = min(THREADS, cores()), set(targets)
    memory = threads * THREAD_BYTES + round(SHARE_IN_MEMORY * sum(file.stat().st_size for file in files))
    settings: dict[str, Any] = {"threads": threads, "memory_limit": f"{memory}B"}
    settings |= {"preserve_insertion_order": False, "autoinstall_known_extensions": False}
    try:
        with (
            staged_folder(files[0].parent) as scratch,
            duckdb.connect(config=settings | {"temp_directory": str(scratch / "spilled")}) as connection,
            connection.cursor() as database,  # unlike the connection, it draws no progress bar in a notebook
        ):
            database.from_arrow(_ENTRIES.empty_table()).create("entries")
            for chunk in _chunks(files):
                database.from_arrow(chunk).insert_into("entries")
            found = database.sql(_REPEATS).to_arrow_reader(CHUNK_ROWS)
            for shard, parts in groupby(_by_shard(found), itemgetter(0)):
                write_array(targets[shard], np.unique(np.concatenate([places for _, places in parts])))
                without.remove(targets[shard])
    except duckdb.OperationalError as error:
        raise OSError(f"deduplication stopped: {str(error).splitlines()[0]}") from None
    for target in without:
        write_array(target, np.empty(0, np.int64))


def find_repeats(
    emit: Emit, items: Sequence[Any], folder: Path, workers: Workers, shards: Sequence[Shard] = ()
) -> list[Path]:
    """For each item, a file of the sorted places of its repeats.

    `shards` are the items' files, if `emit` reads their text.
    """
    targets = [folder / f"{index}.npy" for index in range(len(items))]
    if not all(target.exists() for target in targets):
        files, write = [folder / "keys" / f"{index}.arrow" for index in range(len(items))], partial(_write_keys, emit)
        keys = [{"keys": file} for file in files]
        if shards:
            fill(workers, write, _join, shards, items, keys)
        else:
            tasks = [(item, WHOLE, one) for item, one in zip(items, keys, strict=True) if not one["keys"].exists()]
            list(workers.map(partial(call, write), tasks))
        list(workers.map(partial(_resolve, files), [targets]))
        remove(folder / "keys")
    return targets
