"""An evaluation's text as runs of words, and what a batch of documents shares with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from keepline.filtering.tables.shard_table import is_enough
from keepline.filtering.text.ngrams import Hashes, Positions, Words, words_in_pieces

# Cited: GPT-3 matched 13 words in a row, and 8 for short items.
LONG, SHORT = 13, 8
# Chosen: fewer words than this match by chance, so they count only as a whole document.
FEWEST = 5
_SIEVE_BITS = 25


class Guarded(NamedTuple):
    """Text to keep out of training. `parts` are the lesser parts of `items`, such as a long answer's question."""

    items: Sequence[str]
    parts: Sequence[str] = ()


class Shared(NamedTuple):
    """Runs that documents share with an evaluation. `weights` add up to 1 for as much as GPT-3 would have matched.

    `held` marks the runs of documents that hold most of an item.
    """

    documents: Positions
    hashes: Hashes
    weights: NDArray[np.float64]
    held: NDArray[np.bool_]


def _joined(runs: Sequence[tuple[Hashes, Positions]]) -> tuple[Hashes, Positions]:
    hashes, firsts = zip(*runs, strict=True)
    return np.concatenate(hashes), np.concatenate(firsts)


def item_runs(words: Words) -> tuple[Hashes, Positions]:
    """The hashes by which each text is known, and their texts: its runs of 8 words, or what a shorter one has."""
    hashes, first = words.ngrams(FEWEST)
    brief = words.lengths[words.documents[first]] < SHORT
    hashes, first = _joined([words.ngrams(SHORT), (hashes[brief], first[brief]), words.shorter_than(FEWEST)])
    return hashes, words.documents[first]


@dataclass(frozen=True)
class ItemIndex:
    """A row for each run of each item, sorted by hash. `needs` is how many of its runs are most of an item."""

    hashes: Hashes
    items: Positions
    needs: NDArray[np.float64]
    lengths: NDArray[np.float64]

    @classmethod
    def of(cls, guarded: Guarded) -> ItemIndex:
        """Each piece of a very long item is an item."""
        found, count = [], 0
        for owners, words in words_in_pieces([*guarded.items, *guarded.parts]):
            (hashes, items), lengths = item_runs(words), words.lengths
            # Half of an item, but more of a short one, where a stock phrase alone would be half.
            most = np.maximum(lengths / 2, np.minimum(0.8 * lengths, LONG))
            share = np.where(lengths < SHORT, 1, (most - SHORT + 1) / np.maximum(1, lengths - SHORT + 1))
            needs = np.maximum(1, share * np.bincount(items, minlength=len(lengths)))
            needs[owners >= len(guarded.items)] = np.inf
            found.append((hashes, (count + items).astype(np.int32), needs, lengths))
            count += len(lengths)
        hashes, items, needs, lengths = map(np.concatenate, zip(*found, strict=True))
        del found
        items = items[np.argsort(hashes)]
        hashes.sort()
        return cls(hashes, items, needs, lengths)

    @cached_property
    def _sieve(self) -> NDArray[np.bool_]:
        """A bit for each hash's leading digits, which spares most queries the binary search."""
        bits = min(_SIEVE_BITS, len(self.hashes).bit_length() + 4)
        sieve = np.zeros(2**bits, bool)
        sieve[self.hashes >> np.uint64(64 - bits)] = True
        return sieve

    @cached_property
    def _sufficient(self) -> Hashes:
        """The runs of 8 words in items too short for one of 13."""
        return self.hashes[((self.lengths >= SHORT) & (self.lengths < LONG))[self.items]]

    def _holders(self, documents: Positions, places: Positions, count: int) -> Positions:
        """The documents that have most of an item. `places` are the first rows of the hashes that they have."""
        from scipy import sparse

        firsts, columns = np.unique(places, return_inverse=True)
        sizes = np.searchsorted(self.hashes, self.hashes[firsts], side="right") - firsts
        bounds = np.concatenate([[0], np.cumsum(sizes)])
        items = self.items[np.arange(bounds[-1]) + np.repeat(firsts - bounds[:-1], sizes)]
        owners = sparse.csr_array((np.ones(len(items)), items, bounds), (len(firsts), len(self.needs)))
        present = sparse.csr_array((np.ones(len(places), bool), (documents, columns)), (count, len(firsts)))
        shared = (present @ owners).tocoo()
        return np.asarray(shared.row[shared.data >= self.needs[shared.col]])

    def shared_with(self, words: Words) -> Shared | None:
        brief = [words.ngrams(FEWEST), words.shorter_than(FEWEST)] if (self.lengths < SHORT).any() else []
        runs = words.ngrams(SHORT)
        queries, first = _joined([runs, *brief])
        maybe = np.flatnonzero(self._sieve[queries >> np.uint64(65 - len(self._sieve).bit_length())])
        places = np.minimum(np.searchsorted(self.hashes, queries[maybe]), len(self.hashes) - 1)
        if not (found := self.hashes[places] == queries[maybe]).any():
            return None
        hits, places = maybe[found], places[found]
        first = first[hits]
        documents = words.documents[first]
        # Six runs of 8 words in a row are a run of 13.
        suffices = np.isin(queries[hits], self._sufficient)
        weights = np.where(suffices, 1, words.shares[first] / (LONG - SHORT + 1)) * (hits < len(runs[0]))
        stretch = np.cumsum(np.diff(first, prepend=-2) != 1)
        held = np.isin(documents, self._holders(documents, places, len(words.counts)))
        counted = held | is_enough(np.bincount(stretch, weights))[stretch]
        return Shared(documents[counted], queries[hits][counted], weights[counted], held[counted])
