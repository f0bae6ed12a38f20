"""From a sweep's results to its decision, its budget map and the record that the study keeps."""

import posixpath
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from keepline.errors import redact
from keepline.sweep.config.settings import Config
from keepline.sweep.forecasting.budget_map import BudgetMap, fit_map
from keepline.sweep.forecasting.decision import Decision, decide
from keepline.sweep.forecasting.forecast import Question
from keepline.sweep.history.results import joined_results
from keepline.sweep.method.suite import Evaluation, Suite
from keepline.sweep.method.trials import Result
from keepline.sweep.planning.plan import Plan, question_of
from keepline.sweep.reporting.report import origin_of
from keepline.sweep.reporting.sentences import answer, remarks
from keepline.sweep.study.records import Answers, RaceRun, SweepRecord
from keepline.sweep.study.store import Study
from keepline.sweep.study.tabular import frame, trial_rows

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Outcome:
    """`threshold` is None when no filter wins, and for a band or per-source cut, which `decision.pick` describes."""

    plan: Plan
    decision: Decision
    results: Sequence[Result]
    evaluations: Sequence[Evaluation]
    budget_map: BudgetMap | None
    answer: list[str]
    remarks: list[str]

    @property
    def summary(self) -> list[str]:
        return self.answer + self.remarks

    @property
    def threshold(self) -> float | None:
        return self.decision.threshold

    @property
    def verdict(self) -> str:
        return self.decision.verdict

    @property
    def arms(self) -> pd.DataFrame:
        columns = ["id", "threshold", "score", "low", "high", "seeds", "params"]
        arms = self.decision.to_json()["arms"]
        gains = ("gain", "proxy_gain")
        return frame(
            [{name: arm.get(name) for name in columns} | {name: arm[name]["value"] for name in gains} for arm in arms]
        )

    @property
    def trials(self) -> pd.DataFrame:
        return frame(trial_rows(self.results, self.evaluations))


def asked(config: Config, plan: Plan, evaluations: Sequence[Evaluation]) -> tuple[Question, list[str]]:
    """The study's question, with the runs made elsewhere that its config names, and what there is to say of them."""
    assert plan.outline
    question = question_of(config, evaluations, plan.outline.ladder)
    if not config.runs:
        return question, []
    deciding = [one for one in evaluations if question.suite.weights[one.name]]
    joined, notes = joined_results(config.runs, [arm for arm in plan.all_arms if not arm.skipped], deciding)
    return replace(question, joined=joined), notes


def conclude(
    config: Config, plan: Plan, results: Sequence[Result], question: Question, notes: Sequence[str]
) -> Outcome:
    decision, budget_map, suite = decide(results, question), fit_map(results, question), question.suite
    notes = list(notes)
    if count := plan.counts["overlap"]:
        notes.append(f"{count:,} documents overlap an evaluation and are kept out of training.")
    if config.sweep.map and not budget_map:
        notes.append("No compute was left to forecast other budgets; raise sweep.flops for that.")
    files = {name: posixpath.basename(redact(one.path[0])) for name, one in config.eval.items() if one.path}
    said = answer(decision, plan.budget, files), remarks(decision) + notes
    return Outcome(plan, replace(decision, notes=decision.notes + notes), results, suite.evaluations, budget_map, *said)


def race_of(results: Sequence[Result], decision: Decision, suite: Suite) -> list[RaceRun]:
    score = suite.score(top := decision.compared(results))
    return [
        RaceRun(one.trial.arm.id, one.trial.seed, score(one), one.curve, one.unique_tokens, one.trial.rung.params)
        for one in top
    ]


def record(config: Config, study: Study, outcome: Outcome, suite: Suite, removed: Sequence[str]) -> Answers:
    plan, results, decision = outcome.plan, outcome.results, outcome.decision
    race, basis = race_of(results, decision, suite), plan.answers.now
    trials, keys = [one.trial for one in results], [one.key for one in results]
    sweep = SweepRecord(
        basis, [one.key for one in plan.evaluations], removed, trials, keys, race, origin_of(config.given)
    )
    about = {"question": basis.question, "budget": asdict(plan.budget), "summary": outcome.summary}
    fitted = outcome.budget_map
    budget_map = {"target": decision.decided_by, "unit": decision.unit} | fitted.to_json() if fitted else None
    return study.end_sweep(sweep, decision.to_json() | about, budget_map)
