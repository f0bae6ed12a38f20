"""Would the pick hold if repeating data cost what it cost the published large runs, and not what it cost the proxy?"""

from collections.abc import Sequence

import numpy as np

from keepline.sweep.arms import Arm
from keepline.sweep.evidence import Standing, keeps_most
from keepline.sweep.statistics import Comparison
from keepline.sweep.trials import Result

# Cited: how much higher the loss of Muennighoff et al.'s 2.8B model on 55B tokens was than with no repeats,
# by epochs, as the mean of five seeds.
PUBLISHED_COST = {1.96: 0.00226, 3.06: 0.00481, 3.93: 0.00781, 5.0: 0.0112, 6.11: 0.0143, 13.75: 0.0478, 44.0: 0.332}
# Chosen: arms whose published costs differ by less than this are not worth a probe.
NEGLIGIBLE_COST = 0.001


def published_cost(epochs: float) -> float:
    """Interpolated in the logarithm of the number of repeats, and continued in proportion at both ends."""
    repeats, known = max(0.0, epochs - 1), np.array(list(PUBLISHED_COST)) - 1
    inside = float(np.clip(repeats, known[0], known[-1]))
    cost = np.exp(np.interp(np.log(inside), np.log(known), np.log(list(PUBLISHED_COST.values()))))
    return float(cost * repeats / inside)


def probe_epochs(standing: Standing, baseline: Arm) -> float | None:
    """How often to repeat the no-filter arm to learn the proxy's own cost over the range that matters."""
    stricter = standing.neighbours(standing.pick, list(standing.arms.values()))[1]
    epochs = (stricter or standing.pick).epochs
    return epochs if published_cost(epochs) - published_cost(baseline.epochs) > NEGLIGIBLE_COST else None


def rival_at_scale(standing: Standing, baseline: Arm, probes: Sequence[Result]) -> Arm | None:
    """The arm that would take over if the proxy's cost of repetition were swapped for the published one.

    Without a probe the proxy's cost is taken as nil, which is the hardest case for a strict pick.
    """
    comparison, probes = standing.comparison, [probe for probe in probes if not probe.diverged]
    level, felt, reach = abs(min(comparison.means.values())), 0.0, np.inf
    if probes and baseline.id in comparison.scores:
        own, reach = comparison.scores[baseline.id], probes[0].trial.epochs
        cost = np.mean(
            [standing.score(probe) - own.get(probe.trial.seed, comparison.means[baseline.id]) for probe in probes]
        )
        felt = max(0.0, float(cost)) / level / (published_cost(reach) - published_cost(baseline.epochs))

    def shift(arm: Arm) -> float:
        return level * (published_cost(arm.epochs) - felt * published_cost(min(arm.epochs, reach)))

    # Beyond the probe the proxy's cost is not known, so those arms cannot be adjusted fairly.
    arms = {name: arm for name, arm in standing.arms.items() if arm.epochs <= max(reach, standing.pick.epochs)}
    shifted = {
        name: {seed: value + shift(arm) for seed, value in comparison.scores.get(name, {}).items()}
        for name, arm in arms.items()
    }
    swapped = Comparison(shifted, {name: arm.epochs for name, arm in arms.items()})
    # A tie that was there already changes nothing. Losing the lead to an arm that had been beaten does.
    if standing.pick.id not in swapped.contenders:
        return keeps_most([arms[name] for name in swapped.contenders])
    return None if swapped.leader in comparison.contenders else arms[swapped.leader]


def narrowly_beaten(standing: Standing) -> Arm | None:
    """A looser arm that the pick leads by less than the published cost of the pick's extra repeats.

    Measured: at ten epochs a proxy overrated a filter by about that much, far more than its seeds differed.
    """
    comparison, pick = standing.comparison, standing.pick
    level = abs(comparison.means[pick.id])
    close = [
        arm
        for name, arm in standing.arms.items()
        if name in comparison.scores
        and 0
        < comparison.gain(pick.id, name).value
        < level * (published_cost(pick.epochs) - published_cost(arm.epochs))
    ]
    return keeps_most(close) if close else None
