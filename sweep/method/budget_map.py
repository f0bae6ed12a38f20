"""The best threshold at other budgets, from a law fitted to one study's trials. Asking trains nothing."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np

from keepline.sweep.method.arms import Arm, keeps_most
from keepline.sweep.method.law import Law, Runs, fit_law
from keepline.sweep.method.suite import Suite
from keepline.sweep.method.transfer import published_cost
from keepline.sweep.method.trials import DECIDING_ROLES, Result

FITTED_ROLES = (*DECIDING_ROLES, "map", "probe")
# Budgets as multiples of the unfiltered pool, twelve to each factor of ten.
BUDGETS_PER_POOL = np.logspace(-2, 1.75, 46)


@dataclass(frozen=True)
class Point:
    """`measured` is false where a leading arm would repeat its data more or less often than any trial did."""

    tokens: float
    pick: str
    measured: bool
    losses: dict[str, float]


@dataclass(frozen=True)
class BudgetMap:
    """Predicts for a model of `params` on `tokens`, which stands in for any run of as many tokens per parameter."""

    law: Law
    arms: Sequence[Arm]
    params: float
    tokens: float
    epochs_seen: tuple[float, float]
    tolerance: float
    # Tiny models can shrug off repeats that hurt large ones, so the published cost serves as a floor where it applies.
    at_least_published_cost: bool = False

    def _loss(self, arm: str, epochs: float) -> float:
        unique = self.tokens / np.array([epochs, 1.0])
        repeated, fresh = self.law.loss(self.params, self.tokens, unique, self.law.quality[arm]).tolist()
        return max(repeated, fresh * (1 + published_cost(epochs))) if self.at_least_published_cost else repeated

    def at(self, budget_tokens: float) -> Point:
        epochs = {arm.id: max(1.0, budget_tokens / arm.unique_tokens) for arm in self.arms}
        losses = {name: self._loss(name, count) for name, count in epochs.items()}
        # As in the decision, a difference within the noise goes to the arm that keeps more.
        close = [arm for arm in self.arms if losses[arm.id] <= min(losses.values()) * (1 + self.tolerance)]
        fewest, most = self.epochs_seen
        measured = all(fewest / 1.05 <= epochs[arm.id] <= most * 1.05 for arm in close)
        return Point(budget_tokens, keeps_most(close).id, measured, losses)

    def points(self) -> list[Point]:
        pool = keeps_most(self.arms).unique_tokens
        return [self.at(pool * float(multiple)) for multiple in BUDGETS_PER_POOL]

    def ranges(self) -> list[Point]:
        """The first budget of each stretch over which the pick, and whether it is measured, stay the same."""
        return [next(group) for _, group in groupby(self.points(), key=lambda point: (point.pick, point.measured))]

    def to_json(self) -> dict[str, Any]:
        ranges = [
            {"from_tokens": point.tokens, "pick": point.pick, "measured": point.measured} for point in self.ranges()
        ]
        return asdict(self) | {"arms": [arm.to_json() for arm in self.arms], "ranges": ranges}


def fit_results(results: Sequence[Result], losses: Sequence[float], paired: bool = True) -> Law:
    columns = [(result.trial.rung.params, result.tokens_trained, result.unique_tokens) for result in results]
    params, tokens, unique = np.array(columns, float).T
    # The law multiplies, so scores that are not all positive are first moved to lie around one.
    loss = np.array(losses) if min(losses) > 0 else 1 + (np.array(losses) - min(losses)) / (abs(min(losses)) or 1.0)
    seeds = [result.trial.seed for result in results] if paired else None
    # Seeds differ more, the more often they repeat a small draw of text.
    noise = np.sqrt(tokens / unique)
    return fit_law(Runs([result.trial.arm.id for result in results], params, tokens, unique, loss, seeds, noise))


def map_of(law: Law, results: Sequence[Result], params: float, tokens: float) -> BudgetMap:
    arms = {result.trial.arm.id: result.trial.arm for result in results}
    epochs = [result.epochs for result in results]
    ordered = sorted(arms.values(), key=lambda arm: -arm.unique_tokens)
    # About one standard error of the difference between two arms.
    tolerance = law.error * math.sqrt(2 * len(arms) / len(results))
    return BudgetMap(law, ordered, params, tokens, (min(epochs), max(epochs)), tolerance)


def fit_map(results: Sequence[Result], suite: Suite, objective: str = "causal") -> BudgetMap | None:
    """None if no trials were run for a map: at one budget, quality and repetition cannot be told apart."""
    rung = next((result.trial.rung for result in results if result.trial.role == "map"), None)
    used = [one for one in results if one.trial.rung == rung and one.trial.role in FITTED_ROLES and not one.diverged]
    if not rung or not used or not suite.deciding(used):
        return None
    fitted = map_of(fit_results(used, list(map(suite.score(used), used))), used, rung.params, rung.tokens)
    return replace(fitted, at_least_published_cost=suite.is_decoder_loss(used, objective))
