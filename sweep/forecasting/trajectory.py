"""One arm's gain along the ladder: what each size measured, and the forecast from there to the real run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keepline.sweep.forecasting.forecast import Forecast, expected_losses
from keepline.sweep.forecasting.step import STEP
from keepline.sweep.method.arms import Arm


@dataclass(frozen=True)
class Stage:
    """Gains are shares of the loss. A measured one has no interval here, and a forecast has no `params`."""

    flops: float
    gain: float
    low: float | None = None
    high: float | None = None
    params: int | None = None


@dataclass(frozen=True)
class Trajectory:
    arm: str
    measured: Sequence[Stage]
    forecast: Sequence[Stage]


def _measured(forecast: Forecast, arm: Arm) -> list[Stage]:
    """Only runs that repeat their text about as the real run does, each beside the reference's on the same seed."""
    losses = {
        (one.arm, one.size, one.seed): one.loss
        for one in forecast.evidence.readings
        if abs(np.log(one.repeats / forecast.arm(one.arm).repeats)) < 0.15
    }
    stages = []
    for size, flops in sorted(forecast.evidence.sizes.items(), key=lambda item: item[1]):
        seeds = [seed for name, own, seed in losses if (name, own) == (arm.id, size)]
        gains = [losses.get((forecast.reference.id, size, seed), np.nan) - losses[arm.id, size, seed] for seed in seeds]
        if np.isfinite(gains).any():
            stages.append(Stage(flops, float(np.nanmean(gains)), params=size[0]))
    return stages


def trajectory(forecast: Forecast, arm: Arm) -> Trajectory:
    index, start, stages = forecast.arms.index(arm), forecast.posterior.design.anchor, []
    for steps, ends in [*forecast.intervals_on_the_way[:-1], (forecast.steps, forecast.intervals)]:
        flops = forecast.flops if steps == forecast.steps else start * STEP**steps
        gain = -float(expected_losses(forecast.posterior, steps, forecast.costs)[index])
        stages.append(Stage(flops, gain, -float(ends[1, index]), -float(ends[0, index])))
    return Trajectory(arm.id, _measured(forecast, arm), stages)
