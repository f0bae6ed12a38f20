"""Spend the allowance where it matters. Arms are dropped between seeds and rungs, never in mid-schedule.

The search depends only on its settings and on the results, and a trial is charged whether or not it was
already on disk. So a resumed sweep asks for the same trials as an unbroken one, and decides the same.
"""

import math
from collections.abc import Sequence

from keepline.sweep.method.arms import Arm
from keepline.sweep.method.caveats import probe_epochs
from keepline.sweep.method.ladder import FIRST_SEEDS, MAP_TRIALS, Ladder, Rung, SweepSettings, trials_for_checks
from keepline.sweep.method.leaderboard import Leaderboard
from keepline.sweep.method.suite import Suite
from keepline.sweep.method.trials import CONFIRM_SEEDS, Result, Trial, TrialRunner, trials_of

MAX_EXTENSIONS = 3
# Chosen: neighbours closer than this in the logarithm of their yields differ by less than seeds do.
WORTH_SPLITTING = 0.25
MAP_EPOCHS = (1.0, 4.0, 16.0)


def first_trials(arms: Sequence[Arm], ladder: Ladder, sweep: SweepSettings) -> list[Trial]:
    """What every sweep starts with, before any result can change its course."""
    rungs = [ladder.lower, ladder.top] if ladder.lower else [ladder.top]
    return [trial for rung in rungs for trial in trials_of(arms, rung, range(min(sweep.seeds, FIRST_SEEDS)), "race")]


class Search:
    """`arms[0]` is the no-filter arm."""

    def __init__(
        self,
        arms: Sequence[Arm],
        ladder: Ladder,
        sweep: SweepSettings,
        suite: Suite,
        runner: TrialRunner,
        objective: str = "causal",
    ) -> None:
        self.arms, self.baseline, self.results = list(arms), arms[0], list[Result]()
        self._ladder, self._sweep, self._suite, self._runner, self._objective = ladder, sweep, suite, runner, objective
        self._top, self._left = ladder.top, ladder.allowance
        self._seeds = list(range(min(sweep.seeds, FIRST_SEEDS)))

    def run(self) -> list[Result]:
        self._train(trials_of(self._screen(), self._top, self._seeds, "race"))
        self._extend()
        self._add_seeds()
        self._split()
        self._confirm()
        self._catch_up()
        self._train(self._checks())
        return self.results

    def _train(self, trials: Sequence[Trial]) -> None:
        self._left -= sum(trial.rung.flops for trial in trials)
        self.results += self._runner.train(trials) if trials else []

    def _standing(self) -> Leaderboard:
        return Leaderboard.on_top(self.results, self._ladder, self._suite, self._objective)

    def _affords(self, trials: int, confirmed: bool = False) -> bool:
        """Whether that many more would still leave enough for the confirmation and the checks."""
        reserved = (0 if confirmed else 2 * self._sweep.confirm) + trials_for_checks(self._sweep)
        reserved += FIRST_SEEDS * bool(self._probe())
        reserved += (MAP_TRIALS - 3) * (self._sweep.map and not self._ladder.is_real)
        return (trials + reserved) * self._top.flops <= self._left

    def _screen(self) -> list[Arm]:
        if not self._ladder.lower:
            return self.arms
        self._train(trials_of(self.arms, self._ladder.lower, self._seeds, "race"))
        board = Leaderboard.of(self.results, self._ladder.lower, self._suite)
        return [arm for arm in self.arms if arm == self.baseline or not board.hopeless(arm)]

    def _add_arm(self, like: Arm, share: float) -> bool:
        arm = self._runner.at_share(like, share, self.arms) if self._affords(len(self._seeds)) else None
        trials = trials_of([arm], self._top, self._seeds, "race") if arm else []
        if not arm or trials[0].unique_tokens > self._runner.available_tokens(arm, self._top):
            return False
        self.arms.append(arm)
        self._train(trials)
        return True

    def _extend(self) -> None:
        """The best value at the edge of the grid is no optimum."""
        for _ in range(MAX_EXTENSIONS):
            board = self._standing()
            leader = board.arms[board.comparison.leader]
            if board.neighbours(leader, self.arms)[1] or not self._add_arm(leader, leader.share / 2):
                return

    def _add_seeds(self) -> None:
        while len(self._seeds) < self._sweep.seeds:
            contenders = self._standing().contenders
            if len(contenders) == 1 or not self._affords(len(contenders)):
                return
            self._seeds.append(len(self._seeds))
            self._train(trials_of(contenders, self._top, self._seeds[-1:], "race"))

    def _split(self) -> None:
        """Try a threshold between a leading filter and its better neighbour."""
        board = self._standing()
        means, leader = board.comparison.means, board.arms[board.comparison.leader]
        if not leader.rule.cut or self.baseline in board.contenders:
            return
        beside = [arm for arm in board.neighbours(leader, self.arms) if arm and arm.id in means]
        apart = [arm for arm in beside if abs(math.log(arm.share / leader.share)) > WORTH_SPLITTING]
        if apart:
            self._add_arm(leader, math.sqrt(leader.share * min(apart, key=lambda arm: means[arm.id]).share))

    def _confirm(self) -> None:
        """Fresh seeds for no filter and the best contenders, so that a lucky streak cannot stand."""
        board = self._standing()
        filters = [arm for arm in board.contenders if arm != self.baseline]
        if not filters:
            return
        while len(filters) > 1 and not self._affords((len(filters) - 1) * self._sweep.confirm):
            # The worst go first. The pick and the arm that a wider tie would go to are the last to be left out.
            filters.remove(min(reversed(filters), key=lambda arm: (arm == board.pick, arm == board.safest)))
        seeds = range(CONFIRM_SEEDS, CONFIRM_SEEDS + self._sweep.confirm)
        affordable = int(self._left / self._top.flops + 1e-9) // (len(filters) + 1)
        self._train(trials_of([self.baseline, *filters], self._top, seeds[:affordable], "confirm"))

    def _catch_up(self) -> None:
        """Spend what is left on contenders that missed fresh seeds, the pick first."""
        board = self._standing()
        ran = {(result.trial.arm.id, result.trial.seed) for result in board.results}
        fresh = sorted({seed for _, seed in ran if seed >= CONFIRM_SEEDS})
        arms = sorted(board.contenders, key=lambda arm: arm != board.pick)
        missed = [
            Trial(arm, self._top, seed, "confirm", arm.epochs)
            for arm in arms
            for seed in fresh
            if (arm.id, seed) not in ran
        ]
        self._train([trial for count, trial in enumerate(missed, 1) if self._affords(count, confirmed=True)])

    def _probe(self) -> list[Trial]:
        board = self._standing()
        if not board.scales:
            return []
        epochs = probe_epochs(board, self.baseline)
        return (
            trials_of([self.baseline], self._top, self._seeds[:FIRST_SEEDS], "probe", epochs=epochs) if epochs else []
        )

    def _checks(self) -> list[Trial]:
        """Each group is trained whole or not at all, in order of importance."""
        board, sweep, seeds = self._standing(), self._sweep, self._seeds[:FIRST_SEEDS]
        ranked = sorted(board.comparison.means, key=lambda name: board.comparison.means[name])
        filters = [arm for arm in (board.pick, *map(board.arms.__getitem__, ranked)) if arm.rule.cut][:1]
        groups = [self._probe()]
        if sweep.control and filters:
            groups.append(trials_of([self._runner.control(filters[0])], self._top, seeds, "control"))
        if sweep.check_weight_decay is not None:
            leaders = [board.pick, *(board.arms[name] for name in ranked if name != board.pick.id)][:3]
            groups.append(trials_of(leaders, self._top, seeds, "weight decay", weight_decay=sweep.check_weight_decay))
        if sweep.curriculum and filters:
            groups.append(trials_of(filters, self._top, seeds, "curriculum", early_share=sweep.curriculum))
        chosen, left = [], self._left * (1 + 1e-9)
        for group in groups:
            if len(group) * self._top.flops <= left:
                chosen += group
                left -= len(group) * self._top.flops
        rungs = [rung for rung in reversed(self._ladder.grid) if sweep.map and rung.flops * 4 <= left]
        maps = (self._map_trials(rung, board) for rung in rungs)
        return chosen + next((trials for trials in maps if sum(trial.rung.flops for trial in trials) <= left), [])

    def _map_trials(self, rung: Rung, board: Leaderboard) -> list[Trial]:
        """No filter, the best filter and the strictest, each at three epoch counts. The race supplies some of them."""
        filters = sorted((arm for arm in self.arms if arm.rule.cut), key=lambda arm: arm.unique_tokens)
        means = board.comparison.means
        others = sorted(filters[1:], key=lambda arm: means.get(arm.id, math.inf))
        trials = []
        for arm in (self.baseline, *filters[:1], *others[:1]):
            fewest = max(1.0, rung.tokens / self._runner.available_tokens(arm, rung))
            levels = [max(level, fewest * math.sqrt(level)) for level in MAP_EPOCHS]
            if any(result.trial.arm == arm and result.trial.rung == rung for result in self.results):
                levels.remove(min(levels, key=lambda level: abs(math.log(level / max(1.0, arm.epochs)))))
            trials += [Trial(arm, rung, 0, "map", level) for level in levels]
        return trials
