"""A sampling plan: how often each piece of text is drawn, by source and score, in each phase of a run."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from keepline.rules import Cut, Portion
from keepline.sweep.method.budget import Array
from keepline.sweep.method.copies import Copies

# What a plan adds to a flat cut. Each has to beat the best plan of the kinds before it.
Extra = Literal["", "upsample", "rewrite", "anneal"]
EXTRAS: tuple[Extra, ...] = ("upsample", "rewrite", "anneal")
WHOLE_CORPUS = "all"

# Chosen: the shares of each source that the search for its own threshold tries.
LEVELS = (1.0, 0.65, 0.3)
MOST_SEARCHED = 13
# Chosen: an anneal keeps one of these shares of the text.
ANNEAL_SHARES = (0.7, 0.45, 0.25, 0.1)
# Chosen: a stricter level has to gain this share of the loss over a looser one.
WORTH_CUTTING = 0.001


@dataclass(frozen=True)
class SamplingPlan:
    """What is done with the text that a rule keeps. The default draws all of it evenly.

    `weights` are the sources' shares of the budget; without them each has its share of the text. `bands` are stricter
    cuts, strictest first: the best band is drawn `rise` times as often as the worst, for at most `cap` epochs.
    `rewrites` stand in for what the rule drops. The run's last phase draws only what passes `anneal`.
    `parent` is the arm that this one varies, and `levels` the share of each source that a search asked it to keep.
    """

    weights: Mapping[str, float] = field(default_factory=dict)
    bands: tuple[Cut, ...] = ()
    rise: float = 1.0
    cap: float | None = None
    rewrites: bool = False
    anneal: Cut | None = None
    parent: str = ""
    levels: Mapping[str, float] = field(default_factory=dict)

    @property
    def extra(self) -> Extra:
        return "anneal" if self.anneal else "rewrite" if self.rewrites else "upsample" if self.bands else ""


@dataclass(frozen=True)
class Part:
    """Text that is drawn evenly in one phase, for `share` of the whole run.

    `epochs` are this phase's passes over it, and `other_epochs` those of the other phase.
    """

    portion: Portion
    name: str
    phase: int
    share: float
    sample_tokens: int
    unique_tokens: int
    epochs: float
    other_epochs: float = 0.0
    copies: Copies = Copies()

    @property
    def source(self) -> str:
        return WHOLE_CORPUS if self.portion.source is None else self.portion.source

    def repeats(self, times: float, copies: float) -> float:
        """How often a run of `times` the budget meets the text of a token that it draws here."""
        return max(1.0, times * self.epochs) + times * (self.other_epochs + (self.epochs + self.other_epochs) * copies)


@dataclass(frozen=True)
class SourceDraw:
    """One source under one arm. `kept` is the share of its text, and `tokens` its part of the budget."""

    threshold: float | None
    kept: float
    unique_tokens: int
    tokens: int
    epochs: float
    repeats: float
    effective_tokens: int


@dataclass(frozen=True)
class Leg:
    """Part of the way from no filter's draws to an arm's, as a KL divergence. Arms on one `axis` share their fate."""

    axis: str
    length: float
    calibrated: bool = True


def passes(tokens: float, unique: Array, rates: Array, cap: float | None) -> Array:
    """The epochs of each band that spend `tokens` in proportion to `rates`. None is over `cap`, unless all must be."""
    most, capped = max(cap or math.inf, tokens / unique.sum()), np.zeros(len(unique), bool)
    for _ in unique:
        found = rates * (tokens - np.where(capped, most, 0) @ unique) / (rates @ (unique * ~capped))
        if not (over := ~capped & (found > most * (1 + 1e-9))).any():
            break
        capped |= over
    return np.asarray(np.where(capped, most, found))


def apportion(total: int, shares: Sequence[float]) -> list[int]:
    """Whole numbers in proportion to `shares` that add up to `total`."""
    ends = np.round(np.cumsum(shares) / np.sum(shares) * total).astype(np.int64)
    return list(map(int, np.diff(ends, prepend=0)))


def design(sources: Sequence[str]) -> list[dict[str, float]]:
    """An orthogonal array: each level of a source meets each level of any other equally often. The first cuts nothing.

    Nine plans serve up to four sources, and 27 up to thirteen.
    """
    rows = list(itertools.product(range(3), repeat=next(n for n in (1, 2, 3) if len(sources) <= (3**n - 1) // 2)))
    columns = sorted((row for row in rows if next(filter(None, row), 0) == 1), key=sum)
    levels = np.array(rows) @ np.array(columns[: len(sources)]).T % 3
    return [{source: LEVELS[level] for source, level in zip(sources, row, strict=True)} for row in levels]


def effects(tried: Sequence[Mapping[str, float]]) -> dict[str, Array]:
    """For each source, the weights on the plans' losses that give each stricter level's effect, if effects add up."""
    table = [[1, *(levels[source] == level for source in tried[0] for level in LEVELS[1:])] for levels in tried]
    return dict(zip(tried[0], np.split(np.linalg.pinv(np.array(table, float))[1:], len(tried[0])), strict=True))


def best_levels(tried: Sequence[Mapping[str, float]], losses: Sequence[float]) -> dict[str, float]:
    """Each source's level of least loss."""
    charges = WORTH_CUTTING * np.arange(len(LEVELS))
    return {name: LEVELS[np.argmin([0, *own @ losses] + charges)] for name, own in effects(tried).items()}
