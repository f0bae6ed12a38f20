"""Share a file that is too large for one core: each split reads it all, and works on every n-th block."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from keepline.filtering.formats.base import Shard
from keepline.workers import Workers

# Every split decompresses the whole file, which limits how many are of use.
SPLIT_BYTES, MAX_SPLITS = 4_000_000, 16


class ShardSplit(NamedTuple):
    number: int = 0
    of: int = 1

    def __str__(self) -> str:
        return f"{self.number}of{self.of}"


WHOLE = ShardSplit()


def split_shards(shards: Sequence[Shard], slots: int) -> list[tuple[int, ShardSplit]]:
    """The index of a shard and a split of it, largest first. A remote file is fetched once, so it has one split."""
    fair = max(SPLIT_BYTES, sum(shard.size for shard in shards) / slots)
    counts = [
        max(1, min(MAX_SPLITS, math.ceil(shard.size / fair - 0.2))) if shard.urls[0].startswith("/") else 1
        for shard in shards
    ]
    splits = [(index, ShardSplit(number, count)) for index, count in enumerate(counts) for number in range(count)]
    return sorted(splits, key=lambda task: -shards[task[0]].size / task[1].of)


def call[Result](task: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
    return task(*arguments)


def scan_splits[Item, Result](
    workers: Workers, task: Callable[[Item, ShardSplit], Result], shards: Sequence[Shard], items: Sequence[Item]
) -> Iterator[Result]:
    """`task` on every split of every shard, in no useful order. `items` holds what it gets for each shard."""
    tasks = [(items[index], shard_split) for index, shard_split in split_shards(shards, workers.slots)]
    return workers.scan(partial(call, task), tasks, sum(shard.size for shard in shards))


def _part(target: Path, shard_split: ShardSplit) -> Path:
    return target if shard_split == WHOLE else target.with_name(f"{target.name}.{shard_split}")


def _join(join: Callable[[Path, list[Path]], None], target: Path, count: int) -> None:
    join(target, parts := [_part(target, ShardSplit(number, count)) for number in range(count)])
    for part in parts:
        part.unlink()


def fill[Item](
    workers: Workers,
    task: Callable[[Item, ShardSplit, dict[str, Path]], None],
    join: Callable[[Path, list[Path]], None],
    shards: Sequence[Shard],
    items: Sequence[Item],
    targets: Sequence[Mapping[str, Path]],
    neural: bool = False,
) -> None:
    """Have `task` write those of each shard's `targets` that are missing. `join` makes one from its splits' parts."""
    lacking, claimed = [], set[Path]()
    for shard, item, paths in zip(shards, items, targets, strict=True):
        missing = {}
        for name, path in paths.items():
            # Two shards, or two names within one, can come to the same file.
            if path not in claimed and not path.exists():
                claimed.add(path)
                missing[name] = path
        if missing:
            lacking.append((shard, item, missing))
    if not lacking:
        return
    tasks, joins = [], list[tuple[Path, int]]()
    for index, shard_split in split_shards([shard for shard, *_ in lacking], 1 if neural else workers.slots):
        _, item, missing = lacking[index]
        parts = {name: _part(path, shard_split) for name, path in missing.items()}
        if shard_split == WHOLE or not all(part.exists() for part in parts.values()):
            tasks.append((item, shard_split, parts))
        joins += [(path, shard_split.of) for path in missing.values() if shard_split.number == 1]
    list(workers.scan(partial(call, task), tasks, sum(shard.size for shard, *_ in lacking), neural))
    list(workers.map(partial(call, partial(_join, join)), joins))
