"""How good was the pick? Train every candidate at the full budget, and compare it with simpler ways to choose."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from keepline.errors import InputError, TrialsFailed
from keepline.files import write_json
from keepline.filtering.scorers.ratio import Ratio
from keepline.quantities import short
from keepline.sweep.commands.outcome import Outcome, asked, conclude
from keepline.sweep.commands.run import run_study
from keepline.sweep.commands.session import Session
from keepline.sweep.config.settings import Config
from keepline.sweep.config.thresholds import Threshold
from keepline.sweep.evaluations.sets import weights_of
from keepline.sweep.execution.runner import StudyRunner
from keepline.sweep.forecasting.step import charged
from keepline.sweep.method.arms import Arm
from keepline.sweep.method.budget import SAFE_EPOCHS
from keepline.sweep.method.ladder import SAME_SIZE, Rung
from keepline.sweep.method.suite import Suite, compare
from keepline.sweep.method.trials import BACKTEST_SEEDS, Result, Trial, trials_of
from keepline.sweep.planning.candidates import Candidates
from keepline.sweep.planning.plan import Plan
from keepline.sweep.planning.targets import fair_targets
from keepline.sweep.study.basis import SEARCH
from keepline.sweep.study.tabular import frame, trial_rows, write_csv
from keepline.trainers.shapes import GRID, nearest_shape

if TYPE_CHECKING:
    import pandas as pd

COPIED_THRESHOLD = 0.25  # cited: Geiping and Goldstein 2023


@dataclass(frozen=True)
class Rival:
    """`regret` is how much worse than the best candidate its pick scored at the full budget. The error is paired."""

    method: str
    pick: str
    regret: float
    standard_error: float | None
    flops: float


@dataclass(frozen=True)
class Backtest:
    outcome: Outcome
    unit: str
    best: str
    scores: dict[str, float]
    rivals: list[Rival]
    brute_force_flops: float
    results: Sequence[Result]

    @property
    def table(self) -> pd.DataFrame:
        return frame(list(map(asdict, self.rivals)))

    def to_json(self) -> dict[str, Any]:
        about = {name: getattr(self, name) for name in ("unit", "best", "scores", "brute_force_flops")}
        return about | {"methods": list(map(asdict, self.rivals))}


def _copied(config: Config, candidates: Candidates, arms: Sequence[Arm]) -> Arm | None:
    """The arm at the paper's threshold, which means nothing for another scorer or a per-source cut."""
    if not isinstance(config.filter.score, Ratio) or config.filter.per_source or candidates.tally.scored.own_scorers:
        return None
    (arm,) = candidates.measure([candidates.candidate(config.filter, Threshold(COPIED_THRESHOLD), arms[0].rule.dedup)])
    same = (other for other in arms if (other.documents, other.unique_tokens) == (arm.documents, arm.unique_tokens))
    return next(same, None if arm.skipped else arm)


def _outcome(session: Session, plan: Plan, candidates: Candidates) -> Outcome:
    """The study's own decision, which stays as it is. Only a study without one is run."""
    config, sweep = session.config, plan.answers.last_sweep
    if not (sweep and plan.answers.last_decision and config.eval and plan.outline):
        return run_study(session)
    plan.answers.require((*SEARCH, "target"))
    judged = [one for one in plan.evaluations if one.key in sweep.evaluations]
    evaluations, notes = fair_targets(session.workspace, judged, plan.scored, sweep.removed)
    runner = session.runner(candidates, evaluations, 0)
    question, about_runs = asked(config, plan, evaluations)
    plan = replace(plan, all_arms=candidates.joined(plan.all_arms, sweep.arms))
    return conclude(config, plan, runner.train(sweep.trials, sweep.keys), question, about_runs + notes)


def _judge(
    outcome: Outcome, suite: Suite, short_runs: Sequence[Result], full: Sequence[Result], copied: Arm | None
) -> Backtest:
    if any(result.diverged for result in full):
        raise TrialsFailed("trials diverged at the full budget, so there is no truth to compare with; see backtest.csv")
    truth, arms = compare(full, suite.score(full)), [result.trial.arm for result in short_runs]
    strictest = min([arm for arm in arms if arm.epochs <= SAFE_EPOCHS] or arms[:1], key=lambda arm: arm.unique_tokens)
    score, cost = suite.score(short_runs), len(arms) * short_runs[0].trial.rung.flops

    def with_repeats(one: Result) -> float:
        trial, arm = one.trial, one.trial.arm
        return charged(score(one), *((trial.repeats, arm.repeats) if arm.parts else (one.epochs, arm.epochs)))

    picks = [
        ("keepline", outcome.decision.pick.id, outcome.decision.flops_spent),
        ("no filter", arms[0].id, 0.0),
        *([(f"copied {COPIED_THRESHOLD}", copied.id, 0.0)] if copied else []),
        (f"strictest within {SAFE_EPOCHS} epochs", strictest.id, 0.0),
        ("short ablation on the whole pool", compare(short_runs, score).leader, cost),
        ("short ablation charged for its repeats", compare(short_runs, with_repeats).leader, cost),
    ]
    rivals = []
    for method, pick, cost in picks:
        regret = truth.gain(truth.leader, pick)
        rivals.append(Rival(method, pick, regret.value, regret.error if regret.degrees_of_freedom else None, cost))
    brute_force = sum(result.trial.rung.flops for result in full)
    return Backtest(outcome, suite.unit(full), truth.leader, truth.means, rivals, brute_force, full)


def _short_run(runner: StudyRunner, arm: Arm, rung: Rung) -> Trial:
    """The usual short ablation: the arm's whole pool, repeated only if even the short run exhausts it."""
    if arm.parts:
        return Trial(
            arm,
            rung,
            0,
            "whole pool",
            arm.epochs * max(rung.tokens * one.share / one.sample_tokens / one.epochs for one in arm.parts),
        )
    once = Trial(arm, rung, 0, "whole pool", 1.0)
    return replace(once, epochs=max(1.0, rung.tokens / runner.available_tokens(once)))


def backtest_study(session: Session) -> Backtest:
    config, budget, files = session.config, session.config.budget.resolve(), session.study.files
    if budget.params > SAME_SIZE * GRID[-1].params:
        largest = short(GRID[-1].params)
        raise InputError(f"a backtest trains at the full budget, and the largest model has {largest} parameters")
    plan, candidates = session.plan()
    outcome = _outcome(session, plan, candidates)
    assert outcome.plan.outline
    top = outcome.plan.outline.ladder.top
    real = Rung.of(nearest_shape(budget.params, plan.shapes), budget.tokens, config.trainer.recipe)
    arms = [arm for arm in outcome.plan.all_arms if not arm.skipped]
    copied = _copied(config, candidates, arms)
    seeds = range(BACKTEST_SEEDS, BACKTEST_SEEDS + (config.sweep.backtest_seeds or config.sweep.seeds))
    trials = trials_of([*arms, copied] if copied and copied not in arms else arms, real, seeds, "backtest")

    runner = session.runner(candidates, outcome.evaluations, len(trials) * real.flops + len(arms) * top.flops)
    short_runs = runner.train([_short_run(runner, arm, top) for arm in arms])
    full = runner.train(trials)
    runner.clear_staged()
    write_csv(files.backtest_trials, trial_rows([*short_runs, *full], outcome.evaluations))
    backtest = _judge(outcome, Suite(outcome.evaluations, weights_of(config.eval)), short_runs, full, copied)
    write_json(files.backtest, backtest.to_json())
    return backtest
