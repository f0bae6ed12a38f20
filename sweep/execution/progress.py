"""Trials done and time left, as lines on the `keepline` logger."""

import time

from keepline.errors import log


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Progress:
    """The search adapts, so the time left is for the FLOPs that it is likely to want."""

    def __init__(self, likely_flops: float) -> None:
        self._likely, self._asked, self._done = likely_flops, 0.0, 0.0
        self._trials = self._finished = 0
        self._trained, self._seconds, self._mark = 0.0, 0.0, time.monotonic()

    def begin(self, description: str, fresh: list[float], reused: list[float]) -> None:
        """A round starts, of trials that cost `fresh` and of finished ones that cost `reused`."""
        self._asked += sum(fresh) + sum(reused)
        self._done += sum(reused)
        self._trials += len(fresh) + len(reused)
        self._finished += len(reused)
        self._mark = time.monotonic()
        log.info("%s: %d to run%s", description, len(fresh), f", {len(reused)} already done" if reused else "")

    def finish(self, name: str, flops: float) -> None:
        now = time.monotonic()
        self._seconds += now - self._mark
        self._mark, self._finished = now, self._finished + 1
        self._trained += flops
        self._done += flops
        left = (max(self._likely, self._asked) - self._done) * self._seconds / self._trained
        # Until a fair part is done, the rate is mostly start-up.
        estimate = f"about {duration(left)} left" if self._trained > 0.05 * self._likely else "timing the first trials"
        log.info("  %d of %d trials done (%s); %s", self._finished, self._trials, name, estimate)
