"""Why a race's winner may not be the real run's, and the run that would settle it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keepline.sweep.method.arms import Arm, keeps_most
from keepline.sweep.method.budget import Budget
from keepline.sweep.method.ladder import FIRST_SEEDS, Ladder, Rung
from keepline.sweep.method.leaderboard import Leaderboard
from keepline.sweep.method.statistics import Comparison
from keepline.sweep.method.transfer import published_cost
from keepline.sweep.method.trials import DECIDING_ROLES, Result
from keepline.trainers.shapes import nearest_shape

# Chosen: arms whose published costs differ by less than this are not worth a probe.
NEGLIGIBLE_COST = 0.001


def probe_epochs(board: Leaderboard, baseline: Arm) -> float | None:
    """How often to repeat the no-filter arm to learn the proxy's own cost over the range that matters."""
    stricter = board.neighbours(board.pick, list(board.arms.values()))[1]
    epochs = (stricter or board.pick).epochs
    return epochs if published_cost(epochs) - published_cost(baseline.epochs) > NEGLIGIBLE_COST else None


def rival_at_scale(board: Leaderboard, baseline: Arm, probes: Sequence[Result]) -> Arm | None:
    """The arm that would take over if the proxy's cost of repetition were swapped for the published one.

    Without a probe the proxy's cost is taken as nil, which is the hardest case for a strict pick.
    """
    comparison, probes = board.comparison, [probe for probe in probes if not probe.diverged]
    level, felt, reach = abs(min(comparison.means.values())), 0.0, np.inf
    if probes and baseline.id in comparison.scores:
        own, reach = comparison.scores[baseline.id], probes[0].trial.epochs
        cost = np.mean(
            [board.score(probe) - own.get(probe.trial.seed, comparison.means[baseline.id]) for probe in probes]
        )
        felt = max(0.0, float(cost)) / level / (published_cost(reach) - published_cost(baseline.epochs))

    def shift(arm: Arm) -> float:
        return level * (published_cost(arm.epochs) - felt * published_cost(min(arm.epochs, reach)))

    # Beyond the probe the proxy's cost is not known, so those arms cannot be adjusted fairly.
    arms = {name: arm for name, arm in board.arms.items() if arm.epochs <= max(reach, board.pick.epochs)}
    shifted = {
        name: {seed: value + shift(arm) for seed, value in comparison.scores.get(name, {}).items()}
        for name, arm in arms.items()
    }
    swapped = Comparison(shifted, {name: arm.epochs for name, arm in arms.items()})
    # A tie that was there already changes nothing. Losing the lead to an arm that had been beaten does.
    if board.pick.id not in swapped.contenders:
        return keeps_most([arms[name] for name in swapped.contenders])
    return None if swapped.leader in comparison.contenders else arms[swapped.leader]


def narrowly_beaten(board: Leaderboard) -> Arm | None:
    """A looser arm that the pick leads by less than the published cost of the pick's extra repeats.

    Measured: at ten epochs a proxy overrated a filter by about that much, far more than its seeds differed.
    """
    comparison, pick = board.comparison, board.pick
    level = abs(comparison.means[pick.id])
    close = [
        arm
        for name, arm in board.arms.items()
        if name in comparison.scores
        and 0
        < comparison.gain(pick.id, name).value
        < level * (published_cost(pick.epochs) - published_cost(arm.epochs))
    ]
    return keeps_most(close) if close else None


@dataclass(frozen=True)
class NextRun:
    """The run that would settle the verdict, and the `sweep.flops` that would allow it."""

    arms: list[str]
    params: int
    tokens: int
    seeds: int
    flops: float

    @classmethod
    def on(cls, rung: Rung, arms: Sequence[str], seeds: int) -> "NextRun":
        distinct = list(dict.fromkeys(arms))
        return cls(distinct, rung.params, rung.tokens, seeds, len(distinct) * seeds * rung.flops)


def _about_trials(top: Leaderboard, ladder: Ladder) -> list[str]:
    doubts = []
    if not top.suite.deciding(top.results):
        doubts.append("every deciding evaluation is at chance level for models this small")
    if ladder.shortened:
        doubts.append("the allowance was too small to keep the real run's tokens per parameter")
    if diverged := sorted({result.trial.arm.id for result in top.results if result.diverged}):
        doubts.append(f"trials of {', '.join(diverged)} diverged and were left out")
    return doubts


def _about_confirmation(top: Leaderboard, baseline: Arm) -> list[str]:
    """A filter that won the race must also beat no filter on seeds that had no part in choosing it."""
    pick = top.pick
    fresh = {result.trial.seed for result in top.results if result.trial.role == "confirm" and result.trial.arm == pick}
    if pick.id == baseline.id:
        return []
    if not fresh:
        return [f"{pick.id} has not been confirmed on fresh seeds"]
    held = top.comparison.gain(pick.id, baseline.id, fresh).value > 0
    return [] if held else [f"on fresh seeds {pick.id} did not beat {baseline.id}"]


def _about_ladder(top: Leaderboard, lower: Leaderboard, own_search: bool) -> list[str]:
    doubts = []
    common = set(top.comparison.scores) & set(lower.comparison.scores)
    unbeaten_on_top = set(top.comparison.contenders)
    if unbeaten_on_top <= common and not unbeaten_on_top & set(lower.comparison.contenders):
        doubts.append(f"the winner is still moving with model size, from {lower.pick.id} to {top.pick.id}")
    for name, arm in lower.arms.items():
        if own_search and name not in top.arms and not lower.hopeless(arm):
            doubts.append(f"{name} was screened out under other evaluations; set sweep.search_again: true")
    return doubts


def _narrow_lead(top: Leaderboard) -> tuple[Arm, str] | None:
    """A beaten arm that the real run may still prefer, and why."""
    if rival := narrowly_beaten(top):
        return rival, "its extra repeats may cost a larger model"
    if rival := top.may_overtake:
        return rival, "the step from a proxy to the real run can take back"
    return None


def find_doubts(
    results: Sequence[Result],
    top: Leaderboard,
    lower: Leaderboard | None,
    baseline: Arm,
    ladder: Ladder,
    budget: Budget,
    own_search: bool,
) -> tuple[list[str], NextRun | None]:
    comparison, pick = top.comparison, top.pick
    doubts = _about_trials(top, ladder) + (_about_confirmation(top, baseline) if own_search else [])
    contested, settling = [baseline.id, pick.id, *comparison.contenders], ladder.next or ladder.top
    if lower:
        doubts += _about_ladder(top, lower, own_search) if top.suite.deciding(lower.results) else []
        contested.append(lower.pick.id)

    probes = [result for result in results if result.trial.role == "probe"]
    if top.scales and (rival := rival_at_scale(top, baseline, probes)):
        doubts.append(f"at the cost of repetition measured in published large runs, {rival.id} would win")
        contested.append(rival.id)
    elif top.scales and len(comparison.contenders) == 1 and (narrow := _narrow_lead(top)):
        doubts.append(f"its lead over {narrow[0].id} is less than {narrow[1]}")
        contested.append(narrow[0].id)
        # A larger proxy with the same lead would meet the same doubt.
        settling = Rung(budget.params, budget.tokens, nearest_shape(budget.params))
    if len({result.trial.arm.id for result in results if result.trial.role in DECIDING_ROLES}) == 1:
        doubts.append("there was no other arm to compare with")

    next_run = NextRun.on(settling, contested, 2 * FIRST_SEEDS) if doubts else None
    if pick != top.safest:
        doubts.append(f"{top.safest.id} keeps more and is probably worse, but is not ruled out")
        seeds = comparison.seeds_to_separate(comparison.contenders[0], top.safest.id)
        next_run = next_run or NextRun.on(ladder.top, comparison.contenders, seeds)
    return doubts, next_run
