"""What trials that have not been run would be worth: before a sweep, and after one that left the answer open."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from keepline.sweep.forecasting.forecast import RISK, Evidence, Forecast, Question
from keepline.sweep.forecasting.posterior import Posterior, Reading
from keepline.sweep.method.arms import Arm
from keepline.sweep.method.budget import Budget
from keepline.sweep.method.ladder import Rung, SweepSettings, trials_wanted
from keepline.sweep.method.trials import trials_of
from keepline.trainers.shapes import nearest_shape

# Chosen: a run that cannot reach the tolerance is still named if it leaves at most this share of the bound.
WORTH_RUNNING = 0.7
NEXT_SEEDS = (1, 2, 4, 8)
MOST_NEXT_ARMS = 5
UNUSED_SEEDS = 10**6


def _larger(rung: Rung, budget: Budget, factor: float) -> Iterator[Rung]:
    """`rung`, and then sizes `factor` apart in compute, at the real run's tokens per parameter and below its cost."""
    while rung.flops < budget.flops:
        yield rung
        params = math.sqrt(factor * rung.flops / 6 / budget.tokens_per_parameter)
        rung = Rung(round(params), round(params * budget.tokens_per_parameter), nearest_shape(params))


@dataclass(frozen=True)
class NextRun:
    """A run that costs less than the real one, and the regret bound to expect after it."""

    arms: list[str]
    params: int
    tokens: int
    seeds: int
    flops: float
    regret_bound: float


def next_run(forecast: Forecast, rung: Rung, budget: Budget) -> NextRun | None:
    """The cheapest run that should bring the bound within tolerance, or else the one that should lower it most."""
    threats = [name for name, threat in forecast.rivals.items() if threat > forecast.tolerance]
    arms = [forecast.pick, *map(forecast.arm, (threats or list(forecast.rivals)[:1])[: MOST_NEXT_ARMS - 1])]
    options = [(size, seeds) for size in _larger(rung, budget, 4) for seeds in NEXT_SEEDS if len(arms) > 1]
    best = None
    for size, seeds in sorted(options, key=lambda option: option[0].flops * option[1]):
        if (flops := len(arms) * seeds * size.flops) >= budget.flops:
            break
        bound = forecast.after(trials_of(arms, size, range(UNUSED_SEEDS, UNUSED_SEEDS + seeds), "race")).regret_bound
        run = NextRun([arm.id for arm in arms], size.params, size.tokens, seeds, flops, bound)
        if bound <= forecast.tolerance:
            return run
        # A dearer run has to earn its cost in the same way.
        if bound <= WORTH_RUNNING * (best.regret_bound if best else forecast.regret_bound):
            best = run
    return best


@dataclass(frozen=True)
class Outlook:
    """What an allowance can give if seeds are as noisy as usual, in shares of the loss.

    `half_width` is that of a typical filter's 95% interval. `regret_bound` is what a close call would be left with:
    two neighbouring cuts that are forecast to be level. A plain winner needs less. `flops_needed` is the allowance that
    would bring a close call within tolerance, or None if that would cost more than the real run.
    """

    half_width: float
    regret_bound: float
    tolerance: float
    flops_needed: float | None


def _narrowest(arms: Sequence[Arm], rung: Rung, seeds: int, question: Question) -> tuple[float, float]:
    readings = [
        Reading(arm.id, (rung.params, rung.tokens), arm.repeats, seed, 1.0) for arm in arms for seed in range(seeds)
    ]
    weighted = [one for one in question.suite.evaluations if question.suite.weights[one.name]]
    evidence = Evidence(arms, readings, question.step_for(weighted))
    evidence.posterior(question.flops, chances=Posterior.usual_chances())
    forecast = Forecast(evidence, (), question.flops)
    low, high = np.delete(forecast.intervals, forecast.posterior.design.reference, axis=1)
    leads = [own - other for own, other in pairwise(forecast.draws.T)]
    bounds = [np.quantile(lead - lead.mean(), 1 - RISK) for lead in leads]
    return float(np.mean(high - low) / 2), float(np.median(bounds))


def outlook(arms: Sequence[Arm], question: Question, sweep: SweepSettings) -> Outlook:
    """Before any training. `arms` are those that would be tried, at least two."""
    arms, ladder = sorted(arms, key=lambda arm: -arm.unique_tokens), question.ladder
    seeds = max(1, min(sweep.seeds, int(ladder.allowance / ladder.top.flops / len(arms))))
    half_width, bound = _narrowest(arms, ladder.top, seeds, question)
    wanted, needed = trials_wanted(len(arms), sweep) + len(arms) * max(0, sweep.seeds - 3), None
    if bound <= question.tolerance:
        needed = ladder.allowance
    else:
        rungs = (
            rung for rung in _larger(ladder.top, question.budget, 2) if wanted * rung.flops < question.budget.flops
        )
        enough = (rung for rung in rungs if _narrowest(arms, rung, sweep.seeds, question)[1] <= question.tolerance)
        needed = next((wanted * rung.flops for rung in enough), None)
    return Outlook(half_width, bound, question.tolerance, needed)
