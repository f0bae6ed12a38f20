"""Spend only what changes the answer. Arms are dropped between batches, never in mid-schedule.

The search depends only on its settings and on the results, and a trial is charged whether or not it was
already on disk. So a resumed sweep asks for the same trials as an unbroken one, and decides the same.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter

from keepline.sweep.forecasting.forecast import Forecast, Question
from keepline.sweep.method.arms import Arm, keeps_most
from keepline.sweep.method.ladder import FIRST_SEEDS, Ladder, Rung, SweepSettings, trials_for_checks
from keepline.sweep.method.sampling import ANNEAL_SHARES, best_levels
from keepline.sweep.method.trials import CONFIRM_SEEDS, Result, Trial, TrialRunner, flops_of, trials_of

# All chosen.
MAX_EXTENSIONS = 3
# Neighbours closer than this in the logarithm of their yields differ by less than seeds do.
WORTH_SPLITTING = 0.25
# A batch has to take at least this share off the regret bound.
WORTH_TRAINING = 0.03
# A batch holds the pick and this many of its closest rivals.
RIVALS = (1, 2, 3, 5, 8)
MAP_EPOCHS = (1.0, 4.0, 16.0)


def first_seeds(sweep: SweepSettings, few_rounds: bool) -> int:
    return min(sweep.seeds, FIRST_SEEDS) if few_rounds else 1


def first_trials(arms: Sequence[Arm], ladder: Ladder, seeds: int) -> list[Trial]:
    """What every sweep starts with, before any result can change its course."""
    trials = trials_of(arms, ladder.top, range(seeds), "race", scored_as=ladder.top.tokens)
    return trials if len(trials) * ladder.top.flops <= ladder.allowance else trials[: len(arms)]


def neighbours(arm: Arm, among: Sequence[Arm]) -> tuple[Arm | None, Arm | None]:
    """The next looser and the next stricter arm of its family. No filter is the loosest of every family."""
    kin = [
        other
        for other in among
        if (other.rule.dedup, other.plan.weights, other.is_flat) == (arm.rule.dedup, arm.plan.weights, True)
        and (not other.rule.cut or not arm.rule.cut or other.family == arm.family)
    ]
    looser = [other for other in kin if other.unique_tokens > arm.unique_tokens]
    stricter = [other for other in kin if other.unique_tokens < arm.unique_tokens]
    return min(looser, key=lambda one: one.unique_tokens, default=None), keeps_most(stricter) if stricter else None


class Search:
    """`arms[0]` is the no-filter arm.

    A user's own trainer may wait in a queue, so with `few_rounds` there are four at most. Each then gathers batches
    for as long as they would be chosen if the earlier ones came out as forecast.
    """

    def __init__(
        self,
        arms: Sequence[Arm],
        question: Question,
        sweep: SweepSettings,
        runner: TrialRunner,
        few_rounds: bool = False,
    ) -> None:
        self.arms, self.baseline, self.results = list(arms), arms[0], list[Result]()
        self._question, self._sweep, self._runner = question, sweep, runner
        self._ladder, self._top, self._asked = question.ladder, question.ladder.top, list[Trial]()
        self._forecast: Forecast
        self._only_confirming, last = False, self.baseline.last_share
        # In runs on the top rung: what is set aside until the anneals have been trained.
        self._for_anneals = FIRST_SEEDS * (1 + len(ANNEAL_SHARES) * (last if question.branches else 1)) if last else 0
        self._few_rounds, self._seeds, self._gathered = few_rounds, first_seeds(sweep, few_rounds), list[Trial]()

    def run(self) -> list[Result]:
        self._train(first_trials(self.arms, self._ladder, self._seeds))
        self._end_round()
        self._combine()
        self._refine()
        self._train(self._map())
        if self._few_rounds:
            self._race()
            self._end_round()
            self._refine()
            self._race()
        self._anneal()
        self._use_the_hours()
        self._end_round()
        self._race(confirming=True)
        self._train(self._checks())
        self._end_round()
        return self.results

    def _race(self, confirming: bool = False) -> None:
        self._only_confirming = confirming and self._few_rounds
        while batch := self._next() if confirming else self._best_batch():
            self._train(batch)

    def _next(self) -> list[Trial]:
        """A filter has to be confirmed in any case, so that comes first if it should settle the matter."""
        confirmation, forecast = self._confirmation(), self._forecast
        if (
            confirmation
            and forecast.chooser.design.spare
            and forecast.after(confirmation).regret_bound <= forecast.tolerance
        ):
            return confirmation
        return self._best_batch() or confirmation

    def _train(self, trials: Sequence[Trial]) -> None:
        self._asked += trials
        self._gathered += [replace(trial, scored_as=self._top.tokens) for trial in trials]
        if not self._few_rounds:
            self._end_round()
        elif self.results and (known := [trial for trial in trials if trial.arm in self._forecast.arms]):
            self._forecast = self._forecast.after(known)

    def _end_round(self) -> None:
        if self._gathered:
            self.results += self._runner.train(self._gathered)
            self._gathered, self._forecast = [], self._question.forecast(self.results)

    def _affords(self, trials: Sequence[Trial], reserved: float) -> bool:
        """Whether they would leave enough for `reserved` more on the top rung."""
        return self._spent(trials) + reserved * self._top.flops <= self._ladder.allowance * (1 + 1e-9)

    def _spent(self, more: Sequence[Trial] = ()) -> float:
        return flops_of([*self._asked, *more], self._question.branches)

    @property
    def _reserved(self) -> float:
        confirming = self._forecast.pick != self.baseline and all(trial.role != "confirm" for trial in self._asked)
        return 2 * self._sweep.confirm * confirming + self._for_anneals + trials_for_checks(self._sweep)

    def _fed(self, trials: Sequence[Trial]) -> bool:
        return all(trial.unique_tokens <= self._runner.available_tokens(trial) for trial in trials)

    def _new(self, trials: Sequence[Trial]) -> list[Trial]:
        asked = {(trial.arm.id, trial.rung, trial.seed, trial.epochs) for trial in self._asked}
        return [trial for trial in trials if (trial.arm.id, trial.rung, trial.seed, trial.epochs) not in asked]

    def _add_arm(self, make: Callable[[], Arm | None]) -> bool:
        arm = make() if self._affords([], self._reserved + 1 + FIRST_SEEDS) else None
        if not arm or not self._fed(trials := first_trials([arm], self._ladder, self._seeds)):
            return False
        self.arms.append(arm)
        self._train(trials)
        return True

    def _add_cut(self, like: Arm, share: float) -> bool:
        return self._add_arm(lambda: self._runner.at_share(like, share, self.arms))

    def _combine(self) -> None:
        """From the designed plans, take each source's best cut and the best weights, and race them together."""
        ranked = sorted(zip(self._forecast.expected.tolist(), self._forecast.arms, strict=True), key=itemgetter(0))
        if tried := [(arm.plan.levels, loss) for loss, arm in ranked if arm.plan.levels and not arm.plan.parent]:
            levels = best_levels([own for own, _ in tried], [loss for _, loss in tried])
            like = next((arm for _, arm in ranked if not arm.rule.cut and arm.is_flat), self.baseline)
            self._add_arm(partial(self._runner.at_levels, like, levels, self.arms))

    def _anneal(self) -> None:
        """Once the rest is settled, end the pick's runs on stricter cuts."""
        if not self.baseline.last_share:
            return
        self._race()
        self._for_anneals = 0
        pick, seeds = self._forecast.pick, range(min(self._sweep.seeds, FIRST_SEEDS))
        trials = self._new(trials_of([pick], self._top, seeds, "race"))
        for arm in self._runner.anneals(pick):
            if self._fed(own := trials_of([arm], self._top, seeds, "race")) and self._affords(
                trials + own, self._reserved
            ):
                self.arms.append(arm)
                trials += own
        self._train(trials * self._affords(trials, 0))

    def _use_the_hours(self) -> None:
        """Time that the user has set aside goes to more seeds for the pick, its closest rivals and no filter."""
        if not self._sweep.hours:
            return
        self._race()
        forecast, trials = self._forecast, list[Trial]()
        names = dict.fromkeys([forecast.pick.id, *list(forecast.rivals)[:2], forecast.reference.id])
        for seed in range(CONFIRM_SEEDS):
            more = self._new(trials_of(list(map(forecast.arm, names)), self._top, [seed], "race"))
            trials += more if self._affords(trials + more, self._reserved) else []
        self._train(trials)

    def _refine(self) -> None:
        """The bound knows only the arms tried, so add one where a better may hide: past the edge, or in a gap."""
        for _ in range(MAX_EXTENSIONS):
            pick = self._forecast.pick
            if not pick.family or neighbours(pick, self.arms)[1] or not self._add_cut(pick, pick.share / 2):
                break
        forecast, pick = self._forecast, self._forecast.pick
        behind = {
            arm.id: loss - min(forecast.expected) for arm, loss in zip(forecast.arms, forecast.expected, strict=True)
        }
        beside = [arm for arm in neighbours(pick, self.arms) if arm and pick.family]
        if any(arm.id not in behind for arm in beside):
            return
        apart = [arm for arm in beside if abs(math.log(arm.share / pick.share)) > WORTH_SPLITTING]
        # Where the curve is flat within tolerance on both sides, its peak cannot be much higher.
        if apart and max(behind[arm.id] for arm in beside) > forecast.tolerance:
            self._add_cut(pick, math.sqrt(pick.share * min(apart, key=lambda arm: behind[arm.id]).share))

    def _batches(self) -> Iterator[list[Trial]]:
        """More seeds for the pick and its closest rivals on each rung, and a probe of what repeats cost the proxy."""
        forecast, ladder = self._forecast, self._ladder
        ranked = [forecast.pick, *map(forecast.arm, forecast.rivals)]
        for count in sorted({min(rivals + 1, len(ranked)) for rivals in (*RIVALS, len(ranked))} - {1}):
            for rung in filter(None, (ladder.top, None if ladder.is_real else ladder.next)):
                growing = (trials_of(ranked[:count], rung, range(n + 1), "race") for n in range(self._sweep.seeds))
                batches = list(filter(None, map(self._new, growing)))
                yield from batches[:1] + batches[1:][-1:]
            confirmed = sorted({trial.seed for trial in self._asked if trial.role == "confirm"})
            yield self._new(trials_of(ranked[:count], self._top, confirmed, "confirm"))
        if not ladder.is_real and (repeats := max(arm.repeats for arm in ranked[:2])) > self.baseline.repeats:
            epochs = self.baseline.epochs_for(max(1.0, repeats / (1 + self.baseline.copies.pool)))
            yield self._new(trials_of([self.baseline], self._top, [0], "probe", epochs=epochs))

    def _best_batch(self) -> list[Trial]:
        """The batch that takes most off the bound for each FLOP. Noise is measured first, whatever the bound."""
        forecast = self._forecast
        bound, measured = forecast.regret_bound, forecast.posterior.design.spare > 0
        if measured and bound <= forecast.tolerance:
            return []
        batches = [batch for batch in self._batches() if batch and self._affords(batch, self._reserved)]
        # No round follows in which another pick could be confirmed, so nothing that chooses is added.
        batches = [batch for batch in batches if batch[0].role == "confirm" or not self._only_confirming]
        if not measured and (repeating := [one for one in batches if any(trial.seed for trial in one)]):
            batches = repeating
        falls = [bound - max(forecast.after(batch).regret_bound, forecast.tolerance / 2) for batch in batches]
        worth = [
            max(0, fall) / (self._spent(batch) - self._spent()) for fall, batch in zip(falls, batches, strict=True)
        ]
        for _, fall, batch in sorted(zip(worth, falls, batches, strict=True), key=lambda one: -one[0]):
            needed = fall > WORTH_TRAINING * bound or (not measured and any(trial.seed for trial in batch))
            if needed and ((batch[0].rung == self._top and batch[0].role != "probe") or self._fed(batch)):
                return batch
        return []

    def _confirmation(self) -> list[Trial]:
        """Fresh seeds for the pick, no filter and any arm that the pick adds to. They have no part in choosing it."""
        pick, trials = self._forecast.pick, list[Trial]()
        varied = [arm for arm in self.arms[1:] if pick.plan.extra and arm.id == pick.plan.parent]
        arms = [self.baseline, pick, *varied]
        for seed in range(CONFIRM_SEEDS, CONFIRM_SEEDS + self._sweep.confirm * (arms[0] != arms[1])):
            more = self._new(trials_of(arms, self._top, [seed], "confirm"))
            trials += more if self._affords(trials + more, trials_for_checks(self._sweep)) else []
        return trials

    def _ranked(self) -> list[Arm]:
        forecast = self._forecast
        return sorted(
            forecast.arms, key=lambda arm: (arm != forecast.pick, forecast.expected[forecast.arms.index(arm)])
        )

    def _checks(self) -> list[Trial]:
        """Each group is trained whole or not at all, in order of importance."""
        sweep, seeds, groups = self._sweep, range(min(self._sweep.seeds, FIRST_SEEDS)), []
        filters = [arm for arm in self._ranked() if arm.rule.cut][:1]
        # A check is compared with the race, seed for seed.
        raced = self._new(trials_of(filters, self._top, seeds, "race"))
        if sweep.control and filters:
            groups.append(trials_of([self._runner.control(filters[0])], self._top, seeds, "control"))
        if sweep.check_weight_decay is not None:
            leaders = self._ranked()[:3]
            groups.append(trials_of(leaders, self._top, seeds, "weight decay", weight_decay=sweep.check_weight_decay))
        if sweep.curriculum and filters:
            groups.append(trials_of(filters, self._top, seeds, "curriculum", early_share=sweep.curriculum))
        chosen: list[Trial] = []
        for group in [*groups, raced * bool(sweep.control or sweep.curriculum)]:
            chosen += group if self._affords(chosen + group, 0) else []
        return chosen

    def _map(self) -> list[Trial]:
        """On the largest rung that leaves enough for the race."""
        reserved = 2 * self._sweep.confirm + trials_for_checks(self._sweep) + len(self.arms) + self._for_anneals
        rungs = [rung for rung in reversed(self._ladder.grid) if self._sweep.map]
        maps = (
            self._map_trials(rung) for rung in rungs if self._affords([], reserved + 4 * rung.flops / self._top.flops)
        )
        return next((trials for trials in maps if self._affords(trials, reserved)), [])

    def _map_trials(self, rung: Rung) -> list[Trial]:
        """No filter, the best filter and the strictest, each at three epoch counts. The race supplies some of them."""
        cuts = [arm for arm in self._ranked() if arm.rule.cut and not arm.plan.extra]
        strictest = sorted(
            (arm for arm in self.arms if arm.rule.cut and not arm.plan.extra), key=lambda arm: arm.unique_tokens
        )[:1]
        others, trials = [arm for arm in cuts if arm not in strictest], []
        for arm in (self.baseline, *strictest, *others[:1]):
            once = Trial(arm, rung, 0, "map", arm.epochs_for(1.0))
            fewest = max(1.0, rung.tokens / self._runner.available_tokens(once))
            levels = [max(level, fewest * math.sqrt(level)) for level in MAP_EPOCHS]
            if rung == self._top:
                levels.remove(min(levels, key=lambda level: abs(math.log(level / max(1.0, arm.epochs / once.epochs)))))
            trials += [replace(once, epochs=arm.epochs_for(level)) for level in levels]
        return [trial for trial in trials if self._fed([trial])]
