"""`keepline fit`: runs made elsewhere, through the same forecast and report as keepline's own."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keepline.errors import InputError
from keepline.files import write_json, write_text
from keepline.rules import Cut, Rule
from keepline.sweep.commands.outcome import race_of
from keepline.sweep.config.runs import FitSettings
from keepline.sweep.forecasting.budget_map import BudgetMap, Point, map_of
from keepline.sweep.forecasting.decision import Decision, decide
from keepline.sweep.forecasting.forecast import Question
from keepline.sweep.forecasting.step import CALIBRATED, Step
from keepline.sweep.history.results import evaluation_of, results_of
from keepline.sweep.history.runs import Run, Unused, runs_in
from keepline.sweep.history.tables import read_table
from keepline.sweep.method.arms import NO_FILTER, Arm
from keepline.sweep.method.budget import Budget, effective, training_flops
from keepline.sweep.method.ladder import Ladder
from keepline.sweep.method.suite import Suite
from keepline.sweep.reporting import report
from keepline.sweep.reporting.sentences import answer, remarks
from keepline.sweep.study.records import RaceRun, decision_record
from keepline.sweep.study.store import Files
from keepline.sweep.study.tabular import frame

if TYPE_CHECKING:
    import pandas as pd

# Chosen: the calibrating ladders came within this factor of their real runs' tokens per parameter.
SAME_LENGTH = 10
DEFAULT_OUT, MARK = "keepline-fit", ".keepline-fit"


@dataclass(frozen=True)
class Fit:
    """`point` is the budget map at the budget, and names the decision's pick."""

    arms: Sequence[Arm]
    budget: Budget
    decision: Decision
    budget_map: BudgetMap
    point: Point
    race: Sequence[RaceRun]
    answer: list[str]
    remarks: list[str]
    report: Path | None = None

    @property
    def summary(self) -> list[str]:
        return self.answer + self.remarks

    @property
    def table(self) -> pd.DataFrame:
        rows = [{name: getattr(arm, name) for name in ("id", "unique_tokens", "epochs")} for arm in self.arms]
        return frame([row | {"fitted": self.point.losses[row["id"]]} for row in rows])


def _arms(runs: Sequence[Run], budget: Budget, pool_tokens: float | None) -> dict[str, Arm]:
    """An arm's U is its yield of the pool, or else the most unique text that any of its runs had."""
    unique, arms = defaultdict[str, float](float), {}
    for run in runs:
        own = run.share * pool_tokens if run.share and pool_tokens else run.pool or run.unique_tokens
        unique[run.arm] = max(unique[run.arm], own)
    for run in runs:
        tokens = round(unique[run.arm])
        # Arms that have only names may be any kind of filter, so none is taken for a stricter form of another.
        scorer = run.label if run.label and run.threshold is None else "external"
        rule = Rule(None if run.arm == NO_FILTER else Cut(scorer, high=run.threshold))
        share, worth = run.share or tokens / (pool_tokens or max(unique.values())), effective(budget.tokens, tokens)
        arms[run.arm] = Arm(run.arm, rule, share, 0, tokens, tokens, budget.tokens / tokens, round(float(worth)))
    return arms


def fit_table(runs: Sequence[Run], settings: FitSettings, unused: Unused, step: Step = CALIBRATED) -> Fit:
    largest = max(runs, key=lambda run: run.params * run.tokens)
    own = Budget(round(largest.params), round(largest.tokens), training_flops(largest.params, largest.tokens))
    budget = settings.budget.resolve() if settings.budget else own
    arms, evaluation = _arms(runs, budget, settings.pool_tokens), evaluation_of(runs, settings)
    if len(arms) < 2:
        raise InputError("every run has one threshold, so there is nothing to choose between")
    if not (results := results_of(runs, arms, evaluation, unused)):
        raise InputError(
            "no two cuts share their params, tokens and hyperparameters, so none can be compared; "
            "train at least two at one size, or list the columns that must be equal in `same`"
        )
    suite = Suite([evaluation], {evaluation.name: 1.0})
    question = Question(
        suite, Ladder(results[0].trial.rung, (), math.inf), budget, settings.objective, settings.tolerance, step
    )
    top = next(iter(question.rungs(results)))
    unlike = abs(math.log(top.tokens / top.params / budget.tokens_per_parameter)) > math.log(SAME_LENGTH)
    question = replace(question, ladder=Ladder(top, (), math.inf, shortened=unlike))
    decision, fitted = decide(results, question), map_of(results, question)
    said = answer(decision, budget, {}), remarks(decision) + unused.sentences()
    return Fit(
        fitted.arms, budget, decision, fitted, fitted.at(budget.tokens), race_of(results, decision, suite), *said
    )


def _publish(fitted: Fit, settings: FitSettings, name: str) -> Path:
    out = Path(settings.out or DEFAULT_OUT).absolute()
    files, decision = Files.under(out), fitted.decision.to_json() | {"summary": fitted.summary}
    if not (out / MARK).exists() and (files.report.exists() or files.decision.exists()):
        raise InputError(f"{out} holds a report or decision that `fit` did not write; choose another with out=FOLDER")
    write_text(out / MARK, "")
    write_json(files.decision, decision)
    given = settings.model_dump(mode="json", exclude_unset=True, exclude={"uri"})
    found = report.Findings(fitted.arms, fitted.budget, decision_record(decision), fitted.budget_map, fitted.race)
    write_text(files.report, report.page(name, found, report.draw(found), report.origin_of(given)))
    return files.report


def fit_runs(source: Any, settings: FitSettings) -> Fit:
    table, unused = read_table(source, settings), Unused()
    fitted = fit_table(runs_in(table, settings, unused), settings, unused)
    return replace(fitted, report=_publish(fitted, settings, Path(table.name).name))
