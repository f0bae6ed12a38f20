"""Which files of a pool a sample reads, and of Parquet files on the Hub, which row groups."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keepline.files import digest
from keepline.filtering.formats.base import Shard
from keepline.filtering.formats.columnar import row_group_sizes
from keepline.filtering.readers.documents import uncorrupted
from keepline.filtering.readers.downloads import hub_file, kept_in
from keepline.workers import Workers

# Chosen: the interval of U comes from how shards differ.
SHARDS_AT_LEAST = 32


class Drawn(NamedTuple):
    """The shard `at` a place in the pool, or those `row_groups` of it that hold `size` of its bytes."""

    at: int
    size: int
    row_groups: Sequence[int] | None = None

    def of(self, pool: Sequence[Shard]) -> Shard:
        groups = None if self.row_groups is None else tuple(self.row_groups)
        return replace(pool[self.at], size=self.size, row_groups=groups)


def draw_files(names: Sequence[str], share: float, seed: int) -> list[int]:
    if share >= 1:
        return list(range(len(names)))
    count = max(SHARDS_AT_LEAST, math.ceil(share * len(names)))
    chosen = sorted(range(len(names)), key=lambda at: digest(seed, names[at]))[:count]
    return sorted(chosen, key=names.__getitem__)


def _sizes(downloads: Path | None, shard: Shard) -> list[float]:
    """Each row group with its share of the footer, so that they add up to the file."""
    with uncorrupted(shard, lambda: "in its footer"):
        sizes = row_group_sizes(kept_in(shard, downloads) if downloads else shard)
    scale = shard.size / max(1, sum(sizes))
    return [size * scale for size in sizes]


def draw_row_groups(
    pool: Sequence[Shard], files: Sequence[int], share: float, seed: int, downloads: Path | None, workers: Workers
) -> list[Drawn]:
    """About `share` of the pool's bytes from `files`, in row groups that are spread evenly over them."""
    whole = [Drawn(at, pool[at].size) for at in files]
    needed = share * sum(shard.size for shard in pool) / max(1, sum(one.size for one in whole))
    if needed >= 1 or not all(hub_file(pool[at]) and pool[at].kind == ".parquet" for at in files):
        return whole
    sizes = list(workers.map(partial(_sizes, downloads), [pool[at] for at in files]))
    groups = [(file, group) for file, own in enumerate(sizes) for group in range(len(own))]
    if (count := max(SHARDS_AT_LEAST, math.ceil(needed * len(groups)))) >= len(groups):
        return whole
    # One from each stretch, at a place of its own: a fixed step could fall in with the files' own order.
    generator, bounds = random.Random(seed), np.linspace(0, len(groups), count + 1).round().astype(int).tolist()
    chosen: dict[int, list[int]] = {}
    for file, group in (groups[generator.randrange(*pair)] for pair in zip(bounds, bounds[1:], strict=False)):
        chosen.setdefault(file, []).append(group)
    # Few files are shared out among more shards, which can be read at once.
    each = math.inf if len(chosen) >= SHARDS_AT_LEAST else count // SHARDS_AT_LEAST
    return [
        Drawn(files[file], round(sum(sizes[file][group] for group in part)), part.tolist())
        for file, own in chosen.items()
        for part in np.array_split(own, max(1, math.ceil(len(own) / each)))
    ]
