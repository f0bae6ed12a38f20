"""How good was the pick? Train every candidate at the full budget, and compare it with four simpler ways to choose."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from keepline.errors import InputError, TrialsFailed
from keepline.files import write_json
from keepline.filtering.scorers import Ratio
from keepline.quantities import short
from keepline.sweep.commands.run import Outcome, Session, conclude, run_study
from keepline.sweep.config.thresholds import Threshold
from keepline.sweep.evaluations.sets import weights_of
from keepline.sweep.execution.progress import Progress
from keepline.sweep.execution.runner import StudyRunner
from keepline.sweep.method.arms import Arm
from keepline.sweep.method.ladder import SAME_SIZE, Rung
from keepline.sweep.method.suite import Suite, compare
from keepline.sweep.method.trials import BACKTEST_SEEDS, Result, trials_of
from keepline.sweep.planning.plan import make_plan
from keepline.sweep.planning.targets import fair_targets
from keepline.sweep.study.basis import DECISION
from keepline.sweep.study.tabular import frame, trial_rows, write_csv
from keepline.trainers.shapes import GRID, nearest_shape

if TYPE_CHECKING:
    import pandas as pd

COPIED_THRESHOLD = 0.25  # cited: Geiping and Goldstein 2023
SAFE_EPOCHS = 4  # cited: Muennighoff et al. 2023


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
    def table(self) -> "pd.DataFrame":
        return frame(list(map(asdict, self.rivals)))


def _copied(outcome: Outcome, arms: Sequence[Arm]) -> Arm | None:
    """The arm at the paper's threshold, which means nothing for another scorer or a per-source cut."""
    plan, settings = outcome.plan, outcome.plan.config.filter
    if not isinstance(settings.score, Ratio) or settings.per_source:
        return None
    name, rule = plan.candidates.rule(settings, Threshold(COPIED_THRESHOLD), plan.scored.base.dedup)
    (arm,) = plan.candidates.measure({name: rule})
    same = (other for other in arms if (other.documents, other.unique_tokens) == (arm.documents, arm.unique_tokens))
    return next(same, None if arm.skipped else arm)


def _outcome(session: Session) -> Outcome:
    """The study's own decision, which stays as it is. Only a study without one is run."""
    plan = make_plan(session.config, session.study, session.workers)
    if not plan.answers.last_decision:
        return run_study(session)
    if (change := plan.answers.change((*DECISION, "search"))) or not plan.evaluations:
        raise InputError(
            f"the decision in {session.study.out} is for another {change or 'evaluation'}; "
            "give the settings that `run` had, or run it again"
        )
    assert plan.ladder and (sweep := plan.answers.last_sweep)
    judged = [one for one in plan.evaluations if one.key in sweep.evaluations]
    evaluations, notes = fair_targets(judged, plan.scored, sweep.removed)
    results = StudyRunner(plan, evaluations, session.launcher, Progress(0)).train(sweep.trials, sweep.keys)
    return conclude(plan, plan.ladder, results, Suite(evaluations, weights_of(session.config.eval)), notes)


def backtest_study(session: Session) -> Backtest:
    config = session.config
    if config.budget.resolve().params > SAME_SIZE * GRID[-1].params:
        raise InputError(
            f"a backtest trains at the full budget, and the largest model has {short(GRID[-1].params)} parameters"
        )
    outcome = _outcome(session)
    plan, evaluations, top = outcome.plan, outcome.evaluations, outcome.decision.rung
    real = Rung.of(nearest_shape(plan.budget.params, plan.shapes), plan.budget.tokens, config.trainer.recipe)
    candidates = [arm for arm in plan.all_arms if not arm.skipped]
    copied = _copied(outcome, candidates)
    arms = [*candidates, copied] if copied and copied not in candidates else candidates

    seeds = range(BACKTEST_SEEDS, BACKTEST_SEEDS + (config.sweep.backtest_seeds or config.sweep.seeds))
    full = trials_of(arms, real, seeds, "backtest")
    progress = Progress(len(full) * real.flops + len(candidates) * top.flops)
    runner = StudyRunner(plan, evaluations, session.launcher, progress)
    # The usual short ablation: each arm's whole pool, repeated only if even the short run exhausts it.
    unmatched = [
        trials_of([arm], top, [0], "whole pool", epochs=top.tokens / runner.available_tokens(arm, top))[0]
        for arm in candidates
    ]
    short_runs = runner.train([replace(trial, epochs=max(1.0, trial.epochs)) for trial in unmatched])
    results = runner.train(full)
    runner.clear_staged()
    write_csv(session.study.out / "backtest.csv", trial_rows([*short_runs, *results], evaluations))
    if any(result.diverged for result in results):
        raise TrialsFailed("trials diverged at the full budget, so there is no truth to compare with; see backtest.csv")

    suite = Suite(evaluations, weights_of(config.eval))
    truth = compare(results, suite.score(results))
    within = [arm for arm in candidates if arm.epochs <= SAFE_EPOCHS] or candidates[:1]
    picks = [
        ("keepline", outcome.decision.pick.id, outcome.decision.flops_spent),
        ("no filter", candidates[0].id, 0.0),
        *([(f"copied {COPIED_THRESHOLD}", copied.id, 0.0)] if copied else []),
        (f"strictest within {SAFE_EPOCHS} epochs", min(within, key=lambda arm: arm.unique_tokens).id, 0.0),
        (
            "short ablation on the whole pool",
            compare(short_runs, suite.score(short_runs)).leader,
            len(short_runs) * top.flops,
        ),
    ]
    rivals = []
    for method, pick, cost in picks:
        regret = truth.gain(truth.leader, pick)
        rivals.append(Rival(method, pick, regret.value, regret.error if regret.degrees_of_freedom else None, cost))
    backtest = Backtest(
        outcome, suite.unit(results), truth.leader, truth.means, rivals, len(full) * real.flops, results
    )
    written = {
        "unit": backtest.unit,
        "best": backtest.best,
        "scores": backtest.scores,
        "brute_force_flops": backtest.brute_force_flops,
    }
    write_json(session.study.out / "backtest.json", written | {"methods": list(map(asdict, rivals))})
    return backtest
