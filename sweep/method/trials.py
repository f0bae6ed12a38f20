"""A trial as the search asks for it, and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from keepline.sweep.method.arms import Arm
from keepline.sweep.method.ladder import Rung

# Seeds of different purposes never meet, so a confirmation or a backtest owes nothing to the race's luck.
CONFIRM_SEEDS = 100
BACKTEST_SEEDS = 1000
DECIDING_ROLES = ("race", "confirm")


@dataclass(frozen=True)
class Trial:
    """`epochs` is the arm's own E unless the trial asks about another budget.

    `early_share` of the tokens come first from what the arm discards. `weight_decay` overrides the recipe's.
    """

    arm: Arm
    rung: Rung
    seed: int
    role: str
    epochs: float
    weight_decay: float | None = None
    early_share: float = 0.0

    @property
    def unique_tokens(self) -> int:
        """A proxy gets d/E unique tokens, so that it repeats them as often as the real run would."""
        return max(1, round(self.rung.tokens / max(1.0, self.epochs)))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"arm": self.arm.to_json()}


def trials_of(arms: Sequence[Arm], rung: Rung, seeds: Sequence[int], role: str, **changes: Any) -> list[Trial]:
    return [Trial(arm, rung, seed, role, **{"epochs": arm.epochs} | changes) for seed in seeds for arm in arms]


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
