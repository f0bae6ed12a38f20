"""Where per-shard work runs. Every step is a function mapped over shards."""

import signal
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import Any, Protocol

# Measured: a process takes about a second to start, and the slower passes read this many bytes of gzip in that time.
PROCESSES_FROM_BYTES = 2_000_000
# So many tables are likely to be small, and then the time goes to Python, which threads cannot share.
PROCESSES_FROM_ITEMS, GROUP_ITEMS = 500, 25
THREADS = 8
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
KILLED = "a worker process was killed, most likely for want of memory"


class Workers(Protocol):
    @property
    def slots(self) -> int:
        """How many tasks can run at once."""

    def map[Item, Result](self, task: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Work on tables and whole files. Results come in the order of `items`."""

    def scan[Item, Result](
        self, task: Callable[[Item], Result], items: Sequence[Item], size: int, neural: bool = False
    ) -> Iterator[Result]:
        """The same for a pass over `size` bytes of corpus files. A `neural` task runs a torch model."""


@cache
def cores() -> int:
    import joblib

    return int(joblib.cpu_count())


def _load(task: object) -> None:
    """Receiving a task imports all that it needs."""


def _each[Item, Result](task: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return list(map(task, items))


def _shared[Item, Result](task: Callable[[Item], Result], items: Sequence[Item], helpers: int) -> Iterator[Result]:
    """This process starts on the items at once, and each helper process joins in when it is ready."""
    from joblib.externals.loky import get_reusable_executor

    # loky replaces a worker whose memory has grown, and nothing is lost.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs were given")
    pool = get_reusable_executor(helpers, env=ONE_THREAD)
    results: deque[Future[Any]] = deque(Future() for _ in items)
    waiting = deque(zip(items, results, strict=True))

    def feed() -> None:
        # Helpers are started from this thread and inherit its mask, so Ctrl-C reaches only this process.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        with suppress(IndexError, RuntimeError):  # no item is left, or no pool
            pool.submit(_load, task).result()
            while True:
                item, result = waiting.popleft()
                try:
                    result.set_result(pool.submit(task, item).result())
                except BaseException as error:
                    waiting.clear()
                    result.set_exception(OSError(KILLED) if isinstance(error, BrokenExecutor) else error)

    for _ in range(min(helpers, len(items) - 1)):
        threading.Thread(target=feed, daemon=True).start()
    try:
        while results:
            while not results[0].done():
                try:
                    item, result = waiting.popleft()
                except IndexError:
                    break
                result.set_result(task(item))
            yield results.popleft().result()
    except BaseException:
        waiting.clear()
        pool.shutdown(kill_workers=True)
        raise


class LocalWorkers:
    """Processes for passes over text; threads for a few large tables, whose libraries release the interpreter lock."""

    @property
    def slots(self) -> int:
        return cores()

    def map[Item, Result](self, task: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        if len(items) < 2 or self.slots < 2:
            yield from map(task, items)
        elif len(items) < PROCESSES_FROM_ITEMS:
            with ThreadPoolExecutor(min(THREADS, self.slots)) as pool:
                yield from pool.map(task, items)
        else:
            groups = [items[start : start + GROUP_ITEMS] for start in range(0, len(items), GROUP_ITEMS)]
            yield from chain.from_iterable(_shared(partial(_each, task), groups, self.slots - 1))

    def scan[Item, Result](
        self, task: Callable[[Item], Result], items: Sequence[Item], size: int, neural: bool = False
    ) -> Iterator[Result]:
        # A torch model takes the GPU or every core itself, so one machine runs one copy of it.
        alone = neural or len(items) < 2 or size < PROCESSES_FROM_BYTES or self.slots < 2
        return map(task, items) if alone else _shared(task, items, self.slots - 1)
