"""What a study's trials say of each arm at one size, the anchor.

    loss = the seed's luck + quality[arm] + factor * published_cost(repeats) + the step to the trial's size + noise

Given the size of the noise and of the step's surprises, this is linear and Gaussian. Those two are weighed on a grid.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from keepline.sweep.forecasting.step import (
    NOISE,
    NOISE_SPREAD,
    REPEAT_SPREAD,
    SURPRISES,
    UNCALIBRATED,
    Step,
    distance,
    published_cost,
)
from keepline.sweep.method.arms import Arm, reference_of
from keepline.sweep.method.budget import Array
from keepline.sweep.method.sampling import Leg, effects

# All chosen. Draws are seeded, so a forecast is the same every time.
DRAWS = 2000
# Nothing is assumed of an arm's quality: its prior deviation is this many times the loss.
ANY_QUALITY = 3.0
# Seeds differ more, the more often they repeat a small draw of text: by 1.4 times at this cost of repetition.
NOISY_COST = 0.03
# The published cost's shape is off by this share of it, between one number of repeats and another.
REPEAT_MISFIT = 0.2
# Some trainers pay for repeats quite unlike the published runs. The doubt about both is multiplied by the likeliest.
UNLIKE_PUBLISHED = {1.0: 0.9, 4.0: 0.08, 16.0: 0.02}
# Arms of almost one yield, such as two ways to deduplicate, are still this far apart in x.
NEAREST = 0.05
# Sizes are read outwards from the anchor until they hold this many comparisons.
MOST_CONTRASTS = 300
LEAST_CHANCE = 1e-7

_NOISES = np.geomspace(1e-4, 0.3, 21)
_NOISE, _SURPRISE = (grid.ravel() for grid in np.meshgrid(_NOISES, list(SURPRISES), indexing="ij"))
# Student's t in the logarithm, so that a target far noisier than any seen so far is soon believed.
_LOG_PRIOR = np.add.outer(
    -4.5 * np.log1p((np.log(_NOISES / NOISE) / NOISE_SPREAD) ** 2 / 8), np.log(list(SURPRISES.values()))
).ravel()


@dataclass(frozen=True)
class Reading:
    """One trial's loss, as a share of the loosest arm's at its size. A confirming seed never `chooses`."""

    arm: str
    size: tuple[int, int]
    repeats: float
    seed: int
    loss: float
    chooses: bool = True

    @property
    def flops(self) -> float:
        return 6.0 * self.size[0] * self.size[1]


@cache
def normals(stream: int, columns: int) -> Array:
    """Fixed draws in opposite pairs, of variance one."""
    half = np.random.default_rng(stream).normal(size=(columns, DRAWS // 2)).T
    half /= np.sqrt(np.mean(half**2, axis=0))
    return np.asarray(np.stack([half, -half], axis=1).reshape(DRAWS, columns))


def _contrasts(readings: Sequence[Reading]) -> tuple[list[tuple[str, float]], Array, Array, float, int]:
    """One size's cells, and the independent comparisons between them that are free of the seeds' luck.

    Returns the cells, each comparison's weights and value, and the squares and degrees of freedom that are left over.
    """
    cells = sorted({(one.arm, one.repeats) for one in readings})
    column = {cell: index for index, cell in enumerate(cells)}
    table = np.zeros((len(readings), len(cells) + 1))
    table[np.arange(len(readings)), [column[one.arm, one.repeats] for one in readings]] = 1
    table[:, -1] = [one.loss for one in readings]
    weight = 1 / (1 + (published_cost([one.repeats for one in readings]) / NOISY_COST) ** 2)
    seeds, seed_of = np.unique([one.seed for one in readings], return_inverse=True)
    sums = np.zeros((len(seeds), len(cells) + 1))
    np.add.at(sums, seed_of, table * weight[:, None])
    table = (table - (sums / np.bincount(seed_of, weight)[:, None])[seed_of]) * np.sqrt(weight)[:, None]
    left, sizes, right = np.linalg.svd(table[:, :-1], full_matrices=False)
    kept = sizes > 1e-8
    values = left[:, kept].T @ table[:, -1]
    squares = max(0.0, float(table[:, -1] @ table[:, -1] - values @ values))
    return cells, sizes[kept, None] * right[kept], values, squares, len(readings) - len(seeds) - len(values)


def _legs(arm: Arm, reference: Arm) -> Sequence[Leg]:
    """A flat cut's KL divergence from the reference is ln(1 / share kept)."""
    if arm == reference:
        return ()
    if arm.legs:
        short = max(0.0, NEAREST - sum(leg.length for leg in arm.legs))
        return (*arm.legs, Leg(arm.id, short, all(leg.calibrated for leg in arm.legs)))
    length = abs(math.log(reference.share / arm.share))
    # A cut that seems to drop nothing has a yield that nobody gave.
    return (Leg(repr(arm.family or arm.id), max(NEAREST, 1.0 if arm.rule.cut and not length else length)),)


def _kinship(arms: Sequence[Arm], reference: Arm) -> tuple[Array, Array]:
    """How alike any two arms' tilts are, and their walks: as far as they went along the same axes."""
    axes: dict[tuple[str, bool], Array] = defaultdict(lambda: np.zeros(len(arms)))
    for index, arm in enumerate(arms):
        for leg in _legs(arm, reference):
            axes[leg.axis, leg.calibrated][index] += leg.length
    tilts, walks = np.zeros((2, len(arms), len(arms)))
    whole = np.sum([np.zeros(len(arms)), *axes.values()], axis=0)
    for (_, calibrated), lengths in axes.items():
        doubt = 1.0 if calibrated else UNCALIBRATED**2
        tilts += doubt * np.outer(lengths * whole, lengths * whole)
        walks += doubt * np.minimum.outer(lengths, lengths)
    return tilts, walks


def _flat_cut(arm: Arm, arms: Sequence[Arm], reference: Arm) -> Arm:
    """The arm that it varies, of a kind that the step was calibrated on."""
    if not arm.plan.parent:
        return arm
    return _flat_cut(next((other for other in arms if other.id == arm.plan.parent), reference), arms, reference)


class Design:
    """The trials as comparisons, and where the arms lie. Nothing here depends on the step's constants."""

    def __init__(self, arms: Sequence[Arm], readings: Sequence[Reading], anchor: float) -> None:
        self.arms, self.anchor, self.reference = arms, anchor, arms.index(reference_of(arms))
        reference = arms[self.reference]
        cuts = [sum(leg.length for leg in arm.legs if leg.calibrated) for arm in arms]
        self.x = np.where([bool(arm.legs) for arm in arms], cuts, np.log([reference.share / arm.share for arm in arms]))
        self.tilts, self.walks = _kinship(arms, reference)
        self.flat_cuts = [arms.index(_flat_cut(arm, arms, reference)) for arm in arms]
        branches = {arm.id for arm in arms if arm.plan.anneal}

        by_size = defaultdict(list)
        for reading in readings:
            by_size[abs(distance(reading.flops, anchor)), reading.size].append(reading)
        place, blocks = {arm.id: index for index, arm in enumerate(arms)}, []
        cells: list[tuple[int, float, float]] = []
        self.values, self.squares, self.spare = np.zeros(0), 0.0, 0
        for _, own in sorted(by_size.items()):
            if len(self.values) < MOST_CONTRASTS:
                found, weights, values, squares, spare = _contrasts(own)
                # Anneals of one run share most of their luck, and would make every other run's noise look small.
                if branches and (whole := [one for one in own if one.arm not in branches]):
                    squares, spare = _contrasts(whole)[3:]
                blocks.append((len(self.values), len(cells), weights))
                cells += [(place[name], repeats, distance(own[0].flops, anchor)) for name, repeats in found]
                self.values = np.append(self.values, values)
                self.squares, self.spare = self.squares + squares, self.spare + spare
        self.weights = np.zeros((len(self.values), len(cells)))
        for row, column, block in blocks:
            self.weights[row : row + block.shape[0], column : column + block.shape[1]] = block
        self.arm_of = np.array([cell[0] for cell in cells])
        self.costs, steps = published_cost([cell[1] for cell in cells]), np.array([cell[2] for cell in cells])
        # Each arm's cost of repetition where it was best measured: nearest the anchor, and then its own repeats.
        self.seen = own_costs = published_cost([arm.repeats for arm in arms])
        order = np.lexsort((np.abs(self.costs - own_costs[self.arm_of]), np.abs(steps)))[::-1]
        self.seen[self.arm_of[order]] = self.costs[order]
        # Along the ladder, surprises add up as a random walk from the anchor.
        self.ladder = (np.outer(steps, steps) > 0) * np.minimum.outer(np.abs(steps), np.abs(steps))
        self.others = np.delete(np.eye(len(arms)), self.reference, axis=1)
        self.unlike = 1.0
        if (self.costs != self.seen[self.arm_of]).any():
            self.unlike = max(UNLIKE_PUBLISHED, key=self._support)

    def _support(self, unlike: float) -> float:
        self.unlike = unlike
        evidence = self.solve(NOISE**2 * self.walks, _NOISES, np.ones(len(_NOISES)))[0]
        return float(np.log(UNLIKE_PUBLISHED[unlike]) + np.max(evidence + _LOG_PRIOR[:: len(SURPRISES)]))

    @property
    def noise_is_measured(self) -> bool:
        """Whether any comparison was made twice, be it on another seed or at another size."""
        return self.spare > 0 or len(self.values) > np.linalg.matrix_rank(self.weights @ self.features)

    @property
    def features(self) -> Array:
        """What a unit of each arm's quality, and of the factor on repetition, adds to each cell."""
        return np.column_stack([ANY_QUALITY * self.others[self.arm_of], self.unlike * REPEAT_SPREAD * self.costs])

    def solve(self, surprises: Array, noise: Array, factor: Array) -> tuple[Array, Array, Array]:
        """For each noise and factor on `surprises`: the log evidence, and the features' mean and precision."""
        apart = surprises[np.ix_(self.arm_of, self.arm_of)] * self.ladder
        apart = apart + np.diag((self.unlike * REPEAT_MISFIT * (self.costs - self.seen[self.arm_of])) ** 2)
        spread, turn = np.linalg.eigh(self.weights @ apart @ self.weights.T)
        values, features = turn.T @ (self.values - self.weights @ self.costs), turn.T @ self.weights @ self.features
        variance = noise[:, None] ** 2 + factor[:, None] ** 2 * np.maximum(spread, 0)
        scaled = features.T / variance[:, None, :]
        precision, pull = scaled @ features + np.eye(features.shape[1]), scaled @ values
        mean = np.linalg.solve(precision, pull[..., None])[..., 0]
        misfit = ((values - mean @ features.T) ** 2 / variance).sum(axis=1) + (mean**2).sum(axis=1)
        size = np.log(variance).sum(axis=1) + np.linalg.slogdet(precision)[1] + 2 * self.spare * np.log(noise)
        return -(misfit + self.squares / noise**2 + size) / 2, mean, precision

    @cached_property
    def gaps(self) -> Array:
        """A first estimate of each arm's quality, g, which the step then stretches."""
        mean = self.solve(NOISE**2 * self.walks, np.array([NOISE]), np.ones(1))[1][0]
        return np.asarray(ANY_QUALITY * self.others @ mean[:-1])


class Posterior:
    """`chances` weigh the grid. They are given when readings are only imagined, and so cannot show their noise."""

    def __init__(self, design: Design, step: Step, chances: Array | None = None) -> None:
        self.design, gaps = design, design.gaps
        flat = gaps[design.flat_cuts]
        self.expected_step = step.drift * design.x * np.abs(design.x) + step.growth * flat
        stretches = np.outer(flat, flat) + UNCALIBRATED**2 * np.outer(gaps - flat, gaps - flat)
        self._unstretched = step.tilt**2 * design.tilts + step.walk**2 * design.walks
        self.surprises = self._unstretched + step.stretch**2 * stretches
        evidence, self._mean, self._precision = design.solve(self.surprises, _NOISE, _SURPRISE)
        likely = np.exp(evidence + _LOG_PRIOR - np.max(evidence + _LOG_PRIOR))
        self.chances: Array = likely / likely.sum() if chances is None else chances
        self.quality, self.factor = self._unscaled(self.chances @ self._mean)

    @staticmethod
    def usual_chances() -> Array:
        """The grid's prior, with noise held at its usual size."""
        usual = np.exp(_LOG_PRIOR) * (_NOISES[np.abs(np.log(_NOISES / NOISE)).argmin()] == _NOISE)
        return np.asarray(usual / usual.sum())

    def _unscaled(self, features: Array) -> tuple[Array, Array]:
        quality = ANY_QUALITY * features[..., :-1] @ self.design.others.T
        return quality, 1 + self.design.unlike * REPEAT_SPREAD * features[..., -1:]

    def components(self) -> tuple[Array, Array, Array, Array]:
        """For each point of the grid: its chance, its factor on surprises, and the features' mean and covariance."""
        likely = self.chances > LEAST_CHANCE
        return (
            self.chances[likely],
            _SURPRISE[likely],
            self._mean[likely],
            np.linalg.inv(self._precision[likely]).astype(float),
        )

    @cached_property
    def chance_of_no_difference(self) -> float:
        """The p-value of the F test that the arms differ in quality at all.

        In a search by source, each source's effect is tested as well, since many plans together measure it.
        """
        from scipy.special import chdtrc

        if not (others := self.design.others).size:
            return 1.0
        (chances, _, mean, covariance), likely = self.components(), self.chances > LEAST_CHANCE
        if self.design.ladder.any():  # arms that do not differ have no gap for the step between two sizes to stretch
            _, mean, precision = self.design.solve(self._unstretched, _NOISE[likely], _SURPRISE[likely])
            covariance = np.linalg.inv(precision).astype(float)
        designed = [at for at, arm in enumerate(self.design.arms) if arm.plan.levels and not arm.plan.parent]
        by_source = effects([self.design.arms[at].plan.levels for at in designed]) if designed else {}
        found = []
        for weights in (np.eye(others.shape[1]), *(own @ others[designed] for own in by_source.values())):
            gaps, spread = mean[:, :-1] @ weights.T, weights @ covariance[:, :-1, :-1] @ weights.T
            squares = (gaps * (np.linalg.pinv(spread, hermitian=True) @ gaps[..., None])[..., 0]).sum(axis=1)
            found.append(float(chances @ chdtrc(len(weights), squares)))
        return len(found) * min(found)

    @cached_property
    def draws(self) -> tuple[Array, Array, Array]:
        """Joint draws of each arm's quality, of the factor on repetition, and of each arm's surprise over one step."""
        count, pairs = len(self.design.arms), (np.arange(DRAWS) // 2 + 0.5) / (DRAWS // 2)
        drawn = np.searchsorted(np.cumsum(self.chances), pairs)
        features, used = self._mean[drawn], np.unique(drawn)
        for index, root in zip(used, np.linalg.inv(np.linalg.cholesky(self._precision[used])), strict=True):
            features[drawn == index] += normals(0, count)[drawn == index] @ root
        root = np.linalg.cholesky(self.surprises + 1e-14 * np.eye(count))
        return *self._unscaled(features), _SURPRISE[drawn, None] * (normals(1, count) @ root.T)
