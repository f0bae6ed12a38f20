"""What is known, before a study begins, of the step from a proxy to the real run. All sizes are shares of the loss."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from keepline.sweep.method.budget import Array

# Chosen: distances are counted in steps of this many times the compute.
STEP = 16
# Measured: the longest step among the ladders that the constants were fitted on, DataDecide's 10M to 1B.
LONGEST_CALIBRATED = 12_000
# Chosen: nothing calibrates accuracies, masked LM, proxies of another length or any plan but a cut, so their step is
# this much less sure.
UNCALIBRATED = 3.0


@dataclass(frozen=True)
class Step:
    """How an arm's loss moves against no filter's over z steps.

    With x = ln(1 / share kept), and g the arm's loss less no filter's on the largest proxies, it is expected to move
    by `sqrt(z) * (drift * x^2 + growth * g)`. It strays from that by sqrt(z) times the sum of three surprises:
    `tilt * x^2`, which a scorer's arms share; `stretch * g`, which all share; and a random walk along x, of
    `walk * sqrt(x)`.
    """

    drift: float
    growth: float
    tilt: float
    stretch: float
    walk: float

    def uncalibrated(self) -> Step:
        """No move is expected either way, and the surprises are larger."""
        return Step(0.0, 0.0, *(UNCALIBRATED * size for size in (self.tilt, self.stretch, self.walk)))


# Measured by `benchmarks/calibration.py fit`, which names the runs. Its output is benchmarks/results/step.csv.
CALIBRATED = Step(drift=0.00312, growth=0.0933, tilt=0.00192, stretch=0.298, walk=0.00397)

# Chosen: a study's surprises are all larger or smaller by one factor, which makes them Student's t with four degrees
# of freedom. These are that factor's 2%, 12%, 35%, 65% and 90% points from the top, and the chance of each.
SURPRISES = {3.05: 0.04, 1.84: 0.16, 1.27: 0.3, 0.95: 0.3, 0.72: 0.2}
# Measured: one trial's noise is 0.35% on the project's own proxies, and 0.1% to 1% on DataDecide's. Chosen: until a
# study has measured its own, it is log-normal with this median and this deviation of its logarithm.
NOISE, NOISE_SPREAD = 0.0035, 1.0
# Chosen: a model pays the published cost of repetition times a factor. That is one, give or take this much, and what
# a proxy shows of it fades over this many steps.
REPEAT_SPREAD, REPEAT_MEMORY = 0.5, 4.0
# Chosen to follow the three ladders: their losses fall to about 0.85 in one step, and to 0.6 in three and a half.
LOSS_FLOOR, LOSS_DECAY = 0.4, 0.75


def distance(flops: float, start: float) -> float:
    """In steps."""
    return math.log(flops / start) / math.log(STEP)


def travel(steps: float) -> float:
    """How far the expected move has gone, as a multiple of one step's."""
    return math.copysign(math.sqrt(abs(steps)), steps)


def straying(steps: float) -> float:
    """The same for the surprises. Beyond the calibrated ladders they are taken to grow as fast as the distance."""
    return math.sqrt(abs(steps) * max(1.0, abs(steps) / distance(LONGEST_CALIBRATED, 1)))


def loss_left(steps: float) -> float:
    """The real run's loss as a multiple of the proxy's."""
    return LOSS_FLOOR + (1 - LOSS_FLOOR) * math.pow(LOSS_DECAY, steps)


# Cited: how much higher the loss of Muennighoff et al.'s 2.8B model on 55B tokens was than with no repeats,
# by epochs, as the mean of five seeds.
PUBLISHED_COST = {1.96: 0.00226, 3.06: 0.00481, 3.93: 0.00781, 5.0: 0.0112, 6.11: 0.0143, 13.75: 0.0478, 44.0: 0.332}
_REPEATS, _COSTS = np.array(list(PUBLISHED_COST)) - 1, np.log(list(PUBLISHED_COST.values()))


def published_cost(repeats: ArrayLike) -> Array:
    """Interpolated in the logarithm of the number of extra passes, and continued in proportion at both ends."""
    extra = np.maximum(0.0, np.asarray(repeats, float) - 1)
    inside = np.clip(extra, _REPEATS[0], _REPEATS[-1])
    return np.asarray(np.exp(np.interp(np.log(inside), np.log(_REPEATS), _COSTS)) * extra / inside)


def charged(loss: float, trained_epochs: float, real_epochs: float) -> float:
    """A short run's loss, with the published cost of the passes that it skipped."""
    return loss + abs(loss) * float(published_cost(real_epochs) - published_cost(trained_epochs))
