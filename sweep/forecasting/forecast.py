"""The real run's loss for every arm, as one joint distribution. Every answer that keepline gives is read from it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Literal

import numpy as np

from keepline.errors import TrialsFailed
from keepline.sweep.forecasting.posterior import Design, Posterior, Reading, normals
from keepline.sweep.forecasting.step import (
    CALIBRATED,
    REPEAT_MEMORY,
    REPEAT_SPREAD,
    Step,
    distance,
    published_cost,
    straying,
    travel,
)
from keepline.sweep.method.arms import Arm, keeps_most
from keepline.sweep.method.budget import Array, Budget
from keepline.sweep.method.ladder import TOLERANCE, Ladder, Rung
from keepline.sweep.method.sampling import EXTRAS
from keepline.sweep.method.suite import Evaluation, Suite, loss_of
from keepline.sweep.method.trials import FORECAST_ROLES, Result, Trial

Limit = Literal["seeds", "scale", "repetition"]

# The regret bound is exceeded this often.
RISK = 0.1
# Chosen by simulation: the level of the test that the arms differ, which is looked at after every batch.
DIFFERENCE_ALPHA = 0.025
# Distances are rounded to a doubling of compute.
DOUBLING = 0.25
# Chosen, since trials record no single item's score: how much one item's gain differs from another's, as a share of
# the loss, between arms a factor of e apart in yield. For an accuracy it is this share of the binomial deviation.
ITEM_SPREAD, ACCURACY_ITEM_SPREAD = 0.02, 0.5


@dataclass(frozen=True)
class Evidence:
    """The trials as one score judges them. `item_noise` is the luck of its items, which no seed averages away.

    `max_loss` is the most that an arm may lose on this score.
    """

    arms: Sequence[Arm]
    readings: Sequence[Reading]
    step: Step = CALIBRATED
    item_noise: float = 0.0
    max_loss: float | None = None

    @cached_property
    def sizes(self) -> dict[tuple[int, int], float]:
        """The FLOPs of each size at which arms were compared."""
        arms = defaultdict(set)
        for reading in self.readings:
            arms[reading.size, reading.flops].add(reading.arm)
        return dict(key for key, own in arms.items() if len(own) > 1) or dict(arms.keys())

    @cached_property
    def _posteriors(self) -> dict[tuple[float, bool], Posterior]:
        return {}

    def posterior(self, flops: float, choosing: bool = False, chances: Array | None = None) -> Posterior:
        """At the size nearest to `flops`."""
        anchor = min(self.sizes.values(), key=lambda own: abs(distance(flops, own)))
        readings = [one for one in self.readings if one.chooses or not choosing]
        if (key := (anchor, len(readings) < len(self.readings))) not in self._posteriors:
            self._posteriors[key] = Posterior(Design(self.arms, readings, anchor), self.step, chances)
        return self._posteriors[key]


def _steps(posterior: Posterior, flops: float) -> float:
    return round(distance(flops, posterior.design.anchor) / DOUBLING) * DOUBLING


def _memory(steps: float) -> float:
    return math.exp(-abs(steps) / REPEAT_MEMORY)


def expected_losses(posterior: Posterior, steps: float, costs: Array) -> Array:
    """Each arm's, less the reference's."""
    losses = posterior.quality + travel(steps) * posterior.expected_step
    losses = losses + (1 + _memory(steps) * (posterior.factor - 1)) * costs
    return np.asarray(losses - losses[posterior.design.reference])


@dataclass(frozen=True)
class Forecast:
    """For a run of `flops` and of `times` the study's tokens. `guards` are the scores with a `max_loss`.

    Losses are shares of the reference's loss, less one. Confirming seeds sharpen everything but the pick.
    """

    evidence: Evidence
    guards: Sequence[Evidence]
    flops: float
    tolerance: float = TOLERANCE
    times: float = 1.0

    @property
    def arms(self) -> Sequence[Arm]:
        return self.evidence.arms

    @cached_property
    def posterior(self) -> Posterior:
        return self.evidence.posterior(self.flops)

    @cached_property
    def chooser(self) -> Posterior:
        """Without the confirming seeds."""
        return self.evidence.posterior(self.flops, choosing=True)

    @property
    def reference(self) -> Arm:
        return self.arms[self.posterior.design.reference]

    @property
    def steps(self) -> float:
        return _steps(self.posterior, self.flops)

    @cached_property
    def repeats(self) -> list[float]:
        return [arm.repeats_at(arm.epochs * self.times) for arm in self.arms]

    @cached_property
    def costs(self) -> Array:
        return published_cost(self.repeats)

    @cached_property
    def _cost_draws(self) -> Array:
        """A sample leaves the number of near-copies in doubt, for all arms in the same direction."""
        epochs = np.array([arm.epochs * self.times for arm in self.arms])
        copies = np.hstack([arm.copies.draws(normals(4, 1)) for arm in self.arms])
        return published_cost(self.repeats + epochs * (copies - [arm.copies.pool for arm in self.arms]))

    @cached_property
    def expected(self) -> Array:
        return expected_losses(self.posterior, self.steps, self.costs)

    @cached_property
    def allowed(self) -> list[int]:
        """The arms that are not forecast to lose more than any evaluation allows."""
        fits = np.ones(len(self.arms), bool)
        for guard in self.guards:
            posterior = guard.posterior(self.flops, choosing=True)
            fits &= expected_losses(posterior, _steps(posterior, self.flops), self.costs) <= (guard.max_loss or 0.0)
        return np.flatnonzero(fits).tolist()

    @property
    def arms_differ(self) -> bool:
        return self.chooser.chance_of_no_difference < DIFFERENCE_ALPHA

    def _pick(self, steps: float) -> int:
        """Some arm of a useless score usually leads by luck, so filtering starts only once the arms plainly differ.

        Until then a filter is picked only for the near-copies that it drops. In the same way, a plan that adds
        something to a flat cut has to plainly beat the best plan without it.
        """
        flat = [index for index in self.allowed if not self.arms[index].plan.extra] or self.allowed
        if not self.arms_differ and not self.reference.rule.cut:
            return min(flat, key=lambda index: self.costs[index] + TOLERANCE * bool(self.arms[index].rule.cut))
        losses = expected_losses(self.chooser, steps, self.costs)
        pick = min(flat, key=lambda index: losses[index])
        for extra in EXTRAS:
            tried = [index for index in self.allowed if self.arms[index].plan.extra == extra]
            # Each is tested alone, and all of one kind together, which finds a gain that they share far sooner.
            groups = [*([index] for index in tried), *([tried] if tried[1:] else [])]
            proven = [own for own in groups if self._chance_behind(own, pick) < DIFFERENCE_ALPHA / len(groups)]
            pick = min([pick, *(index for own in proven for index in own)], key=lambda index: losses[index])
        return pick

    def _chance_behind(self, arms: list[int], other: int) -> float:
        """Of their mean."""
        quality, factor, _ = self.chooser.draws
        own, others = (quality[:, at] + factor * self.costs[at] for at in (arms, [other]))
        return float(np.mean(own.mean(axis=1) >= others[:, 0]))

    @cached_property
    def pick(self) -> Arm:
        return self.arms[self._pick(self.steps)]

    @cached_property
    def _measured(self) -> Array:
        """Draws of the losses at the proxies' size."""
        (quality, factor, _), design, count = self.posterior.draws, self.posterior.design, len(self.arms)
        items = normals(3, count) @ np.linalg.cholesky(design.walks + 1e-12 * np.eye(count)).T
        return np.asarray(quality + factor * design.seen + self.evidence.item_noise * items)

    def _parts(self, steps: float) -> dict[Limit, Array]:
        """Draws of the losses, as a sum of what was measured, the step, and the repeats that no trial felt."""
        (_, factor, surprise), memory = self.posterior.draws, _memory(steps)
        real_factor = 1 + memory * (factor - 1) + REPEAT_SPREAD * math.sqrt(1 - memory**2) * normals(2, 1)
        return {
            "seeds": self._measured,
            "scale": travel(steps) * self.posterior.expected_step + straying(steps) * surprise,
            "repetition": real_factor * self._cost_draws - factor * self.posterior.design.seen,
        }

    def _draws(self, steps: float) -> Array:
        losses = reduce(np.add, self._parts(steps).values())
        return np.asarray(losses - losses[:, [self.posterior.design.reference]])

    @cached_property
    def draws(self) -> Array:
        return self._draws(self.steps)

    @cached_property
    def _way(self) -> list[tuple[float, Array]]:
        """The forecast at every doubling on the way to the real run. It is never surer than at any of those."""
        doublings = range(round(abs(self.steps) / DOUBLING) + 1)
        return [(steps, self._draws(steps)) for steps in (math.copysign(n * DOUBLING, self.steps) for n in doublings)]

    @cached_property
    def regret_bound(self) -> float:
        """Nine times in ten, the pick loses at most this much to the best arm that is allowed."""
        regrets = [draws[:, self._pick(steps)] - draws[:, self.allowed].min(axis=1) for steps, draws in self._way]
        return float(np.quantile(regrets, 1 - RISK, axis=1).max())

    @cached_property
    def intervals_on_the_way(self) -> list[tuple[float, Array]]:
        return [(steps, np.quantile(draws, [0.025, 0.975], axis=0)) for steps, draws in self._way]

    @cached_property
    def intervals(self) -> Array:
        """95% for each arm's loss, as a row of low ends and a row of high ones."""
        ends = np.array([own for _, own in self.intervals_on_the_way])
        widths = ends[:, 1] - ends[:, 0]
        return np.asarray(ends[-1] + np.outer([-0.5, 0.5], widths.max(axis=0) - widths[-1]))

    @cached_property
    def rivals(self) -> dict[str, float]:
        """The other arms, most threatening first, each with what the pick may lose to it."""
        own = self.draws[:, [self.arms.index(self.pick)]]
        threats = np.quantile(own - self.draws, 1 - RISK / 2, axis=0)
        ranked = sorted(self.allowed, key=lambda index: -threats[index])
        return {self.arms[index].id: float(threats[index]) for index in ranked if self.arms[index] != self.pick}

    def arm(self, name: str) -> Arm:
        return next(arm for arm in self.arms if arm.id == name)

    @property
    def safe_shares(self) -> tuple[float, float]:
        """A share describes only a flat cut, so other plans count only as the pick."""
        best, pick = self.expected[self.allowed].min(), self.pick
        good = [self.arms[index] for index in self.allowed if self.expected[index] <= best + self.tolerance]
        alike = [
            arm
            for arm in good
            if arm == pick or (arm.is_flat and pick.is_flat and arm.plan.weights == pick.plan.weights)
        ]
        return min(arm.share for arm in alike or [pick]), max(arm.share for arm in alike or [pick])

    @property
    def limit(self) -> Limit:
        """What most blurs the pick's lead over its closest rival."""
        pair = [self.arms.index(arm) for arm in (self.pick, self.arm(next(iter(self.rivals), self.pick.id)))]
        leads = {name: np.diff(part[:, pair]) for name, part in self._parts(self.steps).items()}
        blur = {name: float(np.ptp(np.quantile(lead, [RISK, 1 - RISK]))) for name, lead in leads.items()}
        return max(blur, key=lambda name: blur[name])

    def after(self, trials: Sequence[Trial]) -> Forecast:
        """The forecast to expect if `trials` were run too, and came out as this one expects."""
        posterior, imagined = self.posterior, []
        for trial in trials:
            costs, index = self.costs.copy(), self.arms.index(self.arm(trial.arm.id))
            costs[index] = published_cost(trial.repeats)
            steps = max(0.0, distance(trial.rung.flops, posterior.design.anchor))
            loss = expected_losses(posterior, steps, costs)[index] + costs[posterior.design.reference]
            luck = [one for one in self.evidence.readings if (one.size, one.seed) == (_size(trial.rung), trial.seed)]
            imagined.append(_reading(trial, loss + self._luck(luck)))
        evidence = replace(self.evidence, readings=[*self.evidence.readings, *imagined])
        for choosing in (False, True):
            evidence.posterior(self.flops, choosing, posterior.chances)
        return replace(self, evidence=evidence)

    def _luck(self, readings: Sequence[Reading]) -> float:
        """What one seed's readings have in common."""
        quality = dict(zip((arm.id for arm in self.arms), self.posterior.quality, strict=True))
        left = [one.loss - quality[one.arm] - self.posterior.factor * published_cost(one.repeats) for one in readings]
        return float(np.mean(left)) if left else 0.0


def _size(rung: Rung) -> tuple[int, int]:
    return rung.params, rung.tokens


def _reading(trial: Trial, loss: float) -> Reading:
    repeats = float(f"{trial.repeats:.3g}")
    return Reading(trial.arm.id, _size(trial.rung), repeats, trial.seed, float(loss), trial.role != "confirm")


def level_of(results: Sequence[Result], losses: Sequence[float]) -> float:
    """The loss that shares are taken of: the loosest arm's, unless that is near zero."""
    loosest = keeps_most([result.trial.arm for result in results]).id
    own = [(one.trial.repeats, loss) for one, loss in zip(results, losses, strict=True) if one.trial.arm.id == loosest]
    level = np.mean([loss for repeats, loss in own if repeats == min(own)[0]])
    return float(max(abs(level), np.mean(np.abs(losses)) / 10)) or 1.0


def _item_noise(evaluation: Evaluation, results: Sequence[Result]) -> float:
    if not evaluation.items:
        return 0.0
    errors = max(0.01, float(np.mean(list(map(loss_of(evaluation), results)))))
    binomial = ACCURACY_ITEM_SPREAD * math.sqrt(max(0.01, 1 - errors) / errors)
    spread = binomial if evaluation.higher_is_better else ITEM_SPREAD
    return spread / math.sqrt(results[0].trial.items(evaluation.count))


@dataclass(frozen=True)
class Question:
    """The real run, and how it is judged. `joined` are runs made elsewhere, each with the one deciding evaluation.

    With `branches`, the trainer can start an anneal from where another run's began.
    """

    suite: Suite
    ladder: Ladder
    budget: Budget
    objective: str = "causal"
    tolerance: float = TOLERANCE
    step: Step = CALIBRATED
    joined: Sequence[Result] = ()
    branches: bool = False

    @property
    def flops(self) -> float:
        return self.ladder.top.flops if self.ladder.is_real else self.budget.flops

    def step_for(self, evaluations: Sequence[Evaluation]) -> Step:
        """The step was calibrated on a decoder's loss, at the real run's tokens per parameter."""
        known = self.objective == "causal" and not any(one.higher_is_better for one in evaluations)
        return self.step if known and not self.ladder.shortened else self.step.uncalibrated()

    def rungs(self, results: Sequence[Result]) -> dict[Rung, list[Result]]:
        """The finished trials that bear on the real run. The rung that the forecast starts from comes first."""
        rungs = defaultdict(list)
        for result in results:
            if result.trial.role in FORECAST_ROLES and not result.diverged:
                rungs[result.trial.rung].append(result)
        if not rungs:
            raise TrialsFailed("every trial diverged; lower trainer.learning_rate")

        def remoteness(rung: Rung) -> tuple[bool, float, int]:
            arms = len({result.trial.arm.id for result in rungs[rung]})
            return arms < 2, round(abs(distance(self.flops, rung.flops)), 3), -rung.params

        return {rung: rungs[rung] for rung in sorted(rungs, key=remoteness)}

    def evidence(self, results: Sequence[Result], evaluations: Sequence[Evaluation] = ()) -> Evidence:
        """As `evaluations` judge them, or else the whole suite."""
        rungs, readings = list(self.rungs(results).values()), []
        evaluations = evaluations or self.suite.judging(rungs[0])
        tried = {result.trial.arm.id for own in rungs for result in own}
        joined = [
            one for one in self.joined if one.trial.arm.id in tried and {*one.metrics} == {e.name for e in evaluations}
        ]
        # Their metric may be in another unit, so they are never mixed with the study's own runs of a size.
        for own in (*rungs, *(self.rungs(joined).values() if joined else ())):
            losses = list(map(self.suite.score(own, evaluations), own))
            level = level_of(own, losses)
            readings += [_reading(result.trial, loss / level) for result, loss in zip(own, losses, strict=True)]
        arms = {result.trial.arm.id: result.trial.arm for own in rungs for result in own}
        weights = np.array([self.suite.weights[one.name] or 1.0 for one in evaluations])
        items = float(np.linalg.norm(weights / weights.sum() * [_item_noise(one, rungs[0]) for one in evaluations]))
        ordered = sorted(arms.values(), key=lambda arm: (-arm.unique_tokens, bool(arm.rule.cut), arm.id))
        return Evidence(ordered, readings, self.step_for(evaluations), items)

    def forecast(self, results: Sequence[Result], only: Evaluation | None = None) -> Forecast:
        """With `only`, as that evaluation alone would have it."""
        evidence = self.evidence(results, [only] if only else ())
        guarded = [one for one in self.suite.evaluations if one.max_loss is not None and not only]
        guards = [replace(self.evidence(results, [one]), max_loss=one.max_loss) for one in guarded]
        return Forecast(evidence, guards, self.flops, self.tolerance)
