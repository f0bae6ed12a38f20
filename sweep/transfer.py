"""How one arm's lead over another changes on the way from a decoder's proxy to its real run.

The change is a random walk along the logarithm of the yield. It leans towards the arm that keeps more, since a larger
model makes better use of mixed text.
"""

import math
from statistics import NormalDist

from keepline.sweep.arms import Arm
from keepline.sweep.statistics import Comparison

# Measured by benchmarks/transfer.py: the walk's mean and deviation over a factor of e in yield, as shares of the loss.
DRIFT, WANDER = 0.0049, 0.0059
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
    wander = WANDER * abs(comparison.means[arm.id]) * math.sqrt(_apart(arm, over))
    margin = math.hypot(gain.margin(RISK), NormalDist().inv_cdf(1 - RISK) * wander)
    return gain.value - drift(comparison, arm, over) - margin
