"""Which small models stand in for the real run. Every rung keeps the real run's tokens per parameter."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import Field, model_validator

from keepline.errors import InputError
from keepline.quantities import Quantity, Share, flops
from keepline.settings import Settings
from keepline.sweep.method.budget import Budget, training_flops
from keepline.trainers.recipe import Recipe
from keepline.trainers.shapes import Shape, nearest_shape

# Chosen: about 20 minutes on two CPU cores. No GPU has been timed.
DEFAULT_FLOPS = {"cpu": 1e14, "mps": 1e14, "cuda": 3e17}
# Chosen: how much of the loss a user can afford to miss by, unless they say.
TOLERANCE = 0.005
FIRST_SEEDS = 2
MAP_TRIALS = 9
LOWER_RUNG_IS_CHEAPER = 4
# The grid's steps are about 1.5 apart, so its nearest size is within this factor of any target that it covers.
SAME_SIZE = 1.3
FEWEST_TOKENS = 20_000


class SweepSettings(Settings):
    tolerance: Share = TOLERANCE
    seeds: int = Field(3, ge=1, le=100)
    confirm: int = Field(2, ge=1, le=100)
    flops: Quantity | None = None
    hours: Quantity | None = None
    refine: bool | None = None
    map: bool = True
    control: bool = False
    curriculum: Share | None = None
    check_weight_decay: float | None = Field(None, ge=0)
    max_epochs: Quantity = 50
    search_again: bool = False
    backtest_seeds: int | None = Field(None, ge=1, le=100)

    @model_validator(mode="after")
    def _one_allowance(self) -> Self:
        if self.flops and self.hours:
            raise ValueError("give flops or hours, not both")
        return self


@dataclass(frozen=True, order=True)
class Rung:
    params: int
    tokens: int
    shape: Shape

    @property
    def flops(self) -> float:
        return training_flops(self.params, self.tokens)

    @classmethod
    def of(cls, shape: Shape, tokens: float, recipe: Recipe) -> Rung:
        """`tokens` is rounded down to whole batches, so that every arm trains on exactly as many."""
        batch = recipe.batch(shape, tokens)
        whole = max(1, int(tokens // batch)) * batch
        return cls(shape.params, whole, shape) if recipe.batch(shape, whole) == batch else cls.of(shape, whole, recipe)


@dataclass(frozen=True)
class Ladder:
    """`grid` is every rung up to `top`. The search starts on `top`, and may also use `next`.

    `shortened` means that the allowance could not keep the real run's tokens per parameter.
    """

    top: Rung
    grid: tuple[Rung, ...]
    allowance: float
    is_real: bool = False
    shortened: bool = False
    next: Rung | None = None


def real_rung(budget: Budget, recipe: Recipe, shapes: Sequence[Shape]) -> Rung | None:
    """The real budget on the nearest model of the grid, if the grid has one that near."""
    shape = nearest_shape(budget.params, shapes)
    too_far = abs(math.log(shape.params / budget.params)) > math.log(SAME_SIZE) and budget.params > shapes[0].params
    return None if too_far else Rung.of(shape, budget.tokens, recipe)


def trials_wanted(arms: int, sweep: SweepSettings) -> float:
    """In top-rung trials: the most that the race, the confirmation and the options are likely to take."""
    race = arms * min(sweep.seeds, 3) + 2 * sweep.confirm + arms * FIRST_SEEDS / LOWER_RUNG_IS_CHEAPER / 1.5
    return race + MAP_TRIALS * sweep.map + trials_for_checks(sweep)


def trials_for_checks(sweep: SweepSettings) -> int:
    extra_arms = sweep.control + (sweep.curriculum is not None) + 3 * (sweep.check_weight_decay is not None)
    return extra_arms * FIRST_SEEDS


def choose_ladder(
    budget: Budget,
    arms: int,
    sweep: SweepSettings,
    recipe: Recipe,
    shapes: Sequence[Shape],
    default_flops: float,
    params: float | None = None,
    trained: Collection[tuple[int, int]] = (),
) -> Ladder:
    """`params` pins the top rung. Rungs in `trained` (parameters, tokens) are preferred, so no trial is wasted."""
    real = real_rung(budget, recipe, shapes)
    smaller = [shape for shape in shapes if shape.params < (real.params if real else budget.params)]
    rungs = [Rung.of(shape, shape.params * budget.tokens_per_parameter, recipe) for shape in smaller]
    rungs += [real] if real else []
    wanted, first_round = trials_wanted(arms, sweep), arms * min(sweep.seeds, FIRST_SEEDS)
    done = [rung for rung in rungs if (rung.params, rung.tokens) in trained]

    allowance, shortened = sweep.flops or default_flops, False
    if params:
        top = min(rungs, key=lambda rung: abs(math.log(rung.params / params)))
        allowance = sweep.flops or top.flops * (wanted + arms * max(0, sweep.seeds - 3) + 2 * FIRST_SEEDS)
        if first_round * top.flops > allowance:
            raise InputError(
                f"{first_round} trials of trainer.params take {flops(first_round * top.flops)} FLOPs; "
                "raise sweep.flops or leave it out"
            )
    else:
        fitting = [rung for rung in rungs if wanted * rung.flops <= allowance]
        fitting += [rung for rung in (rungs[0], *done) if first_round * rung.flops <= allowance]
        fitting += [real] if real and arms * min(sweep.seeds, 3) * real.flops <= allowance else []
        if fitting:
            top = max(fitting)
        else:
            tokens = allowance / (first_round + 2 * sweep.confirm) / training_flops(rungs[0].params, 1)
            if tokens < FEWEST_TOKENS:
                needed = flops(wanted * rungs[0].flops)
                raise InputError(
                    f"sweep.flops of {flops(allowance)} is too little for {arms} cuts; give it {needed} or more"
                )
            top, shortened = Rung.of(rungs[0].shape, tokens, recipe), True

    below = [rung for rung in rungs if rung.params < top.params]
    above = [rung for rung in rungs if rung.flops >= top.flops * LOWER_RUNG_IS_CHEAPER / 2 or rung == real != top]
    return Ladder(top, (*below, top), allowance, top == real, shortened, min(above, default=None))
