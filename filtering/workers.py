"""Where per-shard work runs. Every step is a function mapped over shards or hash partitions."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Measured: a worker process takes about 0.5 s to start, the time to score this many bytes of gzip.
PROCESSES_FROM_BYTES = 8_000_000


class Workers(Protocol):
    def map(self, task: Callable[[Item], Result], items: Sequence[Item], text_bytes: int = 0) -> Iterator[Result]:
        """Results in the order of `items`. `text_bytes` is the size of the corpus files that the tasks read."""


def cores() -> int:
    import joblib

    return int(joblib.cpu_count())


class LocalWorkers:
    """Processes for passes over text; threads for tables, whose libraries release the interpreter lock."""

    def map(self, task: Callable[[Item], Result], items: Sequence[Item], text_bytes: int = 0) -> Iterator[Result]:
        if len(items) > 1 and text_bytes >= PROCESSES_FROM_BYTES:
            import joblib

            # joblib replaces a worker whose memory has grown, as a tokenizer's cache makes it, and nothing is lost.
            warnings.filterwarnings("ignore", "A worker stopped while some jobs were given")
            try:
                parallel = joblib.Parallel(cores(), return_as="generator", max_nbytes=None)
                yield from parallel(joblib.delayed(task)(item) for item in items)
            except BrokenExecutor:
                raise OSError("a worker process was killed, most likely for want of memory") from None
        elif len(items) > 1 and not text_bytes:
            with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
                yield from pool.map(task, items)
        else:
            yield from map(task, items)
