"""Training documents that share a run of words with an evaluation set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from keepline.filtering.corpus import Corpus
from keepline.filtering.documents import read_documents
from keepline.filtering.formats.base import Shard
from keepline.filtering.ngrams import Hashes, Positions, split_words
from keepline.filtering.settings import Reading
from keepline.filtering.store import atomic_file, digest

# Cited: GPT-3 matched 13 words, and 8 for short items. Fewer words than that match by chance.
LONG, SHORT = 13, 8
_SIEVE_BITS = 25


def item_ngrams(items: Sequence[str]) -> dict[int, tuple[Hashes, Positions]]:
    """By run length: the hashes that identify evaluation items, and the item that each came from."""
    words = split_words(items)
    found = {}
    for n in (LONG, SHORT):
        hashes, first = words.ngrams(n)
        owners = words.documents[first]
        wanted = (words.counts[owners] >= LONG) == (n == LONG)
        found[n] = hashes[wanted], owners[wanted]
    return found


def save_ngrams(items: Sequence[str], out: Path) -> str:
    """Store an evaluation set's hashes with the study, and return the key that names them."""
    key = digest(items)
    path = out / "overlap" / f"{key}.npz"
    if not path.exists():
        with atomic_file(path) as file:
            ngrams = item_ngrams(items)
            np.savez(file, long=np.unique(ngrams[LONG][0]), short=np.unique(ngrams[SHORT][0]))
    return key


@dataclass(frozen=True)
class _Lookup:
    """Sorted hashes behind a bit sieve, which spares most queries the binary search."""

    hashes: Hashes
    sieve: NDArray[np.bool_]

    @classmethod
    def of(cls, hashes: Hashes) -> "_Lookup":
        bits = min(_SIEVE_BITS, len(hashes).bit_length() + 4)
        sieve = np.zeros(2**bits, bool)
        sieve[hashes >> np.uint64(64 - bits)] = True
        return cls(hashes, sieve)

    def matches(self, queries: Hashes) -> Positions:
        maybe = np.flatnonzero(self.sieve[queries >> np.uint64(65 - len(self.sieve).bit_length())])
        places = np.minimum(np.searchsorted(self.hashes, queries[maybe]), len(self.hashes) - 1)
        return maybe[self.hashes[places] == queries[maybe]]


_lookups: dict[Path, dict[int, _Lookup]] = {}


def _lookup(path: Path) -> dict[int, _Lookup]:
    if path not in _lookups:
        with np.load(path) as stored:
            parts = {LONG: stored["long"], SHORT: stored["short"]}
        _lookups[path] = {n: _Lookup.of(hashes) for n, hashes in parts.items() if len(hashes)}
    return _lookups[path]


def _scan(reading: Reading, task: tuple[Shard, dict[Path, Path]]) -> None:
    shard, targets = task
    rows: dict[Path, list[Positions]] = {path: [np.empty(0, np.int64)] for path in targets}
    hashes: dict[Path, list[Hashes]] = {path: [np.empty(0, np.uint64)] for path in targets}
    lengths = {n for path in targets for n in _lookup(path)}
    for batch in read_documents(shard, reading, ()):
        words = split_words(batch.texts)
        ngrams = {n: words.ngrams(n) for n in lengths}
        for path in targets:
            for n, lookup in _lookup(path).items():
                queries, first = ngrams[n]
                hits = lookup.matches(queries)
                rows[path].append(batch.start + words.documents[first[hits]])
                hashes[path].append(queries[hits])
    for path, target in targets.items():
        with atomic_file(target) as file:
            np.savez(file, rows=np.concatenate(rows[path]), hashes=np.concatenate(hashes[path]))


def find_overlap(corpus: Corpus, keys: Sequence[str]) -> list[dict[str, Path]]:
    """For each shard and each saved set, a file of the matching rows and the hashes that they matched."""
    tables = [
        {
            key: corpus.cache / "overlap" / key / f"{digest(shard.fingerprint, corpus.reading.text_field)}.npz"
            for key in keys
        }
        for shard in corpus.shards
    ]
    tasks = []
    for shard, paths in zip(corpus.shards, tables, strict=True):
        if missing := {corpus.out / "overlap" / f"{key}.npz": path for key, path in paths.items() if not path.exists()}:
            tasks.append((shard, missing))
    tasks.sort(key=lambda task: -task[0].size)
    list(corpus.workers.map(partial(_scan, corpus.reading), tasks, sum(shard.size for shard, _ in tasks) + 1))
    return tables


def seen_items(
    items: Sequence[str], key: str, tables: Sequence[Mapping[str, Path]], removed: Sequence[str]
) -> set[int]:
    """The items that overlap a document which was trained on, given the sets whose overlap was `removed`."""
    matched = np.empty(0, np.uint64)
    for paths in tables:
        gone = [np.load(paths[other])["rows"] for other in removed]
        with np.load(paths[key]) as found:
            matched = np.union1d(matched, found["hashes"][~np.isin(found["rows"], np.concatenate([[], *gone]))])
    return {int(item) for hashes, owners in item_ngrams(items).values() for item in owners[np.isin(hashes, matched)]}
