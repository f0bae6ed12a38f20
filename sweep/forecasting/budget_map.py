"""The forecast at other budgets, at the study's tokens per parameter. Asking trains nothing."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from keepline.sweep.forecasting.forecast import DOUBLING, Evidence, Forecast, Question
from keepline.sweep.forecasting.step import distance
from keepline.sweep.method.arms import SAME_REPEATS, Arm, keeps_most
from keepline.sweep.method.trials import Result

# Budgets as multiples of the unfiltered pool, twelve to each factor of ten.
BUDGETS_PER_POOL = np.logspace(-2, 1.75, 46)


@dataclass(frozen=True)
class Point:
    """`losses` are multiples of no filter's.

    `measured` says that the pick was trained at this size, and with these repeats.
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
        forecast = self.forecast(budget_tokens)
        pick, repeats = forecast.pick.id, forecast.repeats[self.arms.index(forecast.pick)]
        measured = any(
            one.arm == pick
            and abs(distance(forecast.flops, one.flops)) <= DOUBLING / 2
            and 1 / SAME_REPEATS <= one.repeats / repeats <= SAME_REPEATS
            for one in self.evidence.readings
        )
        losses = {arm.id: 1 + float(loss) for arm, loss in zip(self.arms, forecast.expected, strict=True)}
        return Point(budget_tokens, pick, measured, losses)

    @cached_property
    def _points(self) -> list[Point]:
        budgets = (keeps_most(self.arms).unique_tokens * BUDGETS_PER_POOL).tolist()
        return [self.at(tokens) for tokens in sorted({*budgets, self.tokens})]

    def points(self) -> list[Point]:
        """The study's own budget is among them, so that no table of the map can name another arm for it."""
        return list(self._points)

    def _change(self, before: Point, after: Point) -> Point:
        """Where the pick of `before` ends, to three digits."""
        while (
            middle := float(f"{(before.tokens * after.tokens) ** 0.5:.3g}")
        ) > before.tokens and middle < after.tokens:
            point = self.at(middle)
            before, after = (point, after) if point.pick == before.pick else (before, point)
        return after

    def ranges(self) -> list[Point]:
        """The first budget of each stretch over which the pick stays the same."""
        first, *rest = self.points()
        found = [first]
        for before, after in zip([first, *rest], rest, strict=False):
            while found[-1].pick != after.pick:
                found.append(before := self._change(before, after))
        return found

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
