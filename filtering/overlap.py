"""Training documents that share a run of words with an evaluation set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from keepline.filtering.corpus import Corpus
from keepline.filtering.documents import read_documents
from keepline.filtering.formats.base import Shard
from keepline.filtering.lanes import Lane, fill
from keepline.filtering.ngrams import Hashes, Positions, split_words
from keepline.filtering.settings import Reading
from keepline.filtering.store import digest, read_arrays, write_arrays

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


def _saved(storage: Path, key: str) -> Path:
    return storage / "overlap" / f"{key}.npz"


def save_ngrams(items: Sequence[str], storage: Path) -> str:
    """Store an evaluation set's hashes with the study, and return the key that names them."""
    key = digest(items)
    if not _saved(storage, key).exists():
        ngrams = item_ngrams(items)
        write_arrays(_saved(storage, key), long=np.unique(ngrams[LONG][0]), short=np.unique(ngrams[SHORT][0]))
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


@lru_cache(64)
def _lookups(path: Path) -> dict[int, _Lookup]:
    stored = read_arrays(path)
    return {n: _Lookup.of(stored[name]) for n, name in ((LONG, "long"), (SHORT, "short")) if len(stored[name])}


def _write_matches(target: Path, parts: Sequence[Mapping[str, np.ndarray]]) -> None:
    kinds = {"rows": np.int64, "hashes": np.uint64}
    write_arrays(
        target,
        **{name: np.concatenate([np.empty(0, kind), *(part[name] for part in parts)]) for name, kind in kinds.items()},
    )


def _join(target: Path, parts: list[Path]) -> None:
    _write_matches(target, list(map(read_arrays, parts)))


def _scan(reading: Reading, storage: Path, shard: Shard, lane: Lane, targets: dict[str, Path]) -> None:
    lookups = {key: _lookups(_saved(storage, key)) for key in targets}
    found: dict[str, list[dict[str, np.ndarray]]] = {key: [] for key in targets}
    for batch in read_documents(shard, reading, (), lane):
        words = split_words(batch.texts)
        ngrams = {n: words.ngrams(n) for n in set().union(*lookups.values())}
        for key, by_length in lookups.items():
            for n, lookup in by_length.items():
                queries, first = ngrams[n]
                hits = lookup.matches(queries)
                found[key].append({"rows": batch.start + words.documents[first[hits]], "hashes": queries[hits]})
    for key, target in targets.items():
        _write_matches(target, found[key])


def find_overlap(corpus: Corpus, keys: Sequence[str]) -> list[dict[str, Path]]:
    """For each shard and each saved set, a file of the matching rows and the hashes that they matched."""
    tables = [
        {
            key: corpus.cache / "overlap" / key / f"{digest(shard.fingerprint, corpus.reading.text_field)}.npz"
            for key in keys
        }
        for shard in corpus.shards
    ]
    fill(corpus.workers, partial(_scan, corpus.reading, corpus.storage), _join, corpus.shards, corpus.shards, tables)
    return tables


def seen_items(
    items: Sequence[str], key: str, tables: Sequence[Mapping[str, Path]], removed: Sequence[str]
) -> set[int]:
    """The items that overlap a document which was trained on, given the sets whose overlap was `removed`."""
    matched = np.empty(0, np.uint64)
    for paths in tables:
        gone, found = [read_arrays(paths[other])["rows"] for other in removed], read_arrays(paths[key])
        matched = np.union1d(matched, found["hashes"][~np.isin(found["rows"], np.concatenate([[], *gone]))])
    return {int(item) for hashes, owners in item_ngrams(items).values() for item in owners[np.isin(hashes, matched)]}
