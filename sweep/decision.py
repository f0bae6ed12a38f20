"""From finished trials to a threshold, and how sure that is."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from keepline.sweep import repetition
from keepline.sweep.arms import Arm
from keepline.sweep.budget import Budget
from keepline.sweep.evaluations import Evaluation
from keepline.sweep.evidence import Standing, keeps_most
from keepline.sweep.ladder import FIRST_SEEDS, Ladder, Rung
from keepline.sweep.quantities import percent
from keepline.sweep.statistics import ALPHA, Comparison
from keepline.sweep.suite import Suite, at_chance, compare, loss_of, unit_of, value_of
from keepline.sweep.trials import DECIDING_ROLES, Result
from keepline.trainers.shapes import nearest_shape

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
class NextRun:
    """The run that would settle the verdict, and the `sweep.flops` that would allow it."""

    arms: list[str]
    params: int
    tokens: int
    seeds: int
    flops: float

    @classmethod
    def on(cls, rung: Rung, arms: Sequence[str], seeds: int) -> "NextRun":
        distinct = list(dict.fromkeys(arms))
        return cls(distinct, rung.params, rung.tokens, seeds, len(distinct) * seeds * rung.flops)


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


def _arm_scores(standing: Standing, reference: str) -> dict[str, ArmScore]:
    comparison, scores = standing.comparison, {}
    for name, runs in comparison.scores.items():
        level = comparison.level(name)
        low, high = (_finite(level.value + sign * level.margin(ALPHA / 2)) for sign in (-1, 1))
        gain = Gain.between(comparison, name, reference if reference in comparison.scores else name)
        scores[name] = ArmScore(standing.arms[name], level.value, low, high, len(runs), standing.rung.params, gain)
    return scores


def _summary(evaluation: Evaluation, standing: Standing) -> EvalSummary:
    own = compare(standing.results, loss_of(evaluation))
    spread = float(np.std(list(own.means.values()), ddof=1)) if len(own.means) > 1 else 0.0
    return EvalSummary(
        name=evaluation.name,
        metric=evaluation.metric,
        unit=unit_of(evaluation),
        weight=standing.suite.weights[evaluation.name],
        at_chance=at_chance(evaluation, standing.results),
        winner=standing.pick_by(own, standing.scales and not evaluation.higher_is_better).id,
        tied=own.contenders,
        beats_pick=standing.pick.id not in own.contenders,
        signal=spread / own.noise if 1e-12 < own.noise < math.inf else None,
        means=compare(standing.results, lambda result: value_of(evaluation, result)).means,
    )


def _checks(results: Sequence[Result], standing: Standing) -> list[Check]:
    checks, raced, epochs = [], standing.comparison.scores, {name: arm.epochs for name, arm in standing.arms.items()}
    for role in ("control", "curriculum"):
        if extra := [result for result in results if result.trial.role == role and not result.diverged]:
            share = extra[0].trial.arm.share
            twin = min((arm for arm in standing.arms.values() if arm.rule.cut), key=lambda arm: abs(arm.share - share))
            twin = extra[0].trial.arm if role == "curriculum" else twin
            scores = {result.trial.seed: standing.score(result) for result in extra}
            both = Comparison({**raced, "": scores}, epochs | {"": twin.epochs})
            checks.append(Check(role, twin.id, Gain.between(both, twin.id, "")))
    rerun = compare([result for result in results if result.trial.role == "weight decay"], standing.score)
    if standing.pick.id in rerun.scores and len(rerun.scores) > 1:
        rival = min((name for name in rerun.means if name != standing.pick.id), key=lambda name: rerun.means[name])
        checks.append(Check("weight decay", standing.pick.id, Gain.between(rerun, standing.pick.id, rival), rival))
    return checks


def _confirmation_doubt(standing: Standing, reference: str) -> str | None:
    """A filter that won the race must also beat no filter on seeds that had no part in choosing it."""
    pick = standing.pick
    fresh = {
        result.trial.seed for result in standing.results if result.trial.role == "confirm" and result.trial.arm == pick
    }
    if pick.id == reference:
        return None
    if not fresh:
        return f"{pick.id} has not been confirmed on fresh seeds"
    held = standing.comparison.gain(pick.id, reference, fresh).value > 0
    return None if held else f"on fresh seeds {pick.id} did not beat {reference}"


def _ladder_doubts(top: Standing, lower: Standing, own_search: bool) -> list[str]:
    doubts = []
    common = set(top.comparison.scores) & set(lower.comparison.scores)
    standing_on_top = set(top.comparison.contenders)
    if standing_on_top <= common and not standing_on_top & set(lower.comparison.contenders):
        doubts.append(f"the winner is still moving with model size, from {lower.pick.id} to {top.pick.id}")
    for name, arm in lower.arms.items():
        if own_search and name not in top.arms and not lower.hopeless(arm):
            doubts.append(f"{name} was screened out under other evaluations; set sweep.search_again: true")
    return doubts


def _narrow_lead(top: Standing) -> tuple[Arm, str] | None:
    """A beaten arm that the real run may still prefer, and why."""
    if rival := repetition.narrowly_beaten(top):
        return rival, "its extra repeats may cost a larger model"
    if rival := top.may_overtake:
        return rival, "the step from a proxy to the real run can take back"
    return None


def decide(
    results: Sequence[Result],
    suite: Suite,
    ladder: Ladder,
    budget: Budget,
    objective: str = "causal",
    own_search: bool = True,
) -> Decision:
    """Runs from elsewhere are not `own_search`: they had no screening and no confirmation to check."""
    top = Standing.on_top(results, ladder, suite, objective)
    comparison, pick = top.comparison, top.pick
    measured = [top.arms[name] for name in comparison.scores]
    baseline = next((arm for arm in measured if not arm.rule.cut), keeps_most(measured))
    scores = _arm_scores(top, baseline.id)
    deciding = suite.deciding(top.results)

    doubts, notes = [], []
    if not deciding:
        doubts.append("every deciding evaluation is at chance level for models this small")
    if ladder.shortened:
        doubts.append("the allowance was too small to keep the real run's tokens per parameter")
    if diverged := sorted({result.trial.arm.id for result in top.results if result.diverged}):
        doubts.append(f"trials of {', '.join(diverged)} diverged and were left out")
    if own_search and (doubt := _confirmation_doubt(top, baseline.id)):
        doubts.append(doubt)
    if ladder.lower:
        lower = Standing.of(results, ladder.lower, suite)
        scores = _arm_scores(lower, baseline.id) | scores
        doubts += _ladder_doubts(top, lower, own_search) if suite.deciding(lower.results) else []
    contested = list(comparison.contenders)
    settling = ladder.next or ladder.top
    probes = [result for result in results if result.trial.role == "probe"]
    if top.scales and (rival := repetition.rival_at_scale(top, baseline, probes)):
        doubts.append(f"at the cost of repetition measured in published large runs, {rival.id} would win")
        contested.append(rival.id)
    elif top.scales and len(contested) == 1 and (narrow := _narrow_lead(top)):
        doubts.append(f"its lead over {narrow[0].id} is less than {narrow[1]}")
        contested.append(narrow[0].id)
        # A larger proxy with the same lead would meet the same doubt.
        settling = Rung(budget.params, budget.tokens, nearest_shape(budget.params))

    raced = list(
        {result.trial.arm.id: result.trial.arm for result in results if result.trial.role in DECIDING_ROLES}.values()
    )
    leader = top.arms[comparison.leader]
    if leader.family and not top.neighbours(leader, raced)[1] and baseline.id not in comparison.contenders:
        notes.append(
            f"The strictest threshold tried (keeping {percent(leader.share)}) leads, so a stricter one may be better."
        )
    if len(measured) == 1 and len(raced) == 1:
        doubts.append("there was no other arm to compare with")

    next_run = None
    if doubts:
        arms = [baseline.id, pick.id, *contested, *([lower.pick.id] if ladder.lower else [])]
        next_run = NextRun.on(settling, arms, 2 * FIRST_SEEDS)
    if pick != top.safest:
        doubts.append(f"{top.safest.id} keeps more and is probably worse, but is not ruled out")
        seeds = comparison.seeds_to_separate(comparison.contenders[0], top.safest.id)
        next_run = next_run or NextRun.on(ladder.top, comparison.contenders, seeds)
    return Decision(
        pick=pick,
        verdict="unresolved" if doubts else "clear" if len(comparison.contenders) == 1 else "tie",
        tied=comparison.contenders if len(comparison.contenders) > 1 else [],
        leader=leader.id,
        lead=Gain.between(comparison, leader.id, pick.id),
        gain=scores[pick.id].gain,
        reference=baseline.id,
        unit=suite.unit(top.results),
        decided_by=[one.name for one in deciding],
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
