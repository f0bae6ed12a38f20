"""An arm: one candidate way to cut the corpus, and what it leaves to train on."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from keepline.rules import Rule
from keepline.sweep.method.copies import Copies

NO_FILTER = "no-filter"
SAME_REPEATS = 1.05


@dataclass(frozen=True)
class Arm:
    """`documents` and `sample_tokens` count what was read; `unique_tokens` is U, scaled up to the pool."""

    id: str
    rule: Rule
    share: float
    documents: int
    sample_tokens: int
    unique_tokens: int
    epochs: float
    effective_tokens: int
    interval: tuple[int, int] | None = None
    skipped: str | None = None
    refined: bool = False
    copies: Copies = Copies()

    def repeats_at(self, epochs: float, copies: float | None = None) -> float:
        """How often a run of `epochs` meets a typical token's text: itself, and each other copy `epochs` times."""
        return max(1.0, epochs) + epochs * (self.copies.pool if copies is None else copies)

    @property
    def repeats(self) -> float:
        return self.repeats_at(self.epochs) if self.unique_tokens else math.inf

    @property
    def has_copies(self) -> bool:
        """Whether there are enough to speak of."""
        return self.repeats > SAME_REPEATS * max(1.0, self.epochs)

    @property
    def threshold(self) -> float | None:
        """The one number that describes the cut, if one does."""
        cut = self.rule.cut
        if cut is None or cut.by_source or (cut.low is None) == (cut.high is None):
            return None
        return cut.high if cut.low is None else cut.low

    @property
    def family(self) -> tuple[str, str] | None:
        """Arms of one family differ only in how strict they are. Bands have none."""
        cut = self.rule.cut
        return (cut.scorer, self.rule.dedup) if cut and None in (cut.low, cut.high) else None

    def header(self) -> dict[str, Any]:
        """What names an arm in every file. `threshold` is null for no filter, and absent if no one number will do."""
        named = {"id": self.id, "rule": asdict(self.rule)}
        return named | {"threshold": self.threshold} if self.threshold is not None or not self.rule.cut else named

    def to_json(self) -> dict[str, Any]:
        ends = [self.repeats_at(self.epochs, end) for end in (self.copies.low, self.copies.high)]
        passes = {"epochs": self.epochs, "repeats": self.repeats, "repeats_interval": ends}
        return asdict(self) | self.header() | (passes if self.unique_tokens else dict.fromkeys(passes))


def keeps_most(arms: Sequence[Arm]) -> Arm:
    return max(arms, key=lambda arm: (arm.unique_tokens, arm.rule.cut is None))


def reference_of(arms: Sequence[Arm]) -> Arm:
    """What gains are measured from: no filter, or else the arm that keeps the most."""
    unfiltered = [arm for arm in arms if arm.id == NO_FILTER] or [arm for arm in arms if not arm.rule.cut]
    return keeps_most(unfiltered or arms)
