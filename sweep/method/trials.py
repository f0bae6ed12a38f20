"""A trial as the search asks for it, and its result."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

from keepline.sweep.method.arms import Arm
from keepline.sweep.method.ladder import Rung

# Seeds of different purposes never meet, so a confirmation or a backtest owes nothing to the race's luck.
CONFIRM_SEEDS = 100
BACKTEST_SEEDS = 1000
DECIDING_ROLES = ("race", "confirm")
# The optional checks change the recipe or the filter, so they say nothing of the real run.
FORECAST_ROLES = (*DECIDING_ROLES, "probe", "map")
STAGED_TOKENS, STAGED_PER_TRIAL = 50_000_000, 3


def staged_share(tokens: int, rung: Rung) -> float:
    """A trial draws its spans from this seeded share of an arm's `tokens`, so that a large arm is not all tokenised."""
    wanted = max(STAGED_TOKENS, STAGED_PER_TRIAL * rung.tokens)
    return min(1.0, 2.0 ** math.ceil(math.log2(wanted / max(1, tokens))))


@dataclass(frozen=True)
class Trial:
    """`epochs` is the arm's own E unless the trial asks about another budget.

    `early_share` of the tokens come first from what the arm discards. `weight_decay` overrides the recipe's.
    `scored_as` is the length of run whose count of items it is scored on, so that every rung is asked the same.
    """

    arm: Arm
    rung: Rung
    seed: int
    role: str
    epochs: float
    weight_decay: float | None = None
    early_share: float = 0.0
    scored_as: int | None = None

    @property
    def repeats(self) -> float:
        return self.arm.repeats_at(self.epochs)

    def items(self, count: Callable[[int], int]) -> int:
        """How many items it is asked, given `Evaluation.count`."""
        return count(self.scored_as or self.rung.tokens)

    @property
    def unique_tokens(self) -> int:
        """A proxy gets so few that it meets a text as often as the real run would.

        It meets the near-copies that its own text holds, and makes up for the rest of the pool's by further passes.
        """
        met, copies = min(1.0, self.epochs), self.arm.copies
        hidden = (1 + met * copies.pool) / (1 + met * copies.read * staged_share(self.arm.sample_tokens, self.rung))
        return max(1, round(self.rung.tokens / max(1.0, self.epochs) / hidden))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"arm": self.arm.to_json()}


def trials_of(arms: Sequence[Arm], rung: Rung, seeds: Sequence[int], role: str, **changes: Any) -> list[Trial]:
    return [replace(Trial(arm, rung, seed, role, arm.epochs), **changes) for seed in seeds for arm in arms]


@dataclass(frozen=True)
class Result:
    """`metrics` holds every metric of each evaluation, by name. A diverged trial has none."""

    trial: Trial
    metrics: Mapping[str, Mapping[str, float]]
    tokens_trained: int
    unique_tokens: int
    diverged: bool = False
    key: str = ""
    seconds: float = 0.0
    hardware: str = ""
    curve: Sequence[Sequence[float]] = field(default=())

    @property
    def epochs(self) -> float:
        return self.tokens_trained / self.unique_tokens


class TrialRunner(Protocol):
    """Where the search gets its evidence."""

    def train(self, trials: Sequence[Trial]) -> list[Result]:
        """A result for each trial, in order, training only those that have no record."""

    def available_tokens(self, arm: Arm, rung: Rung) -> float:
        """How many unique tokens a trial of `arm` can be given."""

    def at_share(self, like: Arm, share: float, known: Sequence[Arm]) -> Arm | None:
        """A new arm of `like`'s family, if there can be one."""

    def control(self, like: Arm) -> Arm:
        """A random filter with the yield of `like`."""
