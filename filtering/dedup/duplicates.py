"""Exact, near and substring deduplication.

The copy that stays is one that the filter passes, if there is one. It never depends on file order or sharding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import xxhash

from keepline.files import read_array, write_array
from keepline.filtering.dedup.repeats import Keyed, find_repeats
from keepline.filtering.readers.documents import Batch, read_documents
from keepline.filtering.readers.shard_splits import ShardSplit, fill
from keepline.filtering.tables.shard_table import EXCISION_FIELDS, ShardTable, TableColumns, without
from keepline.filtering.text.encoders import load_encoder
from keepline.filtering.text.ngrams import Words, matching_words, scramble, shingles
from keepline.filtering.workspace import Workspace
from keepline.rules import Cut, Rule, Tier

# Cited: FineWeb's MinHash settings, which catch 77% of pairs at a similarity of 0.8 and nearly all at 0.9.
BANDS, BAND_ROWS = 14, 8
SUBSTRING_WORDS = 50  # after Lee et al. 2022, who cut repeats of 50 tokens
_WORD_BITS = 28  # a place is a row and a word; no record may hold more words than this many bits count


_EXACT = Rule(dedup="exact")


@dataclass(frozen=True)
class Preference:
    """Which copy stays: one free of evaluation text, then one that passes `fixed` and `cut`, then the best scored."""

    cut: Cut
    higher_is_better: bool
    fixed: tuple[Cut, ...] = ()

    @classmethod
    def of(cls, cut: Cut, higher_is_better: bool, fixed: tuple[Cut, ...]) -> Preference:
        """The best-scored copy passes a threshold if any does, so all thresholds of a scorer share one preference."""
        if cut.by_source or (cut.low is None) == (cut.high is None):
            return cls(cut, higher_is_better, fixed)
        return cls(replace(cut, low=None, high=None), cut.high is None, fixed)

    def order(self, columns: TableColumns) -> tuple[np.ndarray, np.ndarray]:
        """Each record's tier and its rank within that; lower is better."""
        tiers = columns.tiers(Rule(self.cut, "none", self.fixed))
        tiers[columns.overlapping] += len(Tier)
        ranks = columns.get("score", self.cut.scorer).astype(float) * (-1 if self.higher_is_better else 1)
        source_ids, names = columns.sources
        ranks[np.isnan(ranks) | np.isin(names, self.cut.exempt)[source_ids]] = -np.inf
        return tiers, ranks


def _exact_keys(preference: Preference, table: ShardTable, shard_split: ShardSplit) -> Iterator[Keyed]:
    columns = TableColumns(table)
    source_ids, names = columns.sources
    sources = np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in names], np.uint64)[source_ids]
    rows = np.flatnonzero(columns.get("status") == 0)
    entries = columns.get("hash_high"), columns.get("hash_low"), *preference.order(columns), sources
    yield Keyed._make([*(column[rows] for column in entries), rows])


def _distinct_words(
    columns: TableColumns, shard_split: ShardSplit, exact: bool
) -> Iterator[tuple[Batch, np.ndarray, Words]]:
    """For each batch, the rows that exact deduplication left, and their words."""
    distinct = columns.tiers(_EXACT) == Tier.KEPT
    for batch in read_documents(columns.table.shard, columns.table.reading, (), shard_split):
        chosen = distinct[batch.rows]
        yield batch, batch.start + np.flatnonzero(chosen), matching_words(list(compress(batch.texts, chosen)), exact)


def band_keys(flat: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From shingles: which documents have any, and a row of keys for each of those. Near-copies share a key."""
    from rensa import RMinHash

    long_enough = np.diff(offsets) > 0
    if not long_enough.any():
        return long_enough, np.empty((0, BANDS), np.uint64)
    matrix = RMinHash.digest_matrix_from_flat_token_hashes(flat, np.unique(offsets).tolist(), BANDS * BAND_ROWS, 1)
    signatures = np.array(matrix.to_rows(), np.uint64).reshape(-1, BANDS, BAND_ROWS)
    keys = np.broadcast_to(np.arange(BANDS, dtype=np.uint64), signatures.shape[:2])
    for row in range(BAND_ROWS):
        keys = scramble(scramble(keys) + signatures[:, :, row])
    return long_enough, keys


def _near_keys(preference: Preference, table: ShardTable, shard_split: ShardSplit) -> Iterator[Keyed]:
    columns = TableColumns(table)
    (tiers, ranks), hashes = preference.order(columns), columns.get("hash_high")
    for _, rows, words in _distinct_words(columns, shard_split, exact=False):
        long_enough, keys = band_keys(*shingles(words))
        if len(rows := np.repeat(rows[long_enough], BANDS)):
            yield Keyed(keys.ravel(), np.zeros(len(rows), np.uint64), tiers[rows], ranks[rows], hashes[rows], rows)


def _window_keys(preference: Preference, table: ShardTable, shard_split: ShardSplit) -> Iterator[Keyed]:
    columns = TableColumns(table)
    (tiers, ranks), hashes = preference.order(columns), columns.get("hash_high")
    for _, rows, words in _distinct_words(columns, shard_split, exact=True):
        keys, first = words.ngrams(SUBSTRING_WORDS)
        owner = words.documents[first]
        within, rows = first - (np.cumsum(words.counts) - words.counts)[owner], rows[owner]
        places = rows << _WORD_BITS | within
        yield Keyed(scramble(keys), words.hashes[first], tiers[rows], ranks[rows], hashes[rows], places)


def _excise_windows(
    tokenizer: str, task: tuple[ShardTable, Path], shard_split: ShardSplit, targets: dict[str, Path]
) -> None:
    """Merge a shard's repeated windows into byte ranges, and count the tokens that are left around them."""
    table, repeats = task
    places = read_array(repeats)
    place_rows = places >> _WORD_BITS
    excisions = []
    for batch, rows, words in _distinct_words(TableColumns(table), shard_split, exact=True):
        first_word, window_ends = np.cumsum(words.counts) - words.counts, words.lasts(SUBSTRING_WORDS)
        firsts, lasts = np.searchsorted(place_rows, [rows, rows + 1])
        edited, lefts = [], []
        for document in np.flatnonzero(lasts > firsts):
            row, here = rows[document], places[firsts[document] : lasts[document]]
            windows = first_word[document] + (here & (1 << _WORD_BITS) - 1)
            breaks = np.flatnonzero(windows[1:] > window_ends[windows[:-1]] + 1)
            opening, closing = windows.take(np.r_[0, breaks + 1]), windows.take(np.r_[breaks, -1])
            starts, ends = words.starts.take(opening), words.ends.take(window_ends.take(closing))
            ranges = list(zip(starts.tolist(), ends.tolist(), strict=True))
            left = without(batch.encoded[row - batch.start], ranges)
            edited.append((row, ranges))
            lefts.append(left if left.strip() else "")
        for (row, ranges), tokens in zip(edited, load_encoder(tokenizer).encode(lefts)[1], strict=True):
            excisions += [(row, start, end, tokens) for start, end in ranges]
    write_array(targets["cuts"], np.array(excisions, EXCISION_FIELDS))


def _join_excisions(target: Path, parts: list[Path]) -> None:
    write_array(target, np.sort(np.concatenate(list(map(read_array, parts))), order=["row", "start"]))


def deduplicate(
    workspace: Workspace,
    shard_tables: Sequence[ShardTable],
    kind: str,
    preference: Preference,
    tokenizer: str,
    folder: Path,
) -> None:
    """Fill `folder` with the tables of one kind of deduplication. The other kinds build on the exact one."""
    workers, shards = workspace.workers, [table.shard for table in shard_tables]
    find_repeats(partial(_exact_keys, preference), shard_tables, folder / "exact", workers)
    if kind == "exact":
        return
    shard_tables = [replace(table, duplicates={repr(_EXACT): folder}) for table in shard_tables]
    if kind == "near":
        find_repeats(partial(_near_keys, preference), shard_tables, folder / "near", workers, shards)
        return
    windows = find_repeats(partial(_window_keys, preference), shard_tables, folder / "windows", workers, shards)
    tasks, excisions = (
        list(zip(shard_tables, windows, strict=True)),
        [{"cuts": folder / kind / path.name} for path in windows],
    )
    fill(workers, partial(_excise_windows, tokenizer), _join_excisions, shards, tasks, excisions)
