"""A trial as the search asks for it, and its result."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

from keepline.rules import Portion, Tier
from keepline.sweep.method.arms import Arm
from keepline.sweep.method.ladder import Rung
from keepline.sweep.method.sampling import Part, apportion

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
class Draw:
    """What a proxy takes of one part. The real run would meet `met_share` of the part in this phase, and has met
    `seen_share` of it before.
    """

    portion: Portion
    phase: int
    tokens: int
    unique_tokens: int
    met_share: float
    seen_share: float = 0.0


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

    def _draw(self, part: Part, tokens: int) -> Draw:
        """A proxy gets so few unique tokens that it meets a text as often as the real run would.

        It meets the near-copies that its own text holds, and makes up for the rest of the pool's by further passes.
        """
        epochs, earlier = (self.epochs * (own / self.arm.epochs) for own in (part.epochs, part.other_epochs))
        met, copies = min(1.0, epochs), part.copies
        hidden = (1 + met * copies.pool) / (1 + met * copies.read * staged_share(part.sample_tokens, self.rung))
        unique = max(1, round(tokens / max(1.0, epochs) / hidden))
        return Draw(part.portion, part.phase, tokens, unique, met, min(1.0, earlier) * part.phase)

    def draws(self, batch: int = 1) -> list[Draw]:
        """They add up to the rung's tokens, and a second phase begins at a whole `batch`."""
        arm, tokens, draws = self.arm, self.rung.tokens, []
        last = min(tokens - batch, max(1, round(arm.last_share * tokens / batch)) * batch) if arm.last_share else 0
        for phase, total in enumerate((tokens - last, last)):
            if parts := [part for part in arm.drawn if part.phase == phase]:
                counts = apportion(total, [part.share for part in parts])
                draws += [self._draw(part, count) for part, count in zip(parts, counts, strict=True) if count]
        if not (early := round(tokens * self.early_share)):
            return draws
        # The discards shrink by the same factor as what is kept.
        (kept,), discards = draws, tokens / self.epochs * (1 - arm.share) / arm.share
        late = replace(kept, phase=1, tokens=tokens - early, unique_tokens=min(kept.unique_tokens, tokens - early))
        return [Draw(Portion(arm.rule, Tier.LOWER), 0, early, max(1, round(min(early, discards))), 1.0), late]

    @property
    def unique_tokens(self) -> int:
        return round(sum(draw.unique_tokens * (1 - draw.seen_share) for draw in self.draws()))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"arm": self.arm.to_json()}


def trials_of(arms: Sequence[Arm], rung: Rung, seeds: Sequence[int], role: str, **changes: Any) -> list[Trial]:
    return [replace(Trial(arm, rung, seed, role, arm.epochs), **changes) for seed in seeds for arm in arms]


def flops_of(trials: Sequence[Trial], branches: bool) -> float:
    """With `branches`, anneals of one arm train what comes before their last phase once for each seed."""
    trunks: dict[object, float] = {}
    for index, trial in enumerate(trials):
        arm = trial.arm
        shared = (arm.plan.parent if arm.plan.anneal else arm.id, trial.rung, trial.seed, trial.epochs / arm.epochs)
        trunks[shared if branches and arm.last_share else index] = trial.rung.flops * (1 - arm.last_share)
    return sum(trunks.values()) + sum(trial.rung.flops * trial.arm.last_share for trial in trials)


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

    def available_tokens(self, trial: Trial) -> float:
        """How many unique tokens it could be given, in the proportions that it wants them."""

    def at_share(self, like: Arm, share: float, known: Sequence[Arm]) -> Arm | None:
        """A new arm of `like`'s family, if there can be one."""

    def control(self, like: Arm) -> Arm:
        """A random filter with the yield of `like`."""

    def at_levels(self, like: Arm, levels: Mapping[str, float], known: Sequence[Arm]) -> Arm | None:
        """A new arm with the weights of `like` that keeps these shares of the sources, if there can be one."""

    def anneals(self, arm: Arm) -> list[Arm]:
        """Arms that end the run of `arm` on stricter cuts."""
