"""How long a sweep takes on the devices at hand."""

from dataclasses import dataclass

import numpy as np

from keepline.sweep.method.ladder import Rung

# One worker's FLOPs a second by a model's parameters. Measured roughly on an EPYC core; a guess for an H100.
USUAL_PACE = {
    "cpu": {4e4: 2.5e10, 1e5: 5e10, 5e5: 1.1e11, 2e6: 1.5e11},
    "cuda": {1e5: 8e12, 5e5: 3e13, 2e6: 8e13, 8e6: 2e14, 1e8: 4e14},
}
# Measured: starting Ray and MLflow, compiling once and writing the report take about so many seconds.
START_SECONDS = 45.0
# Measured: workers train for this share of the rest. They also evaluate, and wait for the end of each round.
BUSY_SHARE = 0.8
# Chosen: a stack fills a GPU once its step has so many tokens.
STACK_TOKENS, MOST_STACKED = 2**18, 32


def stack_size(device: str, batch_tokens: int) -> int:
    """How many trials to train as one model. A core is full with one."""
    return 1 if device == "cpu" else min(MOST_STACKED, max(1, STACK_TOKENS // batch_tokens))


@dataclass(frozen=True)
class Pace:
    """`flops` a second, of all `workers` together. `kind` is torch's word for the device."""

    kind: str
    name: str
    workers: int
    flops: float
    measured: bool

    @classmethod
    def usual(cls, kind: str, name: str, workers: int, rung: Rung) -> Pace:
        known = USUAL_PACE.get(kind, USUAL_PACE["cpu"])
        each = np.exp(np.interp(np.log(rung.params), np.log(list(known)), np.log(list(known.values()))))
        return cls(kind, name, workers, workers * float(each), False)

    def seconds(self, flops: float) -> float:
        return START_SECONDS + flops / self.flops / BUSY_SHARE

    def flops_in(self, seconds: float) -> float:
        return max(0.0, seconds - START_SECONDS) * self.flops * BUSY_SHARE
