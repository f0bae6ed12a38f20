"""Muennighoff et al. 2023: repeated tokens are worth geometrically less. Every constant here is cited from them."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

DATA_DECAY = 15.387756
PARAMETER_DECAY = 5.309743
EXPONENT = 0.3526596
FLOOR, PARAMETER_SCALE, DATA_SCALE = math.exp(0.6254804), math.exp(6.255414), math.exp(7.3049974)

Array = NDArray[np.float64]


def effective(total: ArrayLike, unique: ArrayLike, decay: float = DATA_DECAY) -> Array:
    """What `total` units are worth when only `unique` of them are new."""
    fresh = np.minimum(np.asarray(unique, float), total)
    repeats = np.asarray(total, float) / fresh - 1
    return np.asarray(fresh * (1 - decay * np.expm1(-repeats / decay)))


def published_loss(params: ArrayLike, tokens: ArrayLike, unique: ArrayLike) -> Array:
    """Loss in nats on C4. It has no term for quality, and repetition can never make it worse."""
    useful_params = (PARAMETER_SCALE / DATA_SCALE) ** (1 / EXPONENT) * np.minimum(np.asarray(unique, float), tokens)
    from_params = PARAMETER_SCALE / effective(params, useful_params, PARAMETER_DECAY) ** EXPONENT
    return np.asarray(FLOOR + from_params + DATA_SCALE / effective(tokens, unique) ** EXPONENT)


def best_split(flops: float, unique: float) -> tuple[float, float]:
    """The parameters and tokens that spend `flops` best on `unique` tokens, under the published law."""
    params = math.sqrt(flops / 6) * np.logspace(-4, 1, 20_001)
    best = float(params[published_loss(params, flops / 6 / params, unique).argmin()])
    return best, flops / 6 / best
