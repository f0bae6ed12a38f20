"""Why a race's winner may not be the real run's, and the run that would settle it."""

from collections.abc import Sequence
from dataclasses import dataclass

from keepline.sweep import repetition
from keepline.sweep.arms import Arm
from keepline.sweep.budget import Budget
from keepline.sweep.evidence import Standing
from keepline.sweep.ladder import FIRST_SEEDS, Ladder, Rung
from keepline.sweep.trials import DECIDING_ROLES, Result
from keepline.trainers.shapes import nearest_shape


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


def _about_trials(top: Standing, ladder: Ladder) -> list[str]:
    doubts = []
    if not top.suite.deciding(top.results):
        doubts.append("every deciding evaluation is at chance level for models this small")
    if ladder.shortened:
        doubts.append("the allowance was too small to keep the real run's tokens per parameter")
    if diverged := sorted({result.trial.arm.id for result in top.results if result.diverged}):
        doubts.append(f"trials of {', '.join(diverged)} diverged and were left out")
    return doubts


def _about_confirmation(top: Standing, baseline: Arm) -> list[str]:
    """A filter that won the race must also beat no filter on seeds that had no part in choosing it."""
    pick = top.pick
    fresh = {result.trial.seed for result in top.results if result.trial.role == "confirm" and result.trial.arm == pick}
    if pick.id == baseline.id:
        return []
    if not fresh:
        return [f"{pick.id} has not been confirmed on fresh seeds"]
    held = top.comparison.gain(pick.id, baseline.id, fresh).value > 0
    return [] if held else [f"on fresh seeds {pick.id} did not beat {baseline.id}"]


def _about_ladder(top: Standing, lower: Standing, own_search: bool) -> list[str]:
    doubts = []
    common = set(top.comparison.scores) & set(lower.comparison.scores)
    standing_on_top = set(top.comparison.contenders)
    if standing_on_top <= common and not standing_on_top & set(lower.comparison.contenders):
        doubts.append(f"the winner is still moving with model size, from {lower.pick.id} to {top.pick.id}")
    for name, arm in lower.arms.items():
        if own_search and name not in top.arms and not lower.hopeless(arm):
            doubts.append(f"{name} was screened out under other evaluations; set sweep.search_again: true")
    return doubts


def _narrow_lead(top: Standing) -> tuple[Arm, str] | None:
    """A beaten arm that the real run may still prefer, and why."""
    if rival := repetition.narrowly_beaten(top):
        return rival, "its extra repeats may cost a larger model"
    if rival := top.may_overtake:
        return rival, "the step from a proxy to the real run can take back"
    return None


def find_doubts(
    results: Sequence[Result],
    top: Standing,
    lower: Standing | None,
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
    if top.scales and (rival := repetition.rival_at_scale(top, baseline, probes)):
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
