"""From finished trials to a threshold for the real run, and how sure that is."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import mode
from typing import Any, Literal

import numpy as np

from keepline.quantities import percent, short
from keepline.sweep.forecasting.forecast import DOUBLING, Forecast, Limit, Question, level_of
from keepline.sweep.forecasting.outlook import NextRun, next_run
from keepline.sweep.forecasting.search import neighbours
from keepline.sweep.forecasting.step import LONGEST_CALIBRATED, UNCALIBRATED, distance, loss_left
from keepline.sweep.forecasting.trajectory import Trajectory, trajectory
from keepline.sweep.method.arms import Arm
from keepline.sweep.method.ladder import Rung
from keepline.sweep.method.statistics import ALPHA, Comparison
from keepline.sweep.method.suite import Evaluation, at_chance, compare, loss_of, unit_of, value_of
from keepline.sweep.method.trials import DECIDING_ROLES, Result, flops_of

Verdict = Literal["clear", "tie", "unresolved"]
LIMITS: dict[Limit, str] = {
    "seeds": "the luck of random seeds and evaluation items hides which cut is best",
    "scale": "the best cut may change between the test models and the real run",
    "repetition": "it is not known well enough what repeated text will cost the real run",
}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


@dataclass(frozen=True)
class Gain:
    """How much lower one score is than another, with a 95% interval if noise could be measured."""

    value: float
    low: float | None
    high: float | None

    @classmethod
    def between(cls, comparison: Comparison, arm: str, over: str) -> Gain:
        low, high = comparison.interval(arm, over) if arm != over else (0.0, 0.0)
        return cls(comparison.gain(arm, over).value, _finite(low), _finite(high))


@dataclass(frozen=True)
class ArmScore:
    """`score` and `proxy_gain` are what proxies of `params` measured: the nearest to the real run that the arm had.

    `gain` is the forecast for the real run, and `relative_gain` the same as a share of its loss. An arm is not
    `allowed` if it is forecast to lose more than an evaluation's `max_loss`.
    """

    arm: Arm
    score: float
    low: float | None
    high: float | None
    seeds: int
    params: int
    gain: Gain
    relative_gain: Gain
    proxy_gain: Gain
    allowed: bool

    @property
    def was_compared(self) -> bool:
        """Whether it ever ran beside the reference. Runs made elsewhere may link the two only through a third arm."""
        return self.proxy_gain != Gain(0.0, None, None)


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
    """`gain` is forecast for the real run, in `unit`. `regret_bound` and `tolerance` are shares of its loss.

    `beyond` is the real run's FLOPs over those of the proxies of `rung`. `doubts` say why a verdict is unresolved.
    `leader` has the best mean on that rung, and `lead` is what it gained there over the pick. `trajectory` is that
    of the pick, or of the best filter if the pick is to have none.
    """

    pick: Arm
    verdict: Verdict
    tied: list[str]
    leader: str
    lead: Gain
    gain: Gain
    relative_gain: Gain
    proxy_gain: Gain
    regret_bound: float
    tolerance: float
    safe_shares: tuple[float, float]
    limited_by: Limit | None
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
    trajectory: Trajectory | None = None

    @property
    def threshold(self) -> float | None:
        return self.pick.threshold

    def compared(self, results: Sequence[Result]) -> list[Result]:
        """The trials that show it best: those of the size at which most cuts were compared with the reference."""
        params = mode(one.params for one in self.arms)
        rung = max((one.trial.rung for one in results), key=lambda own: (own.params == params, own == self.rung))
        finished = [one for one in results if one.trial.rung == rung and not one.diverged]
        return [one for one in finished if one.trial.role in DECIDING_ROLES] or finished

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        del fields["pick"]
        arms = [score.arm.header() | asdict(score) | {"arm": score.arm.id} for score in self.arms]
        kept: dict[str, Any] = {
            "share": self.pick.share,
            "epochs": self.pick.epochs,
            "unique_tokens": self.pick.unique_tokens,
        }
        kept |= {name: value for name, value in asdict(self.pick).items() if name in ("plan", "sources")}
        return self.pick.header() | kept | fields | {"arms": arms}


def _in_units(forecast: Forecast, level: float) -> list[Gain]:
    """The real run's loss lies between the proxies' and what scaling usually leaves of it. Intervals allow for both."""
    gains, widest = [], np.zeros(len(forecast.arms))
    for steps, ends in forecast.intervals_on_the_way:
        both = -level * np.concatenate([ends, ends * loss_left(steps)])
        low, high = both.min(axis=0), both.max(axis=0)
        widest = np.maximum(widest, high - low)
    values = -level * loss_left(forecast.steps) * forecast.expected
    for value, middle, width in zip(values, (low + high) / 2, widest, strict=True):
        gains.append(Gain(float(value) + 0.0, float(middle - width / 2) + 0.0, float(middle + width / 2) + 0.0))
    return gains


def _raced(results: Sequence[Result]) -> list[Result]:
    """Those at the real run's repeats, or failing that each arm's nearest to them."""

    def apart(result: Result) -> tuple[bool, float]:
        return result.trial.role not in DECIDING_ROLES, abs(math.log(result.trial.repeats / result.trial.arm.repeats))

    nearest = {result.trial.arm.id: apart(result) for result in sorted(results, key=apart, reverse=True)}
    return [one for one in results if one.trial.role in DECIDING_ROLES or apart(one) == nearest[one.trial.arm.id]]


def _arm_scores(forecast: Forecast, rungs: Sequence[Sequence[Result]], question: Question) -> list[ArmScore]:
    judging, reference = question.suite.judging(rungs[0]), forecast.reference.id
    scorers = [question.suite.score(own, judging) for own in rungs]
    measured = [(own[0].trial.rung, compare(own, score)) for own, score in zip(rungs, scorers, strict=True)]
    gains, scores = _in_units(forecast, level_of(rungs[0], list(map(scorers[0], rungs[0])))), []
    for index, arm in enumerate(forecast.arms):
        own = [(rung, one) for rung, one in measured if arm.id in one.scores]
        rung, comparison = next((pair for pair in own if reference in pair[1].scores), own[0])
        level = comparison.level(arm.id)
        low, high = (_finite(level.value + sign * level.margin(ALPHA / 2)) for sign in (-1, 1))
        proxy = Gain.between(comparison, arm.id, reference) if reference in comparison.scores else Gain(0.0, None, None)
        relative = Gain(*(0.0 - float(loss) for loss in (forecast.expected[index], *forecast.intervals[::-1, index])))
        seeds, allowed = len(comparison.scores[arm.id]), index in forecast.allowed
        scores.append(ArmScore(arm, level.value, low, high, seeds, rung.params, gains[index], relative, proxy, allowed))
    return scores


def _contenders(forecast: Forecast) -> list[str]:
    """The pick, and the arms that may well beat it."""
    return [forecast.pick.id, *(name for name, threat in forecast.rivals.items() if threat > 0)]


def _summary(
    evaluation: Evaluation, results: Sequence[Result], rungs: Sequence[Sequence[Result]], question: Question, pick: Arm
) -> EvalSummary:
    top, fullest = rungs[0], max(rungs, key=len)
    own, forecast = compare(fullest, loss_of(evaluation)), question.forecast(results, evaluation)
    spread = float(np.std(list(own.means.values()), ddof=1)) if len(own.means) > 1 else 0.0
    behind = forecast.draws[:, forecast.arms.index(pick)] - forecast.draws[:, forecast.arms.index(forecast.pick)]
    return EvalSummary(
        name=evaluation.name,
        metric=evaluation.metric,
        unit=unit_of(evaluation),
        weight=question.suite.weights[evaluation.name],
        at_chance=at_chance(evaluation, top),
        winner=forecast.pick.id,
        tied=_contenders(forecast),
        beats_pick=bool(np.quantile(behind, 0.2) > 0),
        signal=spread / own.noise if 1e-12 < own.noise < math.inf else None,
        means=compare(top, lambda result: value_of(evaluation, result)).means,
    )


def _checks(results: Sequence[Result], question: Question, pick: Arm) -> list[Check]:
    finished = [result for result in results if result.trial.rung == question.ladder.top and not result.diverged]
    if not (raced := [result for result in finished if result.trial.role in DECIDING_ROLES]):
        return []
    checks, score, arms = [], question.suite.score(raced), {result.trial.arm.id: result.trial.arm for result in raced}
    filters, epochs = [arm for arm in arms.values() if arm.rule.cut], {name: arm.epochs for name, arm in arms.items()}
    for role in ("control", "curriculum"):
        if filters and (extra := [result for result in finished if result.trial.role == role]):
            own = extra[0].trial.arm
            twin = min(filters, key=lambda arm: (arm.id != own.id, abs(arm.share - own.share), arm != pick))
            scores = {result.trial.seed: score(result) for result in extra}
            both = Comparison({**compare(raced, score).scores, "": scores}, epochs | {"": twin.epochs})
            checks.append(Check(role, twin.id, Gain.between(both, twin.id, "")))
    rerun = compare([result for result in finished if result.trial.role == "weight decay"], score)
    if pick.id in rerun.scores and len(rerun.scores) > 1:
        rival = min((name for name in rerun.means if name != pick.id), key=lambda name: rerun.means[name])
        checks.append(Check("weight decay", pick.id, Gain.between(rerun, pick.id, rival), rival))
    return checks


def _doubts(forecast: Forecast, results: Sequence[Result], deciding: bool) -> dict[str, Limit]:
    """What stands in the way of a verdict, each with the limit that it comes from."""
    doubts: dict[str, Limit] = {}
    if not deciding:
        doubts["models this small do no better than guessing on every deciding evaluation"] = "scale"
    lost = {one.trial.arm.id for one in results if one.diverged and one.trial.role in DECIDING_ROLES}
    if lost:
        doubts[f"trials of {', '.join(sorted(lost))} diverged and were left out"] = "seeds"
    if len(forecast.arms) == 1:
        doubts["there was no other cut to compare with"] = "seeds"
    if forecast.regret_bound > forecast.tolerance:
        doubts[LIMITS[forecast.limit]] = forecast.limit
    if not forecast.posterior.design.noise_is_measured:
        doubts["no comparison was run twice, so the noise of seeds is assumed and not measured"] = "seeds"
    return doubts


def _notes(forecast: Forecast) -> list[str]:
    pick, notes = forecast.pick, []
    if forecast.flops / forecast.posterior.design.anchor > LONGEST_CALIBRATED:
        notes.append(
            f"The step up to the real run is longer than any that the forecast was checked on "
            f"({short(LONGEST_CALIBRATED)} times the compute), so its interval is an extrapolation."
        )
    if not forecast.evidence.step.drift and forecast.steps:
        notes.append(
            "The forecast has not been calibrated for accuracies, masked LM or test models with other tokens per "
            f"parameter, so the step up in size is taken as {UNCALIBRATED:g} times as uncertain."
        )
    if pick.family and not neighbours(pick, forecast.arms)[1]:
        notes.append(f"No threshold stricter than the pick's ({percent(pick.share)}) was tried; one may be better.")
    return notes


def decide(results: Sequence[Result], question: Question) -> Decision:
    forecast, suite = question.forecast(results), question.suite
    rungs = [_raced(own) for own in question.rungs(results).values()]
    pick, top, rung = forecast.pick, rungs[0], rungs[0][0].trial.rung
    scores, comparison = _arm_scores(forecast, rungs, question), compare(top, suite.score(top))
    own, leader = scores[forecast.arms.index(pick)], comparison.leader
    doubts, bound = _doubts(forecast, results, bool(suite.deciding(top))), forecast.regret_bound
    tied = list(dict.fromkeys([*_contenders(forecast), *list(forecast.rivals)[:1]])) if bound else []
    filters = [one for one in scores if one.arm != forecast.reference]
    shown = max(filters, key=lambda one: (one.arm == pick, one.allowed, one.gain.value), default=None)
    return Decision(
        pick=pick,
        verdict="unresolved" if doubts else "tie" if tied else "clear",
        tied=tied,
        leader=leader,
        lead=Gain.between(comparison, leader, pick.id) if pick.id in comparison.scores else Gain(0.0, None, None),
        gain=own.gain,
        relative_gain=own.relative_gain,
        proxy_gain=own.proxy_gain,
        regret_bound=bound,
        tolerance=question.tolerance,
        safe_shares=forecast.safe_shares,
        limited_by=next(iter(doubts.values()), None),
        reference=forecast.reference.id,
        unit=suite.unit(top),
        decided_by=[one.name for one in suite.deciding(top)],
        arms=scores,
        rung=rung,
        beyond=question.budget.flops / rung.flops,
        is_real=abs(distance(question.flops, rung.flops)) <= DOUBLING / 2,
        flops_spent=flops_of([result.trial for result in results], question.branches),
        evaluations=[_summary(evaluation, results, rungs, question, pick) for evaluation in suite.evaluations],
        checks=_checks(results, question, pick),
        doubts=list(doubts),
        notes=_notes(forecast),
        diverged=sum(result.diverged for result in results),
        next_run=next_run(forecast, rung, question.budget) if doubts and suite.deciding(top) else None,
        trajectory=trajectory(forecast, shown.arm) if shown else None,
    )
