"""Hashes of words and runs of words, for whole batches at once. Overlap, MinHash and substrings all use them."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Positions = NDArray[np.int64]

# Chosen: hashing takes some 30 bytes of memory a character, so a longer text is taken in pieces that overlap.
PIECE_CHARS, OVERLAP_CHARS = 2_000_000, 20_000

_MULTIPLIER = 0x9E3779B97F4A7C15
_SPACE = np.zeros(256, bool)
_SPACE[list(b" \t\n\r\f\v")] = True
_WORD = np.array([chr(byte).isalnum() or byte >= 0x80 for byte in range(256)])
_PREFIX_MASKS = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
_WHOLE = 12  # a word's size, so that a half, a third and a quarter of one are whole numbers


def _letter_sizes(letters_per_word: Mapping[tuple[int, int], int]) -> NDArray[np.uint8]:
    sizes = np.zeros(2**16, np.uint8)
    for (first, last), letters in letters_per_word.items():
        sizes[first : last + 1] = _WHOLE // letters
    return sizes


_CJK_CHARACTERS = _letter_sizes({(0x3000, 0x9FFF): 1})
# Chosen: about how many letters make a word in each script that is written without spaces.
_UNSPACED = _letter_sizes(
    {
        (0x0E00, 0x109F): 4,  # Thai, Lao, Tibetan, Burmese
        (0x1780, 0x17FF): 4,  # Khmer
        (0x3000, 0x33FF): 3,  # kana
        (0x3400, 0x9FFF): 2,  # Chinese characters
    }
)


def scramble(values: Hashes) -> Hashes:
    """MurmurHash3's finaliser."""
    values = (values ^ (values >> np.uint64(33))) * np.uint64(0xFF51AFD7ED558CCD)
    values = (values ^ (values >> np.uint64(33))) * np.uint64(0xC4CEB9FE1A85EC53)
    return values ^ (values >> np.uint64(33))


def _powers(base: int, count: int) -> Hashes:
    return np.asarray(np.cumprod(np.broadcast_to(np.uint64(base), count)), np.uint64)


@dataclass(frozen=True)
class Words:
    """The words of a batch in order. `starts` and `ends` are byte offsets within each word's document.

    In a script without spaces each letter stands here as a word, and `sizes` says how much of one it counts for.
    """

    hashes: Hashes
    documents: Positions
    starts: Positions
    ends: Positions
    counts: Positions
    sizes: NDArray[np.uint8]

    @cached_property
    def shares(self) -> NDArray[np.float64]:
        return self.sizes / _WHOLE

    @cached_property
    def lengths(self) -> NDArray[np.float64]:
        """Of each document, in words."""
        return np.asarray(np.bincount(self.documents, self.sizes, len(self.counts)) / _WHOLE)

    def lasts(self, n: int) -> Positions:
        """For each word, the last one of the run of `n` words that it starts. That may lie beyond its document."""
        lasts = np.arange(n - 1, len(self.sizes) + n - 1)
        if (letters := np.flatnonzero(self.sizes < _WHOLE)).size:
            near = slice(max(0, letters[0] - n), letters[-1] + 1)
            through = np.cumsum(self.sizes, dtype=np.int64)
            lasts[near] = np.searchsorted(through, through[near] - self.sizes[near] + n * _WHOLE)
        return lasts

    @cached_property
    def _sums(self) -> tuple[Hashes, Hashes]:
        """A run's hash is a polynomial in its words, which is the difference of two of these sums, scaled."""
        terms = self.hashes * _powers(pow(_MULTIPLIER, -1, 2**64), len(self.hashes))
        return np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms)]), _powers(_MULTIPLIER, len(terms))

    def _runs(self, first: Positions, last: Positions) -> tuple[Hashes, Positions]:
        sums, scales = self._sums
        return (sums[1:].take(last) - sums.take(first)) * scales.take(last), first

    def ngrams(self, n: int) -> tuple[Hashes, Positions]:
        """The hash of each run of `n` words within one document, and the index of its first word."""
        lasts = self.lasts(n)
        first = np.flatnonzero(lasts < np.repeat(np.cumsum(self.counts), self.counts))
        return self._runs(first, lasts.take(first))

    def shorter_than(self, n: int) -> tuple[Hashes, Positions]:
        """The same for each whole document that has some words, but fewer than `n`."""
        short, stops = (self.counts > 0) & (self.lengths < n), np.cumsum(self.counts)
        return self._runs((stops - self.counts)[short], stops[short] - 1)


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


def _split(texts: Sequence[str], exact: bool, letter_sizes: NDArray[np.uint8]) -> Words:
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
    wide = leads[(first & 0xF0) == 0xE0]
    points = (data[wide] & 15).astype(np.uint16) << 12 | (data[wide + 1] & 63).astype(np.uint16) << 6
    wide_sizes = letter_sizes[points | data[wide + 2] & 63] * inside[wide]
    letters = wide[wide_sizes > 0]
    joined = inside[1:] & inside[:-1]
    joined[letters - 1] = joined[letters + 2] = False
    starts = np.flatnonzero(inside[1:] & ~joined) + 1
    ends = np.flatnonzero(inside[:-1] & ~joined) + 1

    bounds = np.cumsum([1] + [len(text) + 1 for text in encoded])
    counts = np.diff(np.searchsorted(starts, bounds))
    documents = np.repeat(np.arange(len(encoded)), counts)
    base = bounds[documents]
    sizes = np.full(len(starts), _WHOLE, np.uint8)
    sizes[np.searchsorted(starts, letters)] = wide_sizes[wide_sizes > 0]
    return Words(_hash_spans(buffer, starts, ends), documents, starts - base, ends - base, counts, sizes)


def split_words(texts: Sequence[str]) -> Words:
    """Words without case or punctuation, with each Chinese or Japanese character as one.

    Stored classifiers and the order of a trial's text rest on exactly this.
    """
    return _split(texts, False, _CJK_CHARACTERS)


def matching_words(texts: Sequence[str], exact: bool = False) -> Words:
    """Words by which two texts are compared, so that a run of them means about as much in any script.

    Case, punctuation and Unicode normal form are ignored. If `exact`, a word is whatever stands between white space.
    """
    return _split(texts if exact else [unicodedata.normalize("NFKC", text) for text in texts], exact, _UNSPACED)


def words_in_pieces(texts: Sequence[str]) -> Iterator[tuple[Positions, Words]]:
    """`matching_words` in bounded memory: of some pieces at a time, with the index of the text that each is from."""
    owners, pieces, size = list[int](), list[str](), 0
    for index, text in enumerate(texts):
        for start in range(0, max(1, len(text) - OVERLAP_CHARS), PIECE_CHARS):
            if size >= PIECE_CHARS:
                yield np.array(owners, np.int64), matching_words(pieces)
                owners, pieces, size = [], [], 0
            owners.append(index)
            pieces.append(text[start : start + PIECE_CHARS + OVERLAP_CHARS])
            size += len(pieces[-1])
    yield np.array(owners, np.int64), matching_words(pieces)


def shingles(words: Words, n: int = 5) -> tuple[Hashes, Positions]:
    """Each document's runs of `n` words end to end, and the offset at which each document's start.

    A document that is too short for one gets none.
    """
    hashes, first = words.ngrams(n)
    return scramble(hashes), np.searchsorted(first, np.concatenate([[0], np.cumsum(words.counts)]))


def byte_shingles(encoded: Sequence[bytes]) -> tuple[Hashes, Positions]:
    """As `shingles`, at a sixth of the cost: the 24 bytes from each space, or letter of a script without spaces.

    Case and punctuation count here, as they do to a tokenizer. A very long document's first piece stands for it.
    """
    padding, encoded = b"!" * 24, [one[:PIECE_CHARS] for one in encoded]
    buffer = padding.join([*encoded, b""])
    data = np.frombuffer(buffer, np.uint8)
    eights = np.ndarray(max(0, len(buffer) - 7), "<u8", buffer, strides=(1,))
    starts, multiplier = np.flatnonzero((data <= 0x20) | (data >= 0xE0)), np.uint64(_MULTIPLIER)
    hashes = scramble(
        (eights[starts] * multiplier ^ eights[starts + 8] >> np.uint64(1)) * multiplier + eights[starts + 16]
    )
    return hashes, np.searchsorted(starts, np.cumsum([0, *(len(one) + len(padding) for one in encoded)]))
