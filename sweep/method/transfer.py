"""How one arm's lead over another changes on the way from a decoder's proxy to its real run.

The change is a random walk along the logarithm of the yield. It leans towards the arm that keeps more, since a larger
model makes better use of mixed text.
"""

import math
from statistics import NormalDist

import numpy as np

from keepline.sweep.method.arms import Arm
from keepline.sweep.method.statistics import Comparison

# Measured by benchmarks/transfer.py: the walk's mean and deviation over a factor of e in yield, as shares of the loss.
DRIFT, DRIFT_DEVIATION = 0.0049, 0.0059
# Chosen: a lead counts as safe when the real run would reverse it at most this often.
RISK = 0.1


def drift(comparison: Comparison, arm: Arm, over: Arm) -> float:
    """How much of `arm`'s lead the real run is expected to take back. It is negative if `arm` keeps more."""
    return DRIFT * abs(comparison.means[arm.id]) * math.log(over.unique_tokens / arm.unique_tokens)


def _apart(arm: Arm, other: Arm) -> float:
    """The length of the walk. Between two families it leads through the unfiltered pool."""
    direct = abs(math.log(arm.unique_tokens / other.unique_tokens))
    return direct if arm.family and arm.family == other.family else max(direct, -math.log(arm.share * other.share))


def spare_lead(comparison: Comparison, arm: Arm, over: Arm) -> float:
    """What is left of `arm`'s lead once the real run has taken back as much as it does at `RISK`."""
    gain = comparison.gain(arm.id, over.id)
    deviation = DRIFT_DEVIATION * abs(comparison.means[arm.id]) * math.sqrt(_apart(arm, over))
    margin = math.hypot(gain.margin(RISK), NormalDist().inv_cdf(1 - RISK) * deviation)
    return gain.value - drift(comparison, arm, over) - margin


# Cited: how much higher the loss of Muennighoff et al.'s 2.8B model on 55B tokens was than with no repeats,
# by epochs, as the mean of five seeds.
PUBLISHED_COST = {1.96: 0.00226, 3.06: 0.00481, 3.93: 0.00781, 5.0: 0.0112, 6.11: 0.0143, 13.75: 0.0478, 44.0: 0.332}


def published_cost(epochs: float) -> float:
    """Interpolated in the logarithm of the number of repeats, and continued in proportion at both ends."""
    repeats, known = max(0.0, epochs - 1), np.array(list(PUBLISHED_COST)) - 1
    inside = float(np.clip(repeats, known[0], known[-1]))
    cost = np.exp(np.interp(np.log(inside), np.log(known), np.log(list(PUBLISHED_COST.values()))))
    return float(cost * repeats / inside)
