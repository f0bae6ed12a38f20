"""Exact, near and substring deduplication. Which copy stays never depends on file order or sharding."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import xxhash

from keepline.filtering.corpus import Corpus
from keepline.filtering.documents import Batch, read_documents
from keepline.filtering.encoders import load_encoder
from keepline.filtering.lanes import Lane, fill
from keepline.filtering.ngrams import Words, scramble, shingles, split_words
from keepline.filtering.repeats import Keyed, find_repeats
from keepline.filtering.rules import Rule, Tier
from keepline.filtering.store import digest, read_array, write_array
from keepline.filtering.views import CUT_FIELDS, Columns, View, without

# Cited: FineWeb's MinHash settings, which catch 77% of pairs at a similarity of 0.8 and nearly all at 0.9.
BANDS, BAND_ROWS = 14, 8
SUBSTRING_WORDS = 50  # after Lee et al. 2022, who cut repeats of 50 tokens
_WORD_BITS = 28  # a place is a row and a word; no record may hold more words than this many bits count


def _exact_keys(higher_is_better: bool, view: View, lane: Lane) -> Iterator[Keyed]:
    """Copies of a text can carry different stored scores. The best one stays, as if filtering came first."""
    columns = Columns(view)
    rows = np.flatnonzero(columns.get("status") == 0)
    scores = columns.get("score")[rows]
    source_ids, names = columns.sources
    source_hashes = np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in names], np.uint64)
    rank = -scores if higher_is_better else scores
    yield Keyed(
        columns.get("hash_high")[rows], columns.get("hash_low")[rows], rank, source_hashes[source_ids[rows]], rows
    )


def _distinct_words(view: View, lane: Lane, exact: bool) -> Iterator[tuple[Batch, np.ndarray, np.ndarray, Words]]:
    """For each batch, the rows that exact deduplication left, their content hashes and their words."""
    columns = Columns(view)
    distinct = columns.tiers(Rule()) == Tier.KEPT
    for batch in read_documents(view.shard, view.reading, (), lane):
        chosen = distinct[batch.rows]
        rows = batch.start + np.flatnonzero(chosen)
        yield batch, rows, columns.get("hash_high")[rows], split_words(list(compress(batch.texts, chosen)), exact)


def _band_keys(view: View, lane: Lane) -> Iterator[Keyed]:
    from rensa import RMinHash

    for _, rows, hashes, words in _distinct_words(view, lane, exact=False):
        flat, offsets = shingles(words)
        long_enough = np.diff(offsets) > 0
        if not long_enough.any():
            continue
        matrix = RMinHash.digest_matrix_from_flat_token_hashes(flat, np.unique(offsets).tolist(), BANDS * BAND_ROWS, 1)
        signatures = np.array(matrix.to_rows(), np.uint64).reshape(-1, BANDS, BAND_ROWS)
        keys = np.broadcast_to(np.arange(BANDS, dtype=np.uint64), signatures.shape[:2])
        for row in range(BAND_ROWS):
            keys = scramble(scramble(keys) + signatures[:, :, row])
        rows, hashes = np.repeat(rows[long_enough], BANDS), np.repeat(hashes[long_enough], BANDS)
        yield Keyed(keys.ravel(), np.zeros(len(rows), np.uint64), np.zeros(len(rows)), hashes, rows)


def _window_keys(view: View, lane: Lane) -> Iterator[Keyed]:
    for _, rows, hashes, words in _distinct_words(view, lane, exact=True):
        keys, first = words.ngrams(SUBSTRING_WORDS)
        owner = words.documents[first]
        within = first - (np.cumsum(words.counts) - words.counts)[owner]
        places = rows[owner] << _WORD_BITS | within
        yield Keyed(scramble(keys), words.hashes[first], np.zeros(len(keys)), hashes[owner], places)


def _cut_windows(tokenizer: str, task: tuple[View, Path], lane: Lane, targets: dict[str, Path]) -> None:
    """Merge a shard's repeated windows into byte ranges, and count the tokens that are left around them."""
    view, repeats = task
    places = read_array(repeats)
    place_rows = places >> _WORD_BITS
    cuts = []
    for batch, rows, _, words in _distinct_words(view, lane, exact=True):
        first_word = np.cumsum(words.counts) - words.counts
        firsts, lasts = np.searchsorted(place_rows, [rows, rows + 1])
        edited, lefts = [], []
        for document in np.flatnonzero(lasts > firsts):
            row, here = rows[document], places[firsts[document] : lasts[document]]
            windows = first_word[document] + (here & (1 << _WORD_BITS) - 1)
            breaks = np.flatnonzero(np.diff(windows) > SUBSTRING_WORDS)
            starts = words.starts[windows[np.r_[0, breaks + 1]]]
            ends = words.ends[windows[np.r_[breaks, -1]] + SUBSTRING_WORDS - 1]
            ranges = list(zip(starts.tolist(), ends.tolist(), strict=True))
            left = without(batch.encoded[row - batch.start], ranges)
            edited.append((row, ranges))
            lefts.append(left if left.strip() else "")
        for (row, ranges), tokens in zip(edited, load_encoder(tokenizer).encode(lefts)[1], strict=True):
            cuts += [(row, start, end, tokens) for start, end in ranges]
    write_array(targets["cuts"], np.array(cuts, CUT_FIELDS))


def _join_cuts(target: Path, parts: list[Path]) -> None:
    write_array(target, np.sort(np.concatenate(list(map(read_array, parts))), order=["row", "start"]))


def _size(view: View) -> tuple[int, int]:
    columns = Columns(view)
    return len(columns), int(columns.get("chars").sum())


def deduplicate(
    corpus: Corpus, views: Sequence[View], kinds: Collection[str], tokenizer: str, higher_is_better: bool
) -> list[View]:
    """`views` with the tables of each kind of deduplication. The near and substring kinds build on the exact one."""
    first_tables = [next(iter(view.scores.values())).parts[-2:] for view in views]
    folder = corpus.cache / "duplicates" / digest(first_tables, higher_is_better)
    workers, shards = corpus.workers, corpus.shards
    sizes = corpus.remembered(f"size-{folder.name}", lambda: str(np.sum(list(workers.map(_size, views)), 0).tolist()))
    records, chars = map(int, sizes.strip("[]").split(","))

    def attach(kind: str, paths: list[Path]) -> list[View]:
        return [
            replace(view, duplicates={**view.duplicates, kind: path}) for view, path in zip(views, paths, strict=True)
        ]

    views = attach(
        "exact", find_repeats(partial(_exact_keys, higher_is_better), views, records, folder / "exact", workers)
    )
    if "near" in kinds:
        views = attach("near", find_repeats(_band_keys, views, records * BANDS, folder / "near", workers, shards))
    if "substring" in kinds:
        windows = find_repeats(_window_keys, views, chars // 5, folder / "windows", workers, shards)
        targets = [folder / "substring" / path.name for path in windows]
        tasks, cuts = list(zip(views, windows, strict=True)), [{"cuts": target} for target in targets]
        fill(workers, partial(_cut_windows, tokenizer), _join_cuts, shards, tasks, cuts)
        views = attach("substring", targets)
    return list(views)
