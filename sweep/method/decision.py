"""From finished trials to a threshold, and how sure that is."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from keepline.quantities import percent
from keepline.sweep.method.arms import Arm, keeps_most
from keepline.sweep.method.budget import Budget
from keepline.sweep.method.caveats import NextRun, find_doubts
from keepline.sweep.method.ladder import Ladder, Rung
from keepline.sweep.method.leaderboard import Leaderboard
from keepline.sweep.method.statistics import ALPHA, Comparison
from keepline.sweep.method.suite import Evaluation, Suite, at_chance, compare, loss_of, unit_of, value_of
from keepline.sweep.method.trials import DECIDING_ROLES, Result

Verdict = Literal["clear", "tie", "unresolved"]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


@dataclass(frozen=True)
class Gain:
    """How much lower one score is than another, with a 95% interval if noise could be measured."""

    value: float
    low: float | None
    high: float | None

    @classmethod
    def between(cls, comparison: Comparison, arm: str, over: str) -> "Gain":
        low, high = comparison.interval(arm, over) if arm != over else (0.0, 0.0)
        return cls(comparison.gain(arm, over).value, _finite(low), _finite(high))


@dataclass(frozen=True)
class ArmScore:
    """`params` is the model that the score is from: a screened-out arm has the lower rung's."""

    arm: Arm
    score: float
    low: float | None
    high: float | None
    seeds: int
    params: int
    gain: Gain


@dataclass(frozen=True)
class EvalSummary:
    """`signal` is the spread of the arms' means over the noise of one trial."""

    name: str
    metric: str
    unit: str
    weight: float
    at_chance: bool
    winner: str
    tied: list[str]
    beats_pick: bool
    signal: float | None
    means: dict[str, float]


@dataclass(frozen=True)
class Check:
    """An extra question about `arm`. A positive gain means that `arm`, as raced, did better."""

    kind: str
    arm: str
    gain: Gain
    rival: str | None = None


@dataclass(frozen=True)
class Decision:
    """`beyond` is the real run's FLOPs over those of the largest proxy. `doubts` say why a verdict is unresolved.

    `leader` has the best mean, and `lead` is its gain over the pick, to which a tie may have gone.
    """

    pick: Arm
    verdict: Verdict
    tied: list[str]
    leader: str
    lead: Gain
    gain: Gain
    reference: str
    unit: str
    decided_by: list[str]
    arms: list[ArmScore]
    rung: Rung
    beyond: float
    is_real: bool
    flops_spent: float
    evaluations: list[EvalSummary]
    checks: list[Check] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    diverged: int = 0
    next_run: NextRun | None = None

    @property
    def threshold(self) -> float | None:
        return self.pick.threshold

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        del fields["pick"]
        arms = [score.arm.header() | asdict(score) | {"arm": score.arm.id} for score in self.arms]
        kept = {"share": self.pick.share, "epochs": self.pick.epochs, "unique_tokens": self.pick.unique_tokens}
        return self.pick.header() | kept | fields | {"arms": arms}


def _arm_scores(board: Leaderboard, reference: str) -> dict[str, ArmScore]:
    comparison, scores = board.comparison, {}
    for name, runs in comparison.scores.items():
        level = comparison.level(name)
        low, high = (_finite(level.value + sign * level.margin(ALPHA / 2)) for sign in (-1, 1))
        gain = Gain.between(comparison, name, reference if reference in comparison.scores else name)
        scores[name] = ArmScore(board.arms[name], level.value, low, high, len(runs), board.rung.params, gain)
    return scores


def _summary(evaluation: Evaluation, board: Leaderboard) -> EvalSummary:
    own = compare(board.results, loss_of(evaluation))
    spread = float(np.std(list(own.means.values()), ddof=1)) if len(own.means) > 1 else 0.0
    return EvalSummary(
        name=evaluation.name,
        metric=evaluation.metric,
        unit=unit_of(evaluation),
        weight=board.suite.weights[evaluation.name],
        at_chance=at_chance(evaluation, board.results),
        winner=board.pick_by(own, board.scales and not evaluation.higher_is_better).id,
        tied=own.contenders,
        beats_pick=board.pick.id not in own.contenders,
        signal=spread / own.noise if 1e-12 < own.noise < math.inf else None,
        means=compare(board.results, lambda result: value_of(evaluation, result)).means,
    )


def _checks(results: Sequence[Result], board: Leaderboard) -> list[Check]:
    checks, raced, epochs = [], board.comparison.scores, {name: arm.epochs for name, arm in board.arms.items()}
    for role in ("control", "curriculum"):
        if extra := [result for result in results if result.trial.role == role and not result.diverged]:
            share = extra[0].trial.arm.share
            twin = min((arm for arm in board.arms.values() if arm.rule.cut), key=lambda arm: abs(arm.share - share))
            twin = extra[0].trial.arm if role == "curriculum" else twin
            scores = {result.trial.seed: board.score(result) for result in extra}
            both = Comparison({**raced, "": scores}, epochs | {"": twin.epochs})
            checks.append(Check(role, twin.id, Gain.between(both, twin.id, "")))
    rerun = compare([result for result in results if result.trial.role == "weight decay"], board.score)
    if board.pick.id in rerun.scores and len(rerun.scores) > 1:
        rival = min((name for name in rerun.means if name != board.pick.id), key=lambda name: rerun.means[name])
        checks.append(Check("weight decay", board.pick.id, Gain.between(rerun, board.pick.id, rival), rival))
    return checks


def decide(
    results: Sequence[Result],
    suite: Suite,
    ladder: Ladder,
    budget: Budget,
    objective: str = "causal",
    own_search: bool = True,
) -> Decision:
    """Runs from elsewhere are not `own_search`: they had no screening and no confirmation to check."""
    top = Leaderboard.on_top(results, ladder, suite, objective)
    comparison, pick = top.comparison, top.pick
    measured = [top.arms[name] for name in comparison.scores]
    baseline = next((arm for arm in measured if not arm.rule.cut), keeps_most(measured))
    scores = _arm_scores(top, baseline.id)
    lower = Leaderboard.of(results, ladder.lower, suite) if ladder.lower else None
    if lower:
        scores = _arm_scores(lower, baseline.id) | scores
    doubts, next_run = find_doubts(results, top, lower, baseline, ladder, budget, own_search)

    raced = [result.trial.arm for result in results if result.trial.role in DECIDING_ROLES]
    leader, notes = top.arms[comparison.leader], []
    if leader.family and not top.neighbours(leader, raced)[1] and baseline.id not in comparison.contenders:
        notes.append(
            f"The strictest threshold tried (keeping {percent(leader.share)}) leads, so a stricter one may be better."
        )
    return Decision(
        pick=pick,
        verdict="unresolved" if doubts else "clear" if len(comparison.contenders) == 1 else "tie",
        tied=comparison.contenders if len(comparison.contenders) > 1 else [],
        leader=leader.id,
        lead=Gain.between(comparison, leader.id, pick.id),
        gain=scores[pick.id].gain,
        reference=baseline.id,
        unit=suite.unit(top.results),
        decided_by=[one.name for one in suite.deciding(top.results)],
        arms=sorted(scores.values(), key=lambda score: -score.arm.unique_tokens),
        rung=ladder.top,
        beyond=budget.flops / ladder.top.flops,
        is_real=ladder.is_real,
        flops_spent=sum(result.trial.rung.flops for result in results),
        evaluations=[_summary(evaluation, top) for evaluation in suite.evaluations],
        checks=_checks(results, top),
        doubts=doubts,
        notes=notes,
        diverged=sum(result.diverged for result in results),
        next_run=next_run,
    )
