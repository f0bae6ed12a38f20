"""One shard's cached tables, joined by row: the unit that yields, staging, audit and export work on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from keepline.filtering.formats.base import Shard
from keepline.filtering.rules import Cut, Rule, Tier
from keepline.filtering.settings import Reading
from keepline.filtering.store import read_array, read_arrays, readable

READ_WHOLE_ROWS = 2000  # below this, one read of every column is quicker than a few of one
# A substring table has a row for each cut: the record, the cut's byte range, and the tokens left in the record.
CUT_FIELDS = np.dtype([("row", "i8"), ("start", "i8"), ("end", "i8"), ("tokens", "i8")])


@dataclass(frozen=True)
class View:
    """Where a shard's tables are. The first scorer's table also serves for lengths, sources and hashes."""

    shard: Shard
    reading: Reading
    scores: Mapping[str, Path]
    duplicates: Mapping[str, Path] = field(default_factory=dict)
    overlap: tuple[Path, ...] = ()


class Columns:
    """A view's tables in memory, each column read when first used."""

    def __init__(self, view: View) -> None:
        self.view = view
        self._files = {
            name: pq.ParquetFile(readable(path), read_dictionary=["source"]) for name, path in view.scores.items()
        }
        self._read: dict[tuple[str, str], np.ndarray] = {}
        self._whole: dict[str, pa.Table] = {}
        self._first = next(iter(view.scores))
        self._rows = int(self._files[self._first].metadata.num_rows)

    def __len__(self) -> int:
        return self._rows

    def _column(self, name: str, scorer: str) -> pa.ChunkedArray:
        if len(self) > READ_WHOLE_ROWS:
            return self._files[scorer].read([name], use_threads=False)[name]
        if scorer not in self._whole:
            self._whole[scorer] = self._files[scorer].read(use_threads=False)
        return self._whole[scorer][name]

    def get(self, name: str, scorer: str | None = None) -> np.ndarray:
        key = (name, scorer or self._first)
        if key not in self._read:
            self._read[key] = self._column(*key).to_numpy()
        return self._read[key]

    @cached_property
    def sources(self) -> tuple[np.ndarray, list[str]]:
        """Each record's index into the list of source names."""
        column = self._column("source", self._first).unify_dictionaries().combine_chunks()
        return column.indices.to_numpy(), column.dictionary.to_pylist()

    def _duplicates(self, kind: str) -> np.ndarray:
        if (key := ("duplicates", kind)) not in self._read:
            self._read[key] = read_array(self.view.duplicates[kind])
        return self._read[key]

    @property
    def cuts(self) -> np.ndarray:
        return self._duplicates("substring")

    def tokens(self, dedup: str) -> np.ndarray:
        if dedup != "substring":
            return self.get("tokens")
        tokens = self.get("tokens").copy()
        tokens[self.cuts["row"]] = self.cuts["tokens"]
        return tokens

    def apply(self, cut: Cut) -> NDArray[np.int8]:
        return cut.tiers(self.get("score", cut.scorer), *self.sources)

    def tiers(self, rule: Rule) -> NDArray[np.int8]:
        """Each record's tier, before evaluation overlap is taken out."""
        tiers = self.apply(rule.cut) if rule.cut else np.zeros(len(self), np.int8)
        for cut in rule.fixed:
            tiers[self.apply(cut) != Tier.KEPT] = Tier.PREFILTERED
        if rule.dedup != "none":
            tiers[self._duplicates("exact")] = Tier.DUPLICATES
        if rule.dedup == "near":
            tiers[self._duplicates("near")] = Tier.DUPLICATES
        if rule.dedup == "substring":
            tiers[self.cuts["row"][self.cuts["tokens"] == 0]] = Tier.DUPLICATES
        tiers[self.get("status") != 0] = Tier.UNUSABLE
        return tiers

    @cached_property
    def overlapping(self) -> NDArray[np.bool_]:
        flags = np.zeros(len(self), bool)
        for path in self.view.overlap:
            flags[read_arrays(path)["rows"]] = True
        return flags

    def trainable(self, rule: Rule, tier: Tier = Tier.KEPT) -> NDArray[np.bool_]:
        return np.asarray((self.tiers(rule) == tier) & ~self.overlapping)

    def cuts_in(self, row: int) -> list[tuple[int, int]]:
        first, last = np.searchsorted(self._cut_rows, [row, row + 1])
        return [(int(cut["start"]), int(cut["end"])) for cut in self.cuts[first:last]]

    @cached_property
    def _cut_rows(self) -> np.ndarray:
        return np.ascontiguousarray(self.cuts["row"])


def without(encoded: bytes, cuts: list[tuple[int, int]]) -> str:
    """A text with the given byte ranges, which are sorted and disjoint, taken out."""
    starts, ends = [0, *(end for _, end in cuts)], [*(start for start, _ in cuts), len(encoded)]
    return b"".join(encoded[start:end] for start, end in zip(starts, ends, strict=True)).decode()
