"""Runs made elsewhere, through the same fit and decision as keepline's own."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from keepline.errors import InputError
from keepline.quantities import Quantity, percent, short
from keepline.rules import Cut, Rule
from keepline.settings import Settings
from keepline.sweep.commands.runs_file import Run, read_runs
from keepline.sweep.method.arms import NO_FILTER, Arm
from keepline.sweep.method.budget import Budget, BudgetSettings, effective, training_flops
from keepline.sweep.method.budget_map import BudgetMap, Point, fit_results, map_of
from keepline.sweep.method.decision import Decision, decide
from keepline.sweep.method.ladder import Ladder, Rung
from keepline.sweep.method.suite import Evaluation, Suite, loss_of
from keepline.sweep.method.trials import Result, Trial
from keepline.sweep.reporting.sentences import summarise
from keepline.sweep.reporting.summary import about_point
from keepline.sweep.study.tabular import frame
from keepline.trainers.shapes import nearest_shape

if TYPE_CHECKING:
    import pandas as pd

SAME_EPOCHS = 1.15


class FitSettings(Settings):
    """Without a budget, the question is about the largest run in the file."""

    metric: str = "loss"
    higher_is_better: bool = False
    pool_tokens: Quantity | None = None
    budget: BudgetSettings | None = None


@dataclass(frozen=True)
class Fit:
    """`decision` is None when no size was run for two arms at the budget's epochs; `point` is the law's answer."""

    arms: Sequence[Arm]
    budget: Budget
    decision: Decision | None
    budget_map: BudgetMap
    point: Point
    summary: list[str]

    @property
    def table(self) -> "pd.DataFrame":
        return frame(
            [
                {
                    "id": arm.id,
                    "unique_tokens": arm.unique_tokens,
                    "epochs": arm.epochs,
                    "fitted": self.point.losses[arm.id],
                }
                for arm in self.arms
            ]
        )


def _name(run: Run) -> str:
    if run.threshold is not None:
        return f"threshold {run.threshold:g}"
    return NO_FILTER if run.share in (None, 1) else f"top {100 * (run.share or 1):.4g}%"


def _arms(runs: Sequence[Run], budget: Budget, pool_tokens: float | None) -> dict[str, Arm]:
    """An arm's U is its yield of the pool, or else the most unique text that any of its runs had."""
    unique: dict[str, float] = defaultdict(float)
    for run in runs:
        unique[_name(run)] = max(
            unique[_name(run)], run.share * pool_tokens if run.share and pool_tokens else run.unique_tokens
        )
    arms = {}
    for run in runs:
        name, tokens = _name(run), round(unique[_name(run)])
        rule = Rule(None if name == NO_FILTER else Cut("external", high=run.threshold))
        share, worth = (
            run.share or tokens / (pool_tokens or max(unique.values())),
            round(float(effective(budget.tokens, tokens))),
        )
        arms[name] = Arm(name, rule, share, 0, tokens, tokens, budget.tokens / tokens, worth)
    return arms


def _results(runs: Sequence[Run], arms: dict[str, Arm], metric: str) -> list[Result]:
    """Repeats without a seed column are paired by their order, which is as good as any pairing."""
    results, repeats = [], Counter[tuple[object, ...]]()
    seeds = {seed: index for index, seed in enumerate(dict.fromkeys(run.seed for run in runs))}
    for run in runs:
        arm, rung = arms[_name(run)], Rung(round(run.params), round(run.tokens), nearest_shape(run.params))
        epochs = max(1.0, run.tokens / run.unique_tokens)
        matched = abs(math.log(epochs / max(1.0, arm.epochs))) <= math.log(SAME_EPOCHS)
        cell = (arm.id, rung, matched or epochs, run.seed)
        trial = Trial(arm, rung, seeds[run.seed] + len(seeds) * repeats[cell], "race" if matched else "map", epochs)
        repeats[cell] += 1
        results.append(Result(trial, {metric: {"reported": run.value}}, rung.tokens, trial.unique_tokens))
    return results


def fit_runs(path: str, settings: FitSettings) -> Fit:
    runs, blank = read_runs(path, settings.metric, settings.pool_tokens)
    largest = max(runs, key=lambda run: run.params * run.tokens)
    own = Budget(round(largest.params), round(largest.tokens), training_flops(largest.params, largest.tokens))
    budget = settings.budget.resolve() if settings.budget else own
    arms = _arms(runs, budget, settings.pool_tokens)
    if len(arms) < 2:
        raise InputError(f"every run in {path} has one threshold, so there is nothing to choose between")
    evaluation = Evaluation(settings.metric, "reported", "reported", settings.higher_is_better)
    results = _results(runs, arms, settings.metric)
    losses = list(map(loss_of(evaluation), results))
    if settings.higher_is_better and all(-100 <= loss <= 0 for loss in losses):
        losses = [(1 if min(losses) >= -1 else 100) + loss for loss in losses]
    budget_map = map_of(fit_results(results, losses, paired=False), results, own.params, own.tokens)
    point = budget_map.at(budget.tokens)

    raced = Counter(
        rung for rung, _ in {(one.trial.rung, one.trial.arm.id) for one in results if one.trial.role == "race"}
    )
    rungs = sorted((rung for rung, count in raced.items() if count > 1), key=lambda rung: -rung.flops)
    summary = [about_point(point), f"Its law misses a typical run by {percent(budget_map.law.error)}."]
    summary += [f"{blank:,} rows have no finite {settings.metric} and were left out."] * bool(blank)
    if not rungs:
        opening = f"The verdict is unresolved: no two arms share a size at the epochs of {short(budget.tokens)} tokens."
        return Fit(budget_map.arms, budget, None, budget_map, point, [opening, *summary])
    top = rungs[0]
    ladder = Ladder(top, rungs[1] if rungs[1:] else None, (), math.inf, abs(math.log(budget.flops / top.flops)) < 0.1)
    decision = decide(results, Suite([evaluation], {evaluation.name: 1.0}), ladder, budget, own_search=False)
    if not decision.is_real and point.pick not in (decision.pick.id, *decision.tied):
        decision = replace(
            decision, verdict="unresolved", doubts=[*decision.doubts, f"the fitted law prefers {point.pick}"]
        )
    return Fit(budget_map.arms, budget, decision, budget_map, point, summarise(decision, budget, {}) + summary)
