"""The order in which a trial meets its text.

The documents are cut into spans. Every span has seeded keys that depend on its content
alone, so arms that share a span choose it together and meet it at the same point of the run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SPAN_CONTEXTS = 4  # chosen: long enough that most windows lie within one span

Tokens = NDArray[np.unsignedinteger]
Keys = NDArray[np.uint64]
Positions = NDArray[np.int64]


def token_dtype(end_token: int) -> np.dtype[np.unsignedinteger]:
    """The end token is the last of its vocabulary."""
    return np.dtype("<u2" if end_token < 2**16 else "<u4")


@dataclass(frozen=True)
class StagedText:
    """Tokenised documents. Near-duplicates share a `family`, so a small draw keeps them together."""

    tokens: Tokens
    starts: Positions
    lengths: Positions
    keys: Keys
    families: Keys

    @classmethod
    def open(cls, folder: Path, end_token: int = 0) -> "StagedText":
        with np.load(folder / "documents.npz") as index:
            return cls(np.memmap(folder / "tokens.bin", dtype=token_dtype(end_token), mode="r"), **index)


def _mix(keys: Keys, salt: int | NDArray[np.integer]) -> Keys:
    """SplitMix64's finaliser: an independent uniform key for each salt."""
    x = keys + (np.atleast_1d(salt).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _first(order: Positions, lengths: Positions, tokens: float) -> Positions:
    """The shortest prefix of `order` that holds `tokens`."""
    return order[: np.searchsorted(np.cumsum(lengths[order]), tokens) + 1]


class Stream:
    """`unique_tokens` of a staged text, repeated for as long as it is read, in a new order each epoch.

    `met_share` is the share of it that the real run would meet. Drawing that share first, and
    whole families from it, gives a short run the same rate of near-duplicates as the real one.
    """

    def __init__(self, text: StagedText, unique_tokens: int, span: int, seed: int, met_share: float = 1.0) -> None:
        if unique_tokens > text.lengths.sum():
            raise ValueError(f"the text holds {text.lengths.sum()} tokens, and {unique_tokens} are needed")
        counts = -(-text.lengths // span)
        document = np.repeat(np.arange(len(counts)), counts)
        piece = np.arange(len(document)) - np.repeat(np.cumsum(counts) - counts, counts)
        lengths = np.minimum(span, text.lengths[document] - piece * span)
        keys = _mix(_mix(text.keys[document], piece), seed)
        families = _mix(_mix(~text.families[document], piece), seed)

        met = _first(np.argsort(keys), lengths, max(unique_tokens, met_share * lengths.sum()))
        chosen = _first(met[np.argsort(families[met], kind="stable")], lengths, unique_tokens)
        self.unique_tokens = unique_tokens
        self._tokens = text.tokens
        self._keys = keys[chosen]
        self._starts = text.starts[document[chosen]] + piece[chosen] * span
        self._lengths = lengths[chosen]
        self._lengths[-1] -= self._lengths.sum() - unique_tokens
        self._shuffle(0)

    def _shuffle(self, epoch: int) -> None:
        self._epoch = epoch
        self._order = np.argsort(_mix(self._keys, epoch))
        self._ends = np.cumsum(self._lengths[self._order])

    def pieces(self, offset: int, count: int) -> Iterator[Tokens]:
        stop = offset + count
        while offset < stop:
            epoch, within = divmod(offset, self.unique_tokens)
            if epoch != self._epoch:
                self._shuffle(epoch)
            place = np.searchsorted(self._ends, within, side="right")
            span = self._order[place]
            left = int(self._ends[place]) - within
            start = self._starts[span] + self._lengths[span] - left
            taken = min(left, stop - offset)
            yield self._tokens[start : start + taken]
            offset += taken


@dataclass(frozen=True)
class Feed:
    """Streams in sequence, each for its number of tokens. One phase is the usual case; two are a curriculum."""

    phases: Sequence[tuple[Stream, int]]

    @property
    def tokens(self) -> int:
        return sum(tokens for _, tokens in self.phases)

    def read(self, offset: int, count: int) -> Tokens:
        """Tokens `offset` to `offset + count` of the run. Any step can be read first, so a run can resume."""
        pieces: list[Tokens] = []
        for stream, tokens in self.phases:
            start, stop = max(offset, 0), min(offset + count, tokens)
            pieces.extend(stream.pieces(start, stop - start))
            offset -= tokens
        return np.concatenate(pieces)
