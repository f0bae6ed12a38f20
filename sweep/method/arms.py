"""An arm: one candidate way to cut and draw the corpus, and what it leaves to train on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from keepline.rules import Portion, Rule
from keepline.sweep.method.copies import Copies
from keepline.sweep.method.sampling import WHOLE_CORPUS, Leg, Part, SamplingPlan, SourceDraw

NO_FILTER = "no-filter"
SAME_REPEATS = 1.05


@dataclass(frozen=True)
class Arm:
    """`documents` and `sample_tokens` count what was read; `unique_tokens` is U, scaled up to the pool.

    An arm that draws all that it keeps evenly lists no `parts`, `sources` or `legs`. `rewritten_tokens` is how much
    text its real run needs to have rewritten.
    """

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
    plan: SamplingPlan = field(default_factory=SamplingPlan)
    parts: tuple[Part, ...] = ()
    sources: Mapping[str, SourceDraw] = field(default_factory=dict)
    legs: tuple[Leg, ...] = ()
    rewritten_tokens: int = 0

    @property
    def drawn(self) -> tuple[Part, ...]:
        """Its parts. A flat cut has one."""
        counts = self.sample_tokens, self.unique_tokens, self.epochs
        return self.parts or (Part(Portion(self.rule), WHOLE_CORPUS, 0, 1.0, *counts, copies=self.copies),)

    @property
    def last_share(self) -> float:
        """The share of the run in its second phase, if it has one."""
        return sum(part.share for part in self.parts if part.phase)

    def epochs_for(self, passes: float) -> float:
        """The E at which a typical token that it draws comes from text that is passed over so often."""
        return passes * (self.epochs / sum(part.share * (part.epochs + part.other_epochs) for part in self.drawn))

    def repeats_at(self, epochs: float, copies: float | None = None) -> float:
        """How often a run of `epochs` meets a typical token's text: itself, and each other copy `epochs` times."""
        if not self.parts:
            return max(1.0, epochs) + epochs * (self.copies.pool if copies is None else copies)
        more = 0.0 if copies is None else copies - self.copies.pool
        return sum(
            one.share * one.repeats(epochs / self.epochs, max(0.0, one.copies.pool + more)) for one in self.parts
        )

    @property
    def repeats(self) -> float:
        return self.repeats_at(self.epochs) if self.unique_tokens else math.inf

    @property
    def has_copies(self) -> bool:
        """Whether there are enough to speak of."""
        return self.repeats > SAME_REPEATS * self.repeats_at(self.epochs, 0.0)

    @property
    def threshold(self) -> float | None:
        """The one number that describes the cut, if one does."""
        cut = self.rule.cut
        return None if cut is None or cut.by_source else cut.threshold()

    @property
    def is_flat(self) -> bool:
        """Whether it is no filter, or one cut for all sources, and nothing more."""
        cut = self.rule.cut
        return not self.plan.extra and not (cut and cut.by_source and cut.low is None and cut.high is None)

    @property
    def family(self) -> tuple[str, str] | None:
        """Arms of one family and weighting differ only in how strict they are. Only flat cuts with one end have one."""
        cut = self.rule.cut
        return (cut.scorer, self.rule.dedup) if cut and self.is_flat and None in (cut.low, cut.high) else None

    def header(self) -> dict[str, Any]:
        """What names an arm in every file. `threshold` is null for no filter, and absent if no one number will do."""
        named = {"id": self.id, "rule": asdict(self.rule)}
        return named | {"threshold": self.threshold} if self.threshold is not None or not self.rule.cut else named

    def to_json(self) -> dict[str, Any]:
        ends = [self.repeats_at(self.epochs, end) for end in (self.copies.low, self.copies.high)]
        passes = {"epochs": self.epochs, "repeats": self.repeats, "repeats_interval": ends}
        return asdict(self) | self.header() | (passes if self.unique_tokens else dict.fromkeys(passes))

    def sources_json(self, budget_tokens: int) -> dict[str, Any]:
        """An arm that tells no sources apart has one for the whole corpus."""
        counts = self.unique_tokens, budget_tokens, self.epochs, self.repeats, self.effective_tokens
        whole = {WHOLE_CORPUS: SourceDraw(self.threshold, self.share, *counts)} if self.unique_tokens else {}
        return {name: asdict(one) for name, one in (self.sources or whole).items()}


def named(arm: str) -> str:
    """An arm's id as it stands in a sentence."""
    name = arm.replace(NO_FILTER, "no filter")
    return f"“{name}”" if ", " in name else name


def keeps_most(arms: Sequence[Arm]) -> Arm:
    return max(arms, key=lambda arm: (arm.unique_tokens, arm.rule.cut is None))


def reference_of(arms: Sequence[Arm]) -> Arm:
    """What gains are measured from: no filter, or else the arm that keeps the most."""
    unfiltered = [arm for arm in arms if arm.id == NO_FILTER] or [arm for arm in arms if not arm.rule.cut]
    return keeps_most(unfiltered or arms)
