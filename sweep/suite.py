"""Several evaluations as one lower-is-better score."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from keepline.filtering.store import digest
from keepline.sweep.config import EvalSettings
from keepline.sweep.evaluations import Evaluation
from keepline.sweep.statistics import Comparison
from keepline.sweep.trials import Result

UNITS = {"bits_per_byte": "bits per byte", "accuracy": "error rate", "matthews": "one minus Matthews' correlation"}

Score = Callable[[Result], float]


def weights_of(settings: Mapping[str, EvalSettings]) -> dict[str, float]:
    """The first evaluation decides unless weights are given; one without a weight is only watched."""
    weights = {name: one.weight or 0.0 for name, one in settings.items()}
    if not any(weights.values()):
        weights[next(name for name, one in settings.items() if one.weight is None)] = 1.0
    return weights


def target_of(settings: Mapping[str, EvalSettings], keys: Sequence[str]) -> str:
    """A digest of all that the deciding evaluations ask. `keys` stand for their content, in order."""
    weights = weights_of(settings)
    return digest(
        sorted(
            repr((key, one.metric, one.higher_is_better, one.limit, weights[name] / sum(weights.values())))
            for (name, one), key in zip(settings.items(), keys, strict=True)
            if weights[name]
        )
    )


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
    count = min(len(evaluation.items), evaluation.count(results[0].trial.rung.tokens))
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

    def is_decoder_loss(self, results: Sequence[Result], objective: str) -> bool:
        """What is known of larger runs was measured on a decoder's loss, and carries over to nothing else."""
        deciding = self.deciding(results)
        return objective == "causal" and bool(deciding) and not any(one.higher_is_better for one in deciding)

    def unit(self, results: Sequence[Result]) -> str:
        deciding = self.deciding(results)
        return unit_of(deciding[0]) if len(deciding) == 1 else "weighted relative loss"

    def score(self, results: Sequence[Result]) -> Score:
        """The score for the trials of one rung. Several evaluations each count as a ratio to the loosest arm's loss."""
        deciding = self.deciding(results)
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
