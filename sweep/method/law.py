"""Loss from quality and repetition together, fitted to finished runs.

    loss = quality[arm] * (E + A / N^a + B / D_eff^b + short(D)) + S * log(1 + P * R^r * (N/U)^n * U^u / S)

D_eff is geometric decay with its constant refitted. R is the number of repeats, and the last term lets them
hurt. `short` is a step that large-batch runs of very few updates show. N, D and U are relative to the runs'
own typical size, and loss to their typical loss, so that one set of priors serves any scale.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from keepline.sweep.method.budget import Array, effective

# Chosen: where each constant starts, and where it stays if the runs say nothing about it.
PRIORS = {
    "floor": 0.6,
    "size_scale": 0.15,
    "size_exponent": 0.35,
    "data_scale": 0.25,
    "data_exponent": 0.35,
    "decay": 15.0,
    "harm": 0.01,
    "repeat_exponent": 1.0,
    "crowding_exponent": 1.0,
    "unique_exponent": 1.0,
    "saturation": 0.3,
    "step": 0.1,
    "step_place": 0.2,
    "step_exponent": 2.0,
}
PRIOR_WEIGHT = 0.001
ROBUST_FROM = 0.01  # a run that is off by more than 1% counts linearly
STEP_NEEDS_LENGTHS = 12


@dataclass(frozen=True)
class Runs:
    """Finished runs as columns. Losses are positive. Runs in one `block` shared a seed, and `noise` is relative."""

    arms: list[str]
    params: Array
    tokens: Array
    unique: Array
    loss: Array
    blocks: list[int] | None = None
    noise: Array | float = 1.0


@dataclass(frozen=True)
class Law:
    """`typical` is the runs' parameters, tokens and loss. `error` is the fit's relative residual."""

    constants: Mapping[str, float]
    typical: tuple[float, float, float]
    quality: Mapping[str, float]
    error: float = 0.0

    def loss(self, params: ArrayLike, tokens: ArrayLike, unique: ArrayLike, quality: ArrayLike = 1.0) -> Array:
        c = self.constants
        size, data = np.asarray(params, float) / self.typical[0], np.asarray(tokens, float) / self.typical[1]
        fresh = np.minimum(np.asarray(unique, float) / self.typical[1], data)
        learned = c["floor"] + c["size_scale"] * size ** -c["size_exponent"]
        learned = learned + c["data_scale"] * effective(data, fresh, c["decay"]) ** -c["data_exponent"]
        learned = learned + c["step"] / (1 + (data / c["step_place"]) ** c["step_exponent"])
        harm = c["harm"] * ((data / fresh - 1) / 10) ** c["repeat_exponent"]
        harm = harm * (size / fresh / 10) ** c["crowding_exponent"] * (10 * fresh) ** np.log(c["unique_exponent"])
        return np.asarray(self.typical[2] * (quality * learned + c["saturation"] * np.log1p(harm / c["saturation"])))


def fit_law(runs: Runs) -> Law:
    from scipy.optimize import least_squares

    params, tokens, loss = (float(np.exp(np.log(column).mean())) for column in (runs.params, runs.tokens, runs.loss))
    arms, arm_of = np.unique(runs.arms, return_inverse=True)
    blocks, block_of = np.unique(runs.blocks or [0] * len(runs.arms), return_inverse=True)
    start = np.log(list(PRIORS.values()))
    has_step = len(set(runs.tokens)) >= STEP_NEEDS_LENGTHS

    def law_of(x: Array, error: float = 0.0) -> Law:
        constants = dict(zip(PRIORS, np.exp(start + x[: len(start)]).tolist(), strict=True))
        constants["step"] *= has_step
        quality = np.exp(x[len(start) : len(start) + len(arms)]).tolist()
        return Law(constants, (params, tokens, loss), dict(zip(arms.tolist(), quality, strict=True)), error)

    def misfit(x: Array) -> Array:
        law, luck = law_of(x), x[-len(blocks) :]
        predicted = law.loss(runs.params, runs.tokens, runs.unique, np.array(list(law.quality.values()))[arm_of])
        return np.asarray((np.log(predicted / runs.loss) + (luck - luck.mean())[block_of]) / runs.noise)

    with np.errstate(all="ignore"):
        fitted = least_squares(
            lambda x: np.concatenate([misfit(x), PRIOR_WEIGHT * x]),
            np.zeros(len(start) + len(arms) + len(blocks)),
            loss="soft_l1",
            f_scale=ROBUST_FROM,
            max_nfev=300,
        )
    # The fit spends about as many degrees of freedom as the trace of its hat matrix.
    jacobian = fitted.jac[: len(runs.loss)]
    spent = np.trace(np.linalg.solve(fitted.jac.T @ fitted.jac, jacobian.T @ jacobian))
    return law_of(fitted.x, float(np.sqrt(np.sum(misfit(fitted.x) ** 2) / max(1.0, len(runs.loss) - spent))))
