"""One shard's cached tables, joined by row: the unit that yields, staging, audit and export work on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from keepline.files import read_array, readable, reading_back
from keepline.filtering.formats.base import Shard
from keepline.filtering.readers.settings import ReaderSettings
from keepline.rules import Cut, Portion, Rule, Tier

READ_WHOLE_ROWS = 2000  # below this, one read of every column is quicker than a few of one
# A substring table has a row for each cut: the record, the cut's byte range, and the tokens left in the record.
EXCISION_FIELDS = np.dtype([("row", "i8"), ("start", "i8"), ("end", "i8"), ("tokens", "i8")])


def is_enough(weights: np.ndarray) -> NDArray[np.bool_]:
    return np.asarray(weights > 1 - 1e-9)


@dataclass(frozen=True)
class Overlap:
    """One evaluation in one shard: the runs that its documents share, and the corpus's boilerplate among such runs."""

    matches: Path
    boilerplate: Path

    def counted(self, found: np.ndarray | None = None) -> np.ndarray:
        """Of the matches, its own unless others are `found`, those of the documents that overlap."""
        found = read_array(self.matches) if found is None else found
        if len(found):
            found = found[found["held"] | ~np.isin(found["run"], read_array(self.boilerplate))]
        _, documents = np.unique(found["row"], return_inverse=True)
        return np.asarray(found[found["held"] | is_enough(np.bincount(documents, found["weight"]))[documents]])

    def rows(self) -> NDArray[np.int64]:
        return np.unique(self.counted()["row"])


@dataclass(frozen=True)
class ShardTable:
    """Where the tables of the corpus's `index`-th shard are. The first scorer's also serves for lengths and sources.

    Which copy of a text is the duplicate depends on the rule, so `duplicates` has a folder for each rule's `repr`.
    A `rewritten` shard holds rewrites of the corpus's documents.
    """

    shard: Shard
    index: int
    reading: ReaderSettings
    scores: Mapping[str, Path]
    overlap: Mapping[str, Overlap] = field(default_factory=dict)
    duplicates: Mapping[str, Path] = field(default_factory=dict)
    rewritten: bool = False


def _open(path: Path) -> pq.ParquetFile:
    with reading_back(path):
        return pq.ParquetFile(readable(path), read_dictionary=["source"], page_checksum_verification=True)


class TableColumns:
    """A shard's tables in memory, each column read when first used."""

    def __init__(self, table: ShardTable) -> None:
        self.table = table
        self._files = {name: _open(path) for name, path in table.scores.items()}
        self._read: dict[tuple[str, str], np.ndarray] = {}
        self._whole: dict[str, pa.Table] = {}
        self._first = next(iter(table.scores))
        self._rows = int(self._files[self._first].metadata.num_rows)

    def __len__(self) -> int:
        return self._rows

    def _column(self, name: str, scorer: str) -> pa.ChunkedArray:
        with reading_back(self.table.scores[scorer]):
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

    def _duplicates(self, rule: Rule, kind: str) -> np.ndarray:
        folder = self.table.duplicates[repr(rule)]
        if (key := (str(folder), kind)) not in self._read:
            self._read[key] = read_array(folder / kind / f"{self.table.index}.npy")
        return self._read[key]

    def excisions(self, rule: Rule) -> np.ndarray:
        return self._duplicates(rule, "substring") if rule.dedup == "substring" else np.empty(0, EXCISION_FIELDS)

    def tokens(self, rule: Rule) -> np.ndarray:
        tokens, excisions = self.get("tokens").astype(np.int64), self.excisions(rule)
        tokens[excisions["row"]] = excisions["tokens"]
        return tokens

    def apply(self, cut: Cut) -> NDArray[np.int8]:
        return cut.tiers(self.get("score", cut.scorer), *self.sources)

    def tiers(self, rule: Rule) -> NDArray[np.int8]:
        """Each record's tier, before evaluation overlap is taken out."""
        tiers = self.apply(rule.cut) if rule.cut else np.zeros(len(self), np.int8)
        for cut in rule.fixed:
            tiers[self.apply(cut) != Tier.KEPT] = Tier.PREFILTERED
        if rule.dedup != "none":
            tiers[self._duplicates(rule, "exact")] = Tier.DUPLICATES
        if rule.dedup == "near":
            tiers[self._duplicates(rule, "near")] = Tier.DUPLICATES
        excisions = self.excisions(rule)
        tiers[excisions["row"][excisions["tokens"] == 0]] = Tier.DUPLICATES
        tiers[self.get("status") != 0] = Tier.UNUSABLE
        return tiers

    @cached_property
    def overlapping(self) -> NDArray[np.bool_]:
        flags = np.zeros(len(self), bool)
        for overlap in self.table.overlap.values():
            flags[overlap.rows()] = True
        return flags

    def trainable(self, rule: Rule) -> NDArray[np.bool_]:
        return self.holds(Portion(rule))

    def holds(self, portion: Portion) -> NDArray[np.bool_]:
        if portion.rewritten != self.table.rewritten:
            return np.zeros(len(self), bool)
        held = (self.tiers(portion.rule) == portion.tier) & ~self.overlapping
        return np.asarray(held & portion.narrows(self.apply, *self.sources) if portion.is_narrowed else held)

    def excisions_in(self, rule: Rule, rows: Sequence[int]) -> list[list[tuple[int, int]]]:
        """The byte ranges that deduplication takes out of each of `rows`."""
        excisions = self.excisions(rule)
        bounds = np.searchsorted(excisions["row"], np.add.outer(np.array(rows, np.int64), (0, 1)))
        return [excisions[["start", "end"]][first:last].tolist() for first, last in bounds]


def without(encoded: bytes, excisions: list[tuple[int, int]]) -> str:
    """A text with the given byte ranges, which are sorted and disjoint, taken out."""
    starts, ends = [0, *(end for _, end in excisions)], [*(start for start, _ in excisions), len(encoded)]
    return b"".join(encoded[start:end] for start, end in zip(starts, ends, strict=True)).decode()
