"""How many near-copies a typical token's text has in a pool, from the pairs of them that a sample holds."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from keepline.sweep.method.budget import Array

# Chosen: a text counts as having at most this many copies, so that one flood of spam does not speak for the pool.
MOST_OF_ONE_TEXT = 1000
# Chosen: a sample is scaled up to at most this many copies for a typical text, or this many times what it holds itself.
# A very small sample that seems to show more was seldom drawn at random.
MOST_UNSEEN = 100

Labels = NDArray[np.int64]


@dataclass(frozen=True)
class Copies:
    """The other copies of a typical token's text: in the pool, with a 95% interval, and in the part that was read."""

    pool: float = 0.0
    low: float = 0.0
    high: float = 0.0
    read: float = 0.0

    def draws(self, normals: Array) -> Array:
        """One for each standard normal value, spread as the interval is."""
        ends = np.where(normals > 0, self.high - self.pool, self.pool - self.low)
        return np.maximum(0.0, self.pool + normals / 1.96 * ends)


@dataclass(frozen=True)
class Sampling:
    """`files` were drawn, which are `file_share` of the pool, and then `text_share` of their distinct texts."""

    files: int
    file_share: float = 1.0
    text_share: float = 1.0

    @property
    def across_files(self) -> float:
        """How many pairs of the pool one pair from two files stands for. Those within a file are always seen."""
        return (self.files / self.file_share - 1) / max(1, self.files - 1)


@dataclass(frozen=True)
class Pairs:
    """The examined documents that have a near-copy: each one's cluster, file, exact text and tokens.

    `total` counts all the tokens examined, and `typical` is the length of a typical token's document.
    """

    clusters: Labels
    files: Labels
    texts: Labels
    tokens: Labels
    total: int
    typical: float

    def _alike(self, *labels: Labels) -> Labels:
        _, group, sizes = np.unique(np.stack([self.clusters, *labels]), axis=1, return_inverse=True, return_counts=True)
        return np.asarray(sizes[group.ravel()] - 1)

    def shares(self, across_files: float, text_share: float) -> Array:
        """What each document adds to the mean. Exact copies are drawn together, so `text_share` hides none of them."""
        every, exact = self._alike(), self._alike(self.texts)
        within, exact_within = self._alike(self.files), self._alike(self.files, self.texts)
        anywhere, in_file = exact + (every - exact) / text_share, exact_within + (within - exact_within) / text_share
        others = in_file + (anywhere - in_file) * across_files
        # A few partners in a small sample stand for many copies, and do not yet show a flood.
        most = max(MOST_OF_ONE_TEXT, 10 * across_files / text_share)
        return np.asarray(np.minimum(others, most) * self.tokens / self.total)


def _interval(shares: Array, pairs: Pairs, share: float) -> tuple[float, float]:
    """Fay and Feuer's gamma interval for a weighted count, which allows for one more pair that was missed."""
    from scipy.special import gammaincinv

    _, cluster, sizes = np.unique(pairs.clusters, return_inverse=True, return_counts=True)
    # A cluster of which k are seen has k(k - 1) ordered pairs, and their variance is about (4k - 6) times that.
    variance = (1 - share) * np.sum(
        np.bincount(cluster, shares) ** 2 * (4 * sizes - 6) / np.maximum(1, sizes * (sizes - 1))
    )
    mean, missed = shares.sum(), (1 - share) * 2 * pairs.typical / pairs.total / share
    ends = ((mean, variance, 0.025), (mean + missed, variance + missed**2, 0.975))
    low, high = (gammaincinv(m**2 / v, level) * v / m if v > 0 else m for m, v, level in ends)
    return float(low), float(high)


def estimate(pairs: Pairs, examined: Sampling, read: Sampling) -> Copies:
    """`examined` is how the documents of `pairs` were drawn from the pool, and `read` how the corpus as read was."""
    if not pairs.total:
        return Copies()
    share = examined.file_share * examined.text_share
    # One file does not show whether copies gather by file, so it is taken as a random draw of documents.
    lone = examined.files == 1
    shares = pairs.shares(examined.across_files, examined.text_share) / (examined.file_share if lone else 1.0)
    values = [float(shares.sum()), *_interval(shares, pairs, share)]
    pool, low, high = (min(value, MOST_UNSEEN * max(1.0, value * share)) for value in values)
    within = Sampling(examined.files, examined.file_share / read.file_share)
    seen = float(pairs.shares(within.across_files, examined.text_share / read.text_share).sum())
    return Copies(pool, min(low, seen) if lone and share < 1 else low, high, min(pool, seen))
