"""What an arm keeps, and the tier in which it puts every record."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Bounds = tuple[float | None, float | None]


def as_typed(scores: NDArray[np.floating[Any]]) -> NDArray[np.float64]:
    """Each score as the shortest decimal that stands for it: 0.7 for the float32 that is 0.699999988079071."""
    if scores.dtype == np.float32:
        return np.asarray(pa.array(scores).cast(pa.string()).cast(pa.float64()))
    if scores.dtype == np.float16:
        values, places = np.unique(scores, return_inverse=True)
        return values.astype(str).astype(np.float64)[places]
    return np.asarray(scores, np.float64)


class Tier(IntEnum):
    KEPT = 0
    LOWER = 1
    UNSCORED = 2
    PREFILTERED = 3
    DUPLICATES = 4
    OVERLAP = 5
    UNUSABLE = 6


@dataclass(frozen=True)
class Cut:
    """Keep `low <= score <= high`, at the scores' own precision. An end that is None is open.

    A source in `by_source` has bounds of its own, and one in `exempt` is kept whatever its score.
    """

    scorer: str
    low: float | None = None
    high: float | None = None
    by_source: Mapping[str, Bounds] = field(default_factory=dict)
    exempt: tuple[str, ...] = ()
    keep_missing: bool = False

    def threshold(self, source: str | None = None) -> float | None:
        """The one number that describes it for a source, if one does."""
        low, high = self.by_source.get(source or "", (self.low, self.high))
        return None if source in self.exempt or (low is None) == (high is None) else high if low is None else low

    def tiers(self, scores: np.ndarray, source_ids: np.ndarray, sources: Sequence[str]) -> NDArray[np.int8]:
        """KEPT, LOWER or UNSCORED for each document. `source_ids` index `sources`."""
        bounds = np.array([self.by_source.get(name, (self.low, self.high)) for name in sources] or [(0, 0)], float)
        with np.errstate(over="ignore"):
            bounds = bounds.astype(scores.dtype)
        low, high = bounds[source_ids].T if self.by_source else bounds[0]
        # An open end is NaN here, and no comparison with NaN holds.
        tiers = ((scores < low) | (scores > high)).astype(np.int8)
        if not self.keep_missing:
            tiers[np.isnan(scores)] = Tier.UNSCORED
        if self.exempt:
            tiers[np.array([name in self.exempt for name in sources], bool)[source_ids]] = Tier.KEPT
        return tiers


@dataclass(frozen=True)
class Rule:
    """Deduplicate, apply the fixed cuts, then the swept one. The no-filter arm has no `cut`."""

    cut: Cut | None = None
    dedup: str = "exact"
    fixed: tuple[Cut, ...] = ()


@dataclass(frozen=True)
class Portion:
    """What `rule` sorts into `tier`, or a part of that: one source's, that meets all of `passes` and not `fails`.

    With `rewritten`, it is not those documents but their rewrites.
    """

    rule: Rule
    tier: Tier = Tier.KEPT
    source: str | None = None
    passes: tuple[Cut, ...] = ()
    fails: Cut | None = None
    rewritten: bool = False

    @classmethod
    def of(cls, text: Portion | Rule) -> Portion:
        return text if isinstance(text, Portion) else cls(text)

    @property
    def is_narrowed(self) -> bool:
        return self.source is not None or bool(self.passes or self.fails)

    def narrows(
        self, apply: Callable[[Cut], NDArray[np.int8]], source_ids: np.ndarray, sources: Sequence[str]
    ) -> NDArray[np.bool_]:
        """Which documents are of its source and between its cuts. `apply` gives their tiers under a cut."""
        held = np.array([self.source in (None, name) for name in sources], bool)[source_ids]
        for cut in self.passes:
            held &= apply(cut) == Tier.KEPT
        return np.asarray(held & (apply(self.fails) != Tier.KEPT) if self.fails else held)
