"""Evaluations, and several of them as one lower-is-better score."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keepline.sweep.method.statistics import Comparison
from keepline.sweep.method.trials import Result

UNITS = {"bits_per_byte": "bits per byte", "accuracy": "error rate", "matthews": "one minus Matthews' correlation"}

Score = Callable[[Result], float]


# A text item is {"text"}, a question {"context", "answers", "right"}, and an example {"sentences", "label"}.
Item = dict[str, Any]


@dataclass(frozen=True)
class Evaluation:
    """`items` are in one seeded order, so that the first n of them are a fair sample. Held-out text is also kept
    as whole `documents`. `key` is a digest of what it asks. An arm that is forecast to lose more than `max_loss` of it
    to no filter is not picked.
    """

    name: str
    kind: str
    metric: str
    higher_is_better: bool
    items: tuple[Item, ...] = ()
    train: tuple[Item, ...] = ()
    documents: tuple[str, ...] = ()
    limit: int | None = None
    key: str = ""
    max_loss: float | None = None

    def count(self, tokens: int) -> int:
        """How many items proxies of `tokens` are asked. By default that costs a few percent of training."""
        wanted = self.limit or max(1000 if self.kind in ("pairs", "finetune") else 200, min(8000, tokens // 8000))
        return min(wanted, max(len(self.items), len(self.train)))

    def chance(self, count: int) -> float | None:
        """What guessing scores on the first `count` items, where the metric has such a level."""
        items = self.items[:count]
        if self.metric != "accuracy":
            return 0.0 if self.metric == "matthews" else None
        if self.kind == "finetune":
            labels = [item["label"] for item in items]
            return max(map(labels.count, set(labels))) / len(items)
        return 0.0 if self.kind == "completion" else sum(1 / len(item["answers"]) for item in items) / len(items)


def compare(results: Sequence[Result], score: Score) -> Comparison:
    """Diverged trials are left out."""
    scores: dict[str, dict[int, float]] = defaultdict(dict)
    for result in results:
        if not result.diverged:
            scores[result.trial.arm.id][result.trial.seed] = score(result)
    return Comparison(scores, {result.trial.arm.id: result.trial.epochs for result in results})


def value_of(evaluation: Evaluation, result: Result) -> float:
    return result.metrics[evaluation.name][evaluation.metric]


def loss_of(evaluation: Evaluation) -> Score:
    """One evaluation's own lower-is-better score."""
    if not evaluation.higher_is_better:
        return lambda result: value_of(evaluation, result)
    return lambda result: (evaluation.metric in UNITS) - value_of(evaluation, result)


def unit_of(evaluation: Evaluation) -> str:
    return UNITS.get(evaluation.metric, f"minus {evaluation.name}" if evaluation.higher_is_better else evaluation.name)


def at_chance(evaluation: Evaluation, results: Sequence[Result]) -> bool:
    """Whether no arm beats guessing by two standard errors of a test of that many items."""
    if evaluation.metric not in ("accuracy", "matthews") or not evaluation.items:
        return False
    count = min(len(evaluation.items), results[0].trial.items(evaluation.count))
    chance = evaluation.chance(count) or 0.0
    spread = 1.0 if evaluation.metric == "matthews" else math.sqrt(max(chance * (1 - chance), 1 / count))
    best = max(compare(results, lambda result: value_of(evaluation, result)).means.values())
    return best <= chance + 2 * spread / math.sqrt(count)


@dataclass(frozen=True)
class Suite:
    evaluations: Sequence[Evaluation]
    weights: Mapping[str, float]

    def deciding(self, results: Sequence[Result]) -> list[Evaluation]:
        return [one for one in self.evaluations if self.weights[one.name] and not at_chance(one, results)]

    def judging(self, results: Sequence[Result]) -> list[Evaluation]:
        """Those that decide, or all with a weight if every one is at chance."""
        return self.deciding(results) or [one for one in self.evaluations if self.weights[one.name]]

    def unit(self, results: Sequence[Result]) -> str:
        judging = self.judging(results)
        return unit_of(judging[0]) if len(judging) == 1 else "weighted relative loss"

    def score(self, results: Sequence[Result], among: Sequence[Evaluation] = ()) -> Score:
        """The score for the trials of one rung. Several evaluations each count as a ratio to the loosest arm's loss."""
        deciding = among or self.judging(results)
        if len(deciding) == 1:
            return loss_of(deciding[0])
        finished = [result for result in results if not result.diverged]
        loosest = max((result.trial.arm for result in finished), key=lambda arm: arm.unique_tokens)
        reference = [result for result in finished if result.trial.arm.id == loosest.id]
        levels = [float(np.mean([loss_of(one)(result) for result in reference])) for one in deciding]
        total = sum(self.weights[one.name] for one in deciding)

        def weighted(result: Result) -> float:
            return 1 + sum(
                self.weights[one.name] / total * (loss_of(one)(result) - level) / (abs(level) or 1.0)
                for one, level in zip(deciding, levels, strict=True)
            )

        return weighted
