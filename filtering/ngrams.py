"""Hashes of words and runs of words, for whole batches at once. Overlap, MinHash and substrings all use them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Positions = NDArray[np.int64]

_MULTIPLIER = 0x9E3779B97F4A7C15
_SPACE = np.zeros(256, bool)
_SPACE[list(b" \t\n\r\f\v")] = True
_WORD = np.array([chr(byte).isalnum() or byte >= 0x80 for byte in range(256)])
_PREFIX_MASKS = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


def scramble(values: Hashes) -> Hashes:
    """MurmurHash3's finaliser."""
    values = (values ^ (values >> np.uint64(33))) * np.uint64(0xFF51AFD7ED558CCD)
    values = (values ^ (values >> np.uint64(33))) * np.uint64(0xC4CEB9FE1A85EC53)
    return values ^ (values >> np.uint64(33))


@dataclass(frozen=True)
class Words:
    """The words of a batch in order. `starts` and `ends` are byte offsets within each word's document."""

    hashes: Hashes
    documents: Positions
    starts: Positions
    ends: Positions
    counts: Positions

    def ngrams(self, n: int) -> tuple[Hashes, Positions]:
        """The hash of each run of `n` words within one document, and the index of its first word."""
        if len(self.hashes) < n:
            return np.empty(0, np.uint64), np.empty(0, np.int64)
        runs, length = self.hashes, 1
        for bit in bin(n)[3:]:  # double the run for each binary digit of n, and add a word for each 1
            runs = runs[:-length] * np.uint64(pow(_MULTIPLIER, length, 2**64)) + runs[length:]
            length *= 2
            if bit == "1":
                runs = runs[:-1] * np.uint64(_MULTIPLIER) + self.hashes[length:]
                length += 1
        first = np.flatnonzero(self.documents[: len(runs)] == self.documents[n - 1 :])
        return runs[first], first


def _hash_spans(buffer: bytes, starts: Positions, ends: Positions) -> Hashes:
    """Each span is read eight bytes at a time; `buffer` ends in padding so that no read overruns."""
    eights = np.ndarray(len(buffer) - 7, "<u8", buffer, strides=(1,))
    lengths = ends - starts
    hashes = scramble(eights[starts] & _PREFIX_MASKS[np.minimum(lengths, 8)]) + lengths.astype(np.uint64)
    long = np.flatnonzero(lengths > 8)
    if len(long):
        counts = (lengths[long] - 1) // 8
        firsts = np.cumsum(counts) - counts
        owner = np.repeat(long, counts)
        offsets = 8 * (np.arange(len(owner)) - np.repeat(firsts, counts) + 1)
        chunks = eights[starts[owner] + offsets] & _PREFIX_MASKS[np.minimum(lengths[owner] - offsets, 8)]
        hashes[long] += np.add.reduceat(scramble(scramble(chunks) + offsets.astype(np.uint64)), firsts)
    return scramble(hashes)


def split_words(texts: Sequence[str], exact: bool = False) -> Words:
    """Words without case or punctuation, or, if `exact`, whatever stands between white space.

    Chinese and Japanese are written without spaces, so each of their characters is a word.
    """
    encoded = [(text if exact else text.lower()).encode(errors="replace") for text in texts]
    buffer = b" ".join([b"", *encoded, b" " * 8])
    data = np.frombuffer(buffer, np.uint8)
    inside = (~_SPACE if exact else _WORD).take(data)
    leads = np.flatnonzero(data >= 0xC2)
    first, second = data[leads], data[leads + 1]
    if not exact:
        # Latin-1 signs, general punctuation and symbols, and CJK punctuation.
        signs = leads[(first == 0xC2) | (first == 0xE2) | ((first == 0xE3) & (second == 0x80))]
        inside[signs] = inside[signs + 1] = inside[signs[data[signs] != 0xC2] + 2] = False
    ideographs = leads[(first >= 0xE3) & (first <= 0xE9)]
    joined = inside[1:] & inside[:-1]
    joined[ideographs - 1] = joined[ideographs + 2] = False
    starts = np.flatnonzero(inside[1:] & ~joined) + 1
    ends = np.flatnonzero(inside[:-1] & ~joined) + 1

    bounds = np.cumsum([1] + [len(text) + 1 for text in encoded])
    counts = np.diff(np.searchsorted(starts, bounds))
    documents = np.repeat(np.arange(len(encoded)), counts)
    base = bounds[documents]
    return Words(_hash_spans(buffer, starts, ends), documents, starts - base, ends - base, counts)


def shingles(words: Words, n: int = 5) -> tuple[Hashes, Positions]:
    """Each document's runs of `n` words end to end, and the offset at which each document's start.

    A document that is too short for one gets none.
    """
    hashes, _ = words.ngrams(n)
    return scramble(hashes), np.concatenate([[0], np.cumsum(np.maximum(words.counts - n + 1, 0))])
