"""Runs as the results that the forecast reads. Only runs of one size and the same settings are compared."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np

from keepline.errors import InputError
from keepline.sweep.config.runs import JoinedRuns, TableSettings
from keepline.sweep.history.runs import Run, Unused, runs_in
from keepline.sweep.history.tables import EXPERIMENT, read_table
from keepline.sweep.method.arms import NO_FILTER, Arm
from keepline.sweep.method.ladder import Rung
from keepline.sweep.method.suite import Evaluation
from keepline.sweep.method.trials import Result, Trial
from keepline.trainers.shapes import nearest_shape

# All chosen. Runs within these factors have the real run's epochs, one size, and one yield.
SAME_EPOCHS, SAME_RUN, SAME_YIELD = 1.15, 1.01, 1.1
# A loss in nats or bits lies in this range, and an accuracy seldom does.
LOSSES = (1.0, 15.0)
_LOSS_NAME = re.compile(r"loss|perplexity|ppl|bpb|bpc|bits|nll|entropy|error", re.I)
_SCORE_NAME = re.compile(r"acc|score|f1|bleu|rouge|match|pass|reward|win", re.I)
# A joined run's seeds are its own, even at the size of the study's proxies.
JOINED_SEEDS = 10_000


def evaluation_of(runs: Sequence[Run], settings: TableSettings) -> Evaluation:
    """A guess at the direction would name the worst arm, so only what is plainly a loss may go without one."""
    name, values = settings.metric, [run.value for run in runs]
    if settings.higher_is_better is None and not _LOSS_NAME.search(name):
        sizes = np.log([run.params * run.tokens for run in runs])
        rises = np.ptp(sizes) > 1 and np.cov(sizes, values)[0, 1] > 0
        if rises or _SCORE_NAME.search(name) or not LOSSES[0] < min(values) <= max(values) < LOSSES[1]:
            raise InputError(
                f"say which way {name!r} points: add higher_is_better=true for a score, "
                "or higher_is_better=false for a loss"
            )
    is_accuracy = settings.higher_is_better and 0 <= min(values) <= max(values) <= 1
    return Evaluation(name, "reported", "accuracy" if is_accuracy else "reported", bool(settings.higher_is_better))


def _groups(runs: Sequence[Run]) -> dict[tuple[Rung, tuple[str, ...]], list[Run]]:
    groups, rung = defaultdict(list), None
    for run in sorted(runs, key=lambda run: (run.params, run.tokens)):
        if not rung or run.params > SAME_RUN * rung.params or not 1 / SAME_RUN <= run.tokens / rung.tokens <= SAME_RUN:
            rung = Rung(max(1, round(run.params)), max(1, round(run.tokens)), nearest_shape(run.params))
        groups[rung, run.settings].append(run)
    return groups


def _epochs(run: Run) -> float:
    return max(1.0, run.tokens / run.unique_tokens)


def results_of(
    runs: Sequence[Run], arms: Mapping[str, Arm], evaluation: Evaluation, unused: Unused, first_seed: int = 0
) -> list[Result]:
    """Runs are compared within a seed, so each group gets seeds of its own.

    Those without a seed that every arm shares are paired by their order, which is as good as any pairing.
    """
    groups, results = _groups(runs), list[Result]()
    met = {run.arm for own in groups.values() for run in own if len({other.arm for other in own}) > 1}
    for (rung, _), own in groups.items():
        if own[0].arm not in met or len({(run.arm, round(_epochs(run), 1)) for run in own}) < 2:
            unused.places["no other cut has its size and settings"] += [run.place for run in own]
            continue
        paired = bool(
            set.intersection(*({run.seed for run in own if run.arm == name} for name in {one.arm for one in own}))
        )
        # Confirming runs are kept from choosing only where others can choose among all of these arms.
        can_spare = {run.arm for run in own if not run.confirms} == {run.arm for run in own}
        seen, seeds = Counter[object](), defaultdict[object, int](count(first_seed + len(results)).__next__)
        for run in own:
            arm, epochs = arms[run.arm], _epochs(run)
            matched = abs(math.log(epochs / max(1.0, arm.epochs))) <= math.log(SAME_EPOCHS)
            seen[cell := (arm.id, matched or epochs, paired and run.seed)] += 1
            seed = seeds[paired and run.seed, seen[cell]]
            role = "confirm" if run.confirms and can_spare else "race" if matched else "map"
            trial = Trial(arm, rung, seed, role, run.tokens / run.unique_tokens)
            metrics = {evaluation.name: {evaluation.metric: run.value}}
            results.append(Result(trial, metrics, rung.tokens, trial.unique_tokens))
    return results


def _arm_of(run: Run, arms: Sequence[Arm]) -> Arm | None:
    """By name or threshold, or else by the nearest yield."""
    named = [arm for arm in arms if arm.id == run.arm or (run.threshold is not None and arm.threshold == run.threshold)]
    if named or not run.share or run.threshold is not None or run.arm == NO_FILTER:
        return next(iter(named), None)
    apart = {abs(math.log(arm.share / run.share)): arm for arm in reversed(arms) if arm.rule.cut}
    return apart[min(apart)] if apart and min(apart) < math.log(SAME_YIELD) else None


def joined_results(
    settings: JoinedRuns, arms: Sequence[Arm], deciding: Sequence[Evaluation]
) -> tuple[list[Result], list[str]]:
    """The runs that a study's config names, as results for its own arms, and what there is to say of them."""
    if bool(settings.path) == bool(settings.experiment):
        raise InputError("runs: give a path or an experiment")
    table, unused = read_table(settings.path or f"{EXPERIMENT}{settings.experiment}", settings), Unused()
    runs = runs_in(table, settings, unused)
    if len(deciding) > 1 or evaluation_of(runs, settings).higher_is_better != deciding[0].higher_is_better:
        raise InputError("runs.metric must stand for the study's one deciding evaluation, and point the same way")
    known = {run.arm: arm for run in runs if (arm := _arm_of(run, arms))}
    for run in (run for run in runs if run.arm not in known):
        unused.places["its cut is not among filter.thresholds"].append(run.place)
    results = results_of([run for run in runs if run.arm in known], known, deciding[0], unused, JOINED_SEEDS)
    return results, [f"The forecast also rests on {len(results)} runs from {table.name}.", *unused.sentences()]
