"""Runs made elsewhere, through the same forecast as keepline's own."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from keepline.errors import InputError
from keepline.quantities import Quantity, Share
from keepline.rules import Cut, Rule
from keepline.settings import Settings
from keepline.sweep.commands.runs_file import Run, read_runs
from keepline.sweep.method.arms import NO_FILTER, Arm
from keepline.sweep.method.budget import Budget, BudgetSettings, effective, training_flops
from keepline.sweep.method.budget_map import BudgetMap, Point, map_of
from keepline.sweep.method.decision import Decision, decide
from keepline.sweep.method.forecast import Question
from keepline.sweep.method.ladder import TOLERANCE, Ladder, Rung
from keepline.sweep.method.step import CALIBRATED, Step
from keepline.sweep.method.suite import Evaluation, Suite
from keepline.sweep.method.trials import Result, Trial
from keepline.sweep.reporting.sentences import summarise
from keepline.sweep.study.tabular import frame
from keepline.trainers.shapes import nearest_shape

if TYPE_CHECKING:
    import pandas as pd

# All chosen. Runs within these factors have the real run's epochs, and one size.
SAME_EPOCHS, SAME_RUN = 1.15, 1.01
# The calibrating ladders came within this factor of their real runs' tokens per parameter.
SAME_LENGTH = 10
# A loss in nats or bits lies in this range, and an accuracy seldom does.
LOSSES = (1.0, 15.0)
_LOSS_NAME = re.compile(r"loss|perplexity|ppl|bpb|bpc|bits|nll|entropy|error", re.I)
_SCORE_NAME = re.compile(r"acc|score|f1|bleu|rouge|match|pass|reward|win", re.I)


class FitSettings(Settings):
    """Without a budget, the question is about the largest run in the file."""

    metric: str = "loss"
    higher_is_better: bool | None = None
    pool_tokens: Quantity | None = None
    budget: BudgetSettings | None = None
    tolerance: Share = TOLERANCE
    objective: Literal["causal", "mlm"] = "causal"


@dataclass(frozen=True)
class Fit:
    """`point` is the budget map at the budget, and names the decision's pick."""

    arms: Sequence[Arm]
    budget: Budget
    decision: Decision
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


def _evaluation(runs: Sequence[Run], settings: FitSettings) -> Evaluation:
    """A guess at the direction would name the worst arm, so only what is plainly a loss may go without one."""
    name, values = settings.metric, [run.value for run in runs]
    if settings.higher_is_better is None and not _LOSS_NAME.search(name):
        sizes = np.log([run.params * run.tokens for run in runs])
        rises = np.ptp(sizes) > 1 and np.cov(sizes, values)[0, 1] > 0
        if rises or _SCORE_NAME.search(name) or not LOSSES[0] < min(values) <= max(values) < LOSSES[1]:
            raise InputError(
                f"say which way {name!r} points: add higher_is_better=true for a score, "
                "or higher_is_better=false for a loss"
            )
    is_accuracy = settings.higher_is_better and 0 <= min(values) <= max(values) <= 1
    return Evaluation(name, "reported", "accuracy" if is_accuracy else "reported", bool(settings.higher_is_better))


def _by_size(runs: Sequence[Run]) -> dict[Rung, list[Run]]:
    sizes: dict[Rung, list[Run]] = defaultdict(list)
    rung = None
    for run in sorted(runs, key=lambda run: (run.params, run.tokens)):
        if not rung or run.params > SAME_RUN * rung.params or not 1 / SAME_RUN <= run.tokens / rung.tokens <= SAME_RUN:
            rung = Rung(max(1, round(run.params)), max(1, round(run.tokens)), nearest_shape(run.params))
        sizes[rung].append(run)
    return sizes


def _results(rung: Rung, runs: Sequence[Run], arms: dict[str, Arm], evaluation: Evaluation) -> list[Result]:
    """Runs without a seed that every arm shares are paired by their order, which is as good as any pairing."""
    results, repeats, own = [], Counter[tuple[object, ...]](), defaultdict(set)
    for run in runs:
        own[_name(run)].add(run.seed)
    paired = bool(set.intersection(*own.values()))
    seeds = {seed: index * paired for index, seed in enumerate(dict.fromkeys(run.seed for run in runs))}
    for run in runs:
        arm, epochs = arms[_name(run)], max(1.0, run.tokens / run.unique_tokens)
        matched = abs(math.log(epochs / arm.repeats)) <= math.log(SAME_EPOCHS)
        cell = (arm.id, matched or epochs, seeds[run.seed])
        trial = Trial(arm, rung, seeds[run.seed] + len(seeds) * repeats[cell], "race" if matched else "map", epochs)
        repeats[cell] += 1
        metrics = {evaluation.name: {evaluation.metric: run.value}}
        results.append(Result(trial, metrics, rung.tokens, trial.unique_tokens))
    return results


def fit_table(runs: Sequence[Run], settings: FitSettings, source: str, step: Step = CALIBRATED) -> Fit:
    """`source` names the runs in messages."""
    largest = max(runs, key=lambda run: run.params * run.tokens)
    own = Budget(round(largest.params), round(largest.tokens), training_flops(largest.params, largest.tokens))
    budget = settings.budget.resolve() if settings.budget else own
    arms, evaluation = _arms(runs, budget, settings.pool_tokens), _evaluation(runs, settings)
    if len(arms) < 2:
        raise InputError(f"every run in {source} has one threshold, so there is nothing to choose between")
    sizes = _by_size(runs)
    if not (compared := {rung: own for rung, own in sizes.items() if len(set(map(_name, own))) > 1}):
        raise InputError(
            f"no two arms in {source} share their params and tokens, so none can be compared; "
            "train at least two at one size"
        )
    met = {_name(run) for own in compared.values() for run in own}
    results = [
        result
        for rung, own in sizes.items()
        if _name(own[0]) in met
        for result in _results(rung, own, arms, evaluation)
    ]
    top = min(compared, key=lambda rung: (round(abs(math.log(budget.flops / rung.flops)), 2), -rung.params))
    unlike = abs(math.log(top.tokens / top.params / budget.tokens_per_parameter)) > math.log(SAME_LENGTH)
    suite, ladder = Suite([evaluation], {evaluation.name: 1.0}), Ladder(top, (), math.inf, shortened=unlike)
    question = Question(suite, ladder, budget, settings.objective, settings.tolerance, step)
    decision, budget_map = decide(results, question), map_of(results, question)
    summary = summarise(decision, budget, {})
    summary += [f"{name} shares no size with another arm, so it was left out." for name in arms if name not in met]
    return Fit(budget_map.arms, budget, decision, budget_map, budget_map.at(budget.tokens), summary)


def fit_runs(path: str, settings: FitSettings) -> Fit:
    runs, blank = read_runs(path, settings.metric, settings.pool_tokens)
    fitted = fit_table(runs, settings, path)
    fitted.summary.extend([f"{blank:,} rows have no finite {settings.metric} and were left out."] * bool(blank))
    return fitted
