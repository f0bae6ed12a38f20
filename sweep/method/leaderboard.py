"""The results of a sweep, sorted by what they were run to show."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from keepline.errors import TrialsFailed
from keepline.sweep.method import transfer
from keepline.sweep.method.arms import Arm, keeps_most
from keepline.sweep.method.ladder import Ladder, Rung
from keepline.sweep.method.statistics import Comparison
from keepline.sweep.method.suite import Score, Suite, compare
from keepline.sweep.method.trials import DECIDING_ROLES, Result

# Chosen: a small rung can misjudge a filter, so it may only screen out arms that lose by this much.
SCREENING_MARGIN = 0.015
# Chosen: an arm that trails by this many standard errors is still the better one three times in ten.
TIE_ERRORS = 0.5


def _ties(comparison: Comparison, best: Arm, arm: Arm, scales: bool) -> bool:
    """A proxy's tie is what the real run is expected to take back, with a narrow floor for arms of like yield."""
    width = TIE_ERRORS * comparison.gain(best.id, arm.id).error
    if scales:
        width = max(width / 2, transfer.drift(comparison, best, arm))
    return comparison.lead(best.id, arm.id) <= width + 1e-12


@dataclass(frozen=True)
class Leaderboard:
    """The race on one rung. `earlier` is the race on the rung below.

    `scales` means that it stands in for a run of another size, and that what is known of such steps applies.
    """

    rung: Rung
    results: Sequence[Result]
    suite: Suite
    earlier: "Leaderboard | None" = None
    scales: bool = False

    @classmethod
    def of(cls, results: Sequence[Result], rung: Rung, suite: Suite) -> "Leaderboard":
        raced = [result for result in results if result.trial.role in DECIDING_ROLES]
        own = [result for result in raced if result.trial.rung == rung]
        if all(result.diverged for result in own):
            raise TrialsFailed("every trial diverged; lower trainer.learning_rate")
        below = max((one.trial.rung for one in raced if one.trial.rung < rung and not one.diverged), default=None)
        earlier = cls(below, [one for one in raced if one.trial.rung == below], suite) if below else None
        return cls(rung, own, suite, earlier)

    @classmethod
    def on_top(cls, results: Sequence[Result], ladder: Ladder, suite: Suite, objective: str) -> "Leaderboard":
        top = cls.of(results, ladder.top, suite)
        return replace(top, scales=not ladder.is_real and suite.is_decoder_loss(top.results, objective))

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
        return self.pick_by(self.comparison, self.scales)

    def pick_by(self, comparison: Comparison, scales: bool) -> Arm:
        """A tie goes to the arm that keeps the most. Until the score is seen to matter, every contender is in it."""
        # Screening takes away the very arms that would show this rung that it does.
        matters = comparison.arms_differ or (
            self.earlier and any(map(self.earlier.hopeless, self.earlier.arms.values()))
        )
        contenders = [self.arms[name] for name in comparison.contenders]
        return keeps_most([arm for arm in contenders if not matters or _ties(comparison, contenders[0], arm, scales)])

    @property
    def may_overtake(self) -> Arm | None:
        """The arm that is likeliest to beat the pick in the real run, unless every lead is safe."""
        rivals = [self.arms[name] for name in self.comparison.scores if name != self.pick.id]
        spare = {arm.id: transfer.spare_lead(self.comparison, self.pick, arm) for arm in rivals}
        return min((arm for arm in rivals if spare[arm.id] < 0), key=lambda arm: spare[arm.id], default=None)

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
