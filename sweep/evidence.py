"""The results of a sweep, sorted by what they were run to show."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from keepline.sweep.arms import Arm
from keepline.sweep.errors import TrialsFailed
from keepline.sweep.ladder import Rung
from keepline.sweep.statistics import Comparison
from keepline.sweep.suite import Score, Suite, compare
from keepline.sweep.trials import DECIDING_ROLES, Result

# Chosen: a small rung can misjudge a filter, so it may only screen out arms that lose by this much.
SCREENING_MARGIN = 0.015


def keeps_most(arms: Sequence[Arm]) -> Arm:
    return max(arms, key=lambda arm: (arm.unique_tokens, arm.rule.cut is None))


@dataclass(frozen=True)
class Standing:
    """The race on one rung. `earlier` is the race on the rung below."""

    rung: Rung
    results: Sequence[Result]
    suite: Suite
    earlier: "Standing | None" = None

    @classmethod
    def of(cls, results: Sequence[Result], rung: Rung, suite: Suite) -> "Standing":
        raced = [result for result in results if result.trial.role in DECIDING_ROLES]
        own = [result for result in raced if result.trial.rung == rung]
        if all(result.diverged for result in own):
            raise TrialsFailed("every trial diverged; lower trainer.learning_rate")
        below = max((one.trial.rung for one in raced if one.trial.rung < rung and not one.diverged), default=None)
        earlier = cls(below, [one for one in raced if one.trial.rung == below], suite) if below else None
        return cls(rung, own, suite, earlier)

    @cached_property
    def arms(self) -> dict[str, Arm]:
        return {result.trial.arm.id: result.trial.arm for result in self.results}

    @cached_property
    def score(self) -> Score:
        return self.suite.score(self.results)

    @cached_property
    def comparison(self) -> Comparison:
        return compare(self.results, self.score)

    @property
    def contenders(self) -> list[Arm]:
        return [self.arms[name] for name in self.comparison.contenders]

    @property
    def safest(self) -> Arm:
        """The arm that keeps the most, of those that are not ruled out."""
        return keeps_most(self.contenders)

    @cached_property
    def pick(self) -> Arm:
        return self.pick_by(self.comparison)

    def pick_by(self, comparison: Comparison) -> Arm:
        """A tie goes to the arm that keeps the most. Until the score is seen to matter, every contender is in it."""
        # Screening takes away the very arms that would show this rung that it does.
        matters = comparison.arms_differ or (
            self.earlier and any(map(self.earlier.hopeless, self.earlier.arms.values()))
        )
        tie = comparison.level_with_best if matters else comparison.contenders
        return keeps_most([self.arms[name] for name in tie])

    def hopeless(self, arm: Arm) -> bool:
        """The safest arm's stricter neighbour is spared: only this rung's cost of repetition may be against it."""
        means, spared = self.comparison.means, self.neighbours(self.safest, list(self.arms.values()))[1]
        if arm.id not in means or arm in (spared, *self.contenders):
            return False
        best = min(means.values())
        return means[arm.id] - best > SCREENING_MARGIN * abs(best)

    def neighbours(self, arm: Arm, among: Sequence[Arm]) -> tuple[Arm | None, Arm | None]:
        """The next looser and the next stricter arm of its family. No filter is the loosest of every family."""
        kin = [
            other
            for other in among
            if other.rule.dedup == arm.rule.dedup
            and (not other.rule.cut or not arm.rule.cut or other.family == arm.family)
        ]
        looser = [other for other in kin if other.unique_tokens > arm.unique_tokens]
        stricter = [other for other in kin if other.unique_tokens < arm.unique_tokens]
        return min(looser, key=lambda one: one.unique_tokens, default=None), keeps_most(stricter) if stricter else None
