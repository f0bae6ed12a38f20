"""The order in which a trial meets its text.

The documents are cut into spans. Every span has seeded keys that depend on its content
alone, so arms that share a span choose it together and meet it at the same point of the run.
"""

from collections.abc import Sequence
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
    return order[: np.searchsorted(np.cumsum(lengths[order]), tokens) + (tokens > 0)]


def _numbered(counts: Positions) -> tuple[Positions, Positions]:
    """For things that come in groups of `counts`: each one's group, and its place there."""
    group = np.repeat(np.arange(len(counts)), counts)
    return group, np.arange(len(group)) - np.repeat(np.cumsum(counts) - counts, counts)


def _within(ends: Positions, lengths: Positions, start: int, stop: int) -> tuple[slice, Positions, Positions]:
    """Of stretches laid end to end: those that meet `start` to `stop`, and the offset and length met in each."""
    met = slice(np.searchsorted(ends, start, side="right"), np.searchsorted(ends, stop) + 1)
    begins = ends[met] - lengths[met]
    return met, np.maximum(begins, start) - begins, np.minimum(ends[met], stop) - np.maximum(begins, start)


class Stream:
    """`unique_tokens` of a staged text, repeated for as long as it is read, in a new order each epoch.

    `met_share` is the share of it that the real run would meet. Drawing that share first, and
    whole families from it, gives a short run the same rate of near-duplicates as the real one.
    `seen_share` of its tokens are ones that the `earlier` streams hold, and the rest are new, as far as there are such.
    """

    def __init__(
        self,
        text: StagedText,
        unique_tokens: int,
        span: int,
        seed: int,
        met_share: float = 1.0,
        earlier: Sequence["Stream"] = (),
        seen_share: float = 0.0,
    ) -> None:
        if unique_tokens > text.lengths.sum():
            raise ValueError(f"the text holds {text.lengths.sum()} tokens, and {unique_tokens} are needed")
        document, piece = _numbered(-(-text.lengths // span))
        lengths = np.minimum(span, text.lengths[document] - piece * span)
        keys = _mix(_mix(text.keys[document], piece), seed)
        families = _mix(_mix(~text.families[document], piece), seed)

        met = _first(np.argsort(keys), lengths, max(unique_tokens, met_share * lengths.sum()))
        order = met[np.argsort(families[met], kind="stable")]
        if earlier:
            order = np.concatenate([order, np.argsort(keys)[len(met) :]])
            is_seen = np.isin(keys[order], np.concatenate([stream._keys for stream in earlier]))
            again = _first(seen := order[is_seen], lengths, seen_share * unique_tokens)
            order = np.concatenate([again, order[~is_seen], seen[len(again) :]])
        chosen = _first(order, lengths, unique_tokens)
        self.unique_tokens = unique_tokens
        self._tokens = np.asarray(text.tokens)
        self._keys: Keys = keys[chosen]
        self._starts = text.starts[document[chosen]] + piece[chosen] * span
        self._lengths = lengths[chosen]
        self._lengths[-1] -= self._lengths.sum() - unique_tokens
        self._shuffle(0)

    def _shuffle(self, epoch: int) -> None:
        self._epoch = epoch
        order = np.argsort(_mix(self._keys, epoch))
        self._shuffled = self._starts[order], self._lengths[order], np.cumsum(self._lengths[order])

    def read(self, offset: int, count: int) -> Tokens:
        pieces, stop = [], offset + count
        while offset < stop:
            epoch, within = divmod(offset, self.unique_tokens)
            if epoch != self._epoch:
                self._shuffle(epoch)
            starts, lengths, ends = self._shuffled
            taken = min(self.unique_tokens - within, stop - offset)
            met, skipped, counts = _within(ends, lengths, within, within + taken)
            spans = zip((starts[met] + skipped).tolist(), counts.tolist(), strict=True)
            pieces += [self._tokens[start : start + length] for start, length in spans]
            offset += taken
        return np.concatenate(pieces)


class Feed:
    """Phases in sequence. Each has one or more streams with a number of tokens, and is an even blend of them.

    The streams of a phase take turns of `turn` tokens.
    """

    def __init__(self, *phases: Sequence[tuple[Stream, int]], turn: int = 64) -> None:
        self._streams = [stream for phase in phases for stream, _ in phase]
        tokens = np.array([count for phase in phases for _, count in phase])
        numbers = np.repeat(np.arange(len(phases)), list(map(len, phases)))
        sizes = np.where([len(phase) > 1 for phase in phases for _ in phase], turn, np.maximum(1, tokens))
        owners, place = _numbered(turns := -(-tokens // sizes))
        order = np.argsort(numbers[owners] + (place + 0.5) / turns[owners], kind="stable")
        self._owners, self._offsets = owners[order], (place * sizes[owners])[order]
        self._lengths = np.minimum(sizes[self._owners], tokens[self._owners] - self._offsets)
        self._ends = np.cumsum(self._lengths)
        self.tokens, self.last_phase_start = int(tokens.sum()), int(tokens[numbers < len(phases) - 1].sum())

    def read(self, offset: int, count: int) -> Tokens:
        """Tokens `offset` to `offset + count` of the run. Any step can be read first, so a run can resume."""
        met, skipped, counts = _within(self._ends, self._lengths, offset, offset + count)
        owners, offsets = self._owners[met], self._offsets[met] + skipped
        pieces = {
            owner: self._streams[owner].read(int(offsets[owners == owner][0]), int(counts[owners == owner].sum()))
            for owner in set(owners.tolist())
        }
        if len(pieces) == 1:
            return pieces[owners[0]]
        tokens, by_token = np.empty(count, pieces[owners[0]].dtype), np.repeat(owners.astype(np.int32), counts)
        for owner, piece in pieces.items():
            tokens[by_token == owner] = piece
        return tokens
