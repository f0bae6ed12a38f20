"""The forecast at other budgets, at the study's tokens per parameter. Asking trains nothing."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

import numpy as np

from keepline.sweep.method.arms import SAME_REPEATS, Arm, keeps_most
from keepline.sweep.method.forecast import Evidence, Forecast, Question
from keepline.sweep.method.trials import Result

# Budgets as multiples of the unfiltered pool, twelve to each factor of ten.
BUDGETS_PER_POOL = np.logspace(-2, 1.75, 46)


@dataclass(frozen=True)
class Point:
    """`losses` are multiples of no filter's.

    `measured` is false where the pick would repeat its data more or less often than any trial did.
    """

    tokens: float
    pick: str
    measured: bool
    losses: dict[str, float]


@dataclass(frozen=True)
class BudgetMap:
    """`flops` and `tokens` are those of the study's real run, where the map's pick is the decision's."""

    evidence: Evidence
    guards: Sequence[Evidence]
    flops: float
    tokens: float

    @property
    def arms(self) -> Sequence[Arm]:
        return self.evidence.arms

    def forecast(self, budget_tokens: float) -> Forecast:
        times = budget_tokens / self.tokens
        return Forecast(self.evidence, self.guards, self.flops * times**2, times=times)

    def at(self, budget_tokens: float) -> Point:
        forecast, seen = self.forecast(budget_tokens), [reading.repeats for reading in self.evidence.readings]
        repeats = forecast.repeats[self.arms.index(forecast.pick)]
        losses = {arm.id: 1 + float(loss) for arm, loss in zip(self.arms, forecast.expected, strict=True)}
        return Point(
            budget_tokens, forecast.pick.id, min(seen) / SAME_REPEATS <= repeats <= max(seen) * SAME_REPEATS, losses
        )

    def points(self) -> list[Point]:
        """The study's own budget is among them, so that no table of the map can name another arm for it."""
        budgets = (keeps_most(self.arms).unique_tokens * BUDGETS_PER_POOL).tolist()
        return [self.at(tokens) for tokens in sorted({*budgets, self.tokens})]

    def ranges(self) -> list[Point]:
        """The first budget of each stretch over which the pick, and whether it is measured, stay the same."""
        return [next(group) for _, group in groupby(self.points(), key=lambda point: (point.pick, point.measured))]

    def to_json(self) -> dict[str, Any]:
        ranges = [
            {"from_tokens": point.tokens, "pick": point.pick, "measured": point.measured} for point in self.ranges()
        ]
        return asdict(self) | {"arms": [arm.to_json() for arm in self.arms], "ranges": ranges}


def map_of(results: Sequence[Result], question: Question) -> BudgetMap:
    forecast = question.forecast(results)
    return BudgetMap(forecast.evidence, forecast.guards, question.flops, question.budget.tokens)


def fit_map(results: Sequence[Result], question: Question) -> BudgetMap | None:
    """None if no trials were run for a map: at one budget, quality and repetition cannot be told apart."""
    mapped = [result for result in results if result.trial.role == "map" and not result.diverged]
    deciding = mapped and question.suite.deciding(next(iter(question.rungs(results).values())))
    return map_of(results, question) if deciding else None
