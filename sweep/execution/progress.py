"""Trials done and time left, as lines on the `keepline` logger."""

import time
from collections.abc import Sequence

from keepline.errors import log
from keepline.quantities import duration, short
from keepline.sweep.method.trials import Trial


class Progress:
    """The search decides on each round when the last is done, so trials are counted round by round.

    The time left is for the most FLOPs that it is likely to want.
    """

    def __init__(self, likely_flops: float) -> None:
        self._likely, self._asked, self._done = likely_flops, 0.0, 0.0
        self._round = self._trials = self._finished = 0
        self._trained, self._seconds, self._mark = 0.0, 0.0, time.monotonic()

    def begin(self, fresh: Sequence[Trial], everything: Sequence[Trial]) -> None:
        """A round starts, of which only `fresh` are not done yet."""
        self._asked += sum(trial.rung.flops for trial in everything)
        self._done = self._asked - sum(trial.rung.flops for trial in fresh)
        self._round, self._trials, self._finished, self._mark = self._round + 1, len(fresh), 0, time.monotonic()
        rung, reused = max(trial.rung for trial in everything), len(everything) - len(fresh)
        work = f"{len(fresh)} to train, of {short(rung.params)} parameters on {short(rung.tokens)} tokens"
        log.info(
            "Round %d: %s", self._round, work + f"; {reused} done before" * bool(reused) if fresh else "done before"
        )

    def finish(self, trial: Trial) -> None:
        now = time.monotonic()
        self._seconds += now - self._mark
        self._mark, self._finished = now, self._finished + 1
        self._trained += trial.rung.flops
        self._done += trial.rung.flops
        left = (max(self._likely, self._asked) - self._done) * self._seconds / self._trained
        # Until a fair part is done, the rate is mostly start-up.
        known = self._trained > 0.05 * self._likely and self._finished < self._trials and left >= 1
        estimate = f"; up to {duration(left)} left for the whole sweep" * known
        log.info("  %d of %d done (%s, seed %d)%s", self._finished, self._trials, trial.arm.id, trial.seed, estimate)
