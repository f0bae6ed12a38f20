"""What one rung measured. Scores are lower-is-better, and arms that share a seed share its luck."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

ALPHA = 0.05
# Noise grows with repetition, so a comparison borrows variance only from arms within this factor of its epochs.
LIKE_EPOCHS = 3.0

Scores = Mapping[str, Mapping[int, float]]


@dataclass(frozen=True)
class Estimate:
    """`error` is infinite when no arm was repeated, so that noise could not be measured."""

    value: float
    error: float
    degrees_of_freedom: int

    def margin(self, alpha: float) -> float:
        """The one-sided margin that chance exceeds with probability `alpha`."""
        from scipy.special import stdtrit

        return float(stdtrit(self.degrees_of_freedom, 1 - alpha)) * self.error if self.degrees_of_freedom else math.inf


def _two_way(scores: Scores) -> tuple[dict[str, float], float, int]:
    """Fit score = arm + seed: each arm's mean over all seeds, the residual variance and its degrees of freedom."""
    arms, seeds = list(scores), sorted({seed for runs in scores.values() for seed in runs})
    cells = [
        (row, len(arms) + seeds.index(seed), value)
        for row, arm in enumerate(arms)
        for seed, value in scores[arm].items()
    ]
    design = np.zeros((len(cells), len(arms) + len(seeds)))
    for index, (arm_column, seed_column, _) in enumerate(cells):
        design[index, [arm_column, seed_column]] = 1
    values = np.array([value for *_, value in cells])
    effects, _, rank, _ = np.linalg.lstsq(design, values)
    degrees_of_freedom = len(cells) - int(rank)
    means = effects[: len(arms)] + effects[len(arms) :].mean()
    variance = float(np.sum((values - design @ effects) ** 2)) / degrees_of_freedom if degrees_of_freedom else math.inf
    return dict(zip(arms, means.tolist(), strict=True)), variance, degrees_of_freedom


class Comparison:
    """The arms of one rung. `epochs` says which of them are alike in noise."""

    def __init__(self, scores: Scores, epochs: Mapping[str, float]) -> None:
        self.scores = {arm: runs for arm, runs in scores.items() if runs}
        self._epochs = {arm: max(1.0, epochs[arm]) for arm in self.scores}
        self._fits: dict[tuple[str, ...], tuple[dict[str, float], float, int]] = {}

    def _fit(self, arms: tuple[str, ...]) -> tuple[dict[str, float], float, int]:
        if arms not in self._fits:
            self._fits[arms] = _two_way({arm: self.scores[arm] for arm in arms})
        return self._fits[arms]

    def _alike(self, *arms: str) -> tuple[str, ...]:
        """`arms`, and those that are about as noisy as the noisiest of them."""
        most = max(self._epochs[arm] for arm in arms)
        near = (arm for arm, epochs in self._epochs.items() if most / LIKE_EPOCHS <= epochs <= most * LIKE_EPOCHS)
        return tuple(sorted({*arms, *near}))

    @property
    def means(self) -> dict[str, float]:
        return self._fit(tuple(sorted(self.scores)))[0]

    @property
    def leader(self) -> str:
        return min(self.means, key=lambda arm: self.means[arm])

    @property
    def noise(self) -> float:
        """The standard deviation of one trial, less what arms that share a seed have in common."""
        return math.sqrt(self._fit(tuple(sorted(self.scores)))[1])

    def level(self, arm: str) -> Estimate:
        """An arm's own mean, with all of the seeds' noise in its error."""
        runs = [np.array(list(self.scores[other].values())) for other in self._alike(arm)]
        degrees_of_freedom = sum(len(values) - 1 for values in runs)
        squares = sum(float(np.sum((values - values.mean()) ** 2)) for values in runs)
        error = math.sqrt(squares / degrees_of_freedom / len(self.scores[arm])) if degrees_of_freedom else math.inf
        return Estimate(self.means[arm], error, degrees_of_freedom)

    def gain(self, arm: str, over: str) -> Estimate:
        """How much lower `arm` scores than `over`, on the seeds that both ran."""
        shared = [seed for seed in self.scores[arm] if seed in self.scores[over]]
        if not shared:
            return Estimate(0.0, math.inf, 0)
        _, variance, degrees_of_freedom = self._fit(self._alike(arm, over))
        value = float(np.mean([self.scores[over][seed] - self.scores[arm][seed] for seed in shared]))
        return Estimate(value, math.sqrt(2 * variance / len(shared)), degrees_of_freedom)

    def interval(self, arm: str, over: str) -> tuple[float, float]:
        """95% for `gain`."""
        gain = self.gain(arm, over)
        return gain.value - gain.margin(ALPHA / 2), gain.value + gain.margin(ALPHA / 2)
