"""The real run's size, and what its tokens are worth. Compute is C = 6ND, with N counting embeddings."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import model_validator

from keepline.quantities import Quantity, Share, flops, short
from keepline.settings import Settings

TOKENS_PER_PARAMETER = 20  # cited: Hoffmann et al. 2022
SAFE_EPOCHS = 4  # cited: Muennighoff et al. 2023
SMALLEST = 1000


def training_flops(params: float, tokens: float) -> float:
    return 6.0 * params * tokens


@dataclass(frozen=True)
class Budget:
    params: int
    tokens: int
    flops: float

    @property
    def tokens_per_parameter(self) -> float:
        return self.tokens / self.params


class BudgetSettings(Settings):
    """`gpu_hours`, with a device's peak FLOPs a second and its utilisation, stands in for `flops`."""

    params: Quantity | None = None
    tokens: Quantity | None = None
    flops: Quantity | None = None
    gpu_hours: Quantity | None = None
    device_flops: Quantity | None = None
    utilisation: Share = 0.4

    @property
    def compute_only(self) -> bool:
        return not self.params and not self.tokens

    def _compute(self) -> float | None:
        if not self.gpu_hours:
            return self.flops
        if self.flops:
            raise ValueError("give flops or gpu_hours, not both")
        if not self.device_flops:
            raise ValueError("gpu_hours needs device_flops, one device's peak FLOPs a second, such as 989e12")
        return self.gpu_hours * 3600 * self.device_flops * self.utilisation

    def resolve(self) -> Budget:
        compute, params, tokens = self._compute(), self.params, self.tokens
        if params and tokens:
            implied = training_flops(params, tokens)
            if compute and abs(math.log(implied / compute)) > 0.05:
                raise ValueError(
                    f"{short(params)} parameters on {short(tokens)} tokens take {flops(implied)} FLOPs, "
                    f"not {flops(compute)}; give two of the three"
                )
            compute = implied
        if not compute:
            raise ValueError("give two of params, tokens and flops, or flops alone")
        params = params or (compute / 6 / tokens if tokens else math.sqrt(compute / 6 / TOKENS_PER_PARAMETER))
        tokens = tokens or compute / 6 / params
        if min(params, tokens) < SMALLEST:
            raise ValueError(
                f"this means {short(params)} parameters on {short(tokens)} tokens, which is no training run; "
                "check the suffixes, as in 1.4B and 28B"
            )
        return Budget(round(params), round(tokens), compute)

    @model_validator(mode="after")
    def _possible(self) -> Self:
        self.resolve()
        return self


class RunSettings(BudgetSettings):
    """`anneal` is the last share of the run, over which the rate falls and the cut may be stricter."""

    anneal: Share | None = None

    @model_validator(mode="after")
    def _leaves_a_main_phase(self) -> Self:
        if (self.anneal or 0) > 0.5:
            raise ValueError("anneal is the last part of the run, up to 50%")
        return self


# Muennighoff et al. 2023: repeated tokens are worth geometrically less. These constants are cited from them.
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
