"""One Tuner for all rounds of a sweep, so that its workers and their compiled code last from one to the next.

Tune runs in a thread and asks its searcher for trials; the searcher hands out those that keepline's search asks for.
Tune's own state is never read back. A resumed sweep is rebuilt from the trials' records.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any
from unittest.mock import patch

from keepline.files import remote, remove
from keepline.sweep.execution.jobs import Job
from keepline.workers import KILLED

RETRIES = 2
EXPERIMENT = "sweep"


class _Shelf:
    """Holds the jobs in memory. Tune saves a trial's config, and a job may hold a command's secrets."""

    def __init__(self) -> None:
        self._stacks: list[Sequence[Job]] = []

    def extend(self, stacks: Sequence[Sequence[Job]]) -> None:
        self._stacks += stacks

    def get(self, number: int) -> Sequence[Job]:
        return self._stacks[number]


def _merged(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A stack has a list wherever its trials differ."""
    columns = {name: [row.get(name) for row in rows] for row in rows for name in row}
    return {name: own[0] if own.count(own[0]) == len(own) else own for name, own in columns.items()}


def _config(number: int, stack: Sequence[Job]) -> dict[str, Any]:
    rows = [{**job.about, "seed": job.seed, "params": job.shape.params, "tokens": job.tokens} for job in stack]
    return _merged(rows) | {"stack": number}


def _metrics(job: Job) -> dict[str, Any]:
    found = record.results if (record := job.stored.read()) else {}
    return {f"eval/{name}": found[one.key][one.metric] for name, one in job.evaluations.items() if one.key in found}


def _trial(config: dict[str, Any], shelf: Any, threads: int) -> dict[str, Any]:
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), str(threads)))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    import ray

    from keepline.sweep.execution.worker import run_jobs

    run_jobs(jobs := ray.get(shelf.get.remote(config["stack"])))
    return {"trials": len(jobs)} | _merged(list(map(_metrics, jobs)))


def _explained(error: BaseException) -> str:
    from ray import exceptions

    error = getattr(error, "cause", error)
    if isinstance(error, exceptions.RayActorError | exceptions.OutOfMemoryError | MemoryError):
        return f"{KILLED}; lower ray.workers or sweep.flops, or raise ray.gpus_per_trial"
    return f"{type(error).__name__}: {error}"


def _lasting_workers() -> Any:
    """Tune ends all idle workers but one whenever no trial waits, as between two rounds. This keeps them."""
    from ray.tune.utils.object_cache import _ObjectCache

    class Lasting(_ObjectCache):
        def cache_object(self, key: Any, obj: Any) -> bool:
            self._cached_objects[key].append(obj)
            self._num_cached_objects += 1
            return True

        def flush_cached_objects(self, force_all: bool = False) -> Iterator[Any]:
            return super().flush_cached_objects(True) if force_all else iter(())

    return patch("ray.tune.execution.tune_controller._ObjectCache", Lasting)


class Tuning:
    """`resources` are one trial's, and at `most` so many run at once."""

    def __init__(self, folder: Path, resources: dict[str, float], most: int | None) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        self._shelf: Any = ray.remote(num_cpus=0, scheduling_strategy=here)(_Shelf).remote()
        self._stacks: list[Sequence[Job]] = []
        self._waiting: SimpleQueue[dict[str, Any] | None] = SimpleQueue()
        self._ended: SimpleQueue[tuple[int, BaseException | None] | BaseException] = SimpleQueue()
        self._running, self._closed = 0, False
        remove(folder)
        self._thread = threading.Thread(target=self._fit, args=(self._tuner(folder, resources, most),), daemon=True)
        self._thread.start()

    def _suggest(self) -> dict[str, Any] | None:
        """With nothing running, Tune would only sleep and ask again."""
        with suppress(Empty):
            if not self._closed and (config := self._waiting.get(block=not self._running)):
                self._running += 1
                return config
        return None

    def _end(self, trial: Any, error: BaseException | None) -> None:
        self._running -= 1
        self._ended.put((trial.config["stack"], error))

    def _tuner(self, folder: Path, resources: dict[str, float], most: int | None) -> Any:
        from pyarrow.fs import FSSpecHandler, PyFileSystem
        from ray import tune

        owner = self

        class Search(tune.search.Searcher):
            def suggest(self, trial_id: str) -> Any:
                return owner._suggest() or (self.FINISHED if owner._closed else None)

            def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
                """The search reads the trials' records."""

            def save(self, checkpoint_path: str) -> None:
                Path(checkpoint_path).touch()

        class Watch(tune.Callback, tune.Stopper):
            def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
                owner._end(trial, None)

            def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
                owner._end(trial, trial.get_pickled_error() or OSError(KILLED))

            def __call__(self, trial_id: str, result: Any) -> bool:
                return False

            def stop_all(self) -> bool:
                return owner._closed

        class Silent(tune.CLIReporter):  # its choice for a notebook would wipe the cell's output
            def should_report(self, trials: Any, done: bool = False) -> bool:
                return False

        # Tune saves these with its state, and they hold the jobs.
        Search.__reduce__ = Watch.__reduce__ = lambda self: (tune.Callback, ())  # type: ignore[method-assign]
        filesystem, path = remote(folder) or (None, str(folder))
        trainable = tune.with_parameters(_trial, shelf=self._shelf, threads=int(resources["cpu"]))
        return tune.Tuner(
            tune.with_resources(trainable, resources),
            tune_config=tune.TuneConfig(
                search_alg=Search(),
                num_samples=-1,
                reuse_actors=True,
                max_concurrent_trials=most,
                trial_dirname_creator=lambda trial: f"stack-{trial.config['stack']}",
            ),
            run_config=tune.RunConfig(
                name=EXPERIMENT,
                storage_path=path,
                storage_filesystem=filesystem and PyFileSystem(FSSpecHandler(filesystem)),
                verbose=0,
                progress_reporter=Silent(),
                callbacks=[Watch()],
                stop=Watch(),
                failure_config=tune.FailureConfig(max_failures=RETRIES),
            ),
        )

    def _fit(self, tuner: Any) -> None:
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        try:
            with _lasting_workers():
                tuner.fit()
            raise OSError("Ray Tune stopped before its trials were done")
        except BaseException as error:
            self._ended.put(error)

    def train(self, stacks: Sequence[Sequence[Job]], finished: Callable[[Job], None]) -> list[str]:
        """Returns the errors of the stacks that failed."""
        import ray

        ray.get(self._shelf.extend.remote(stacks))
        for number, stack in enumerate(stacks, len(self._stacks)):
            self._waiting.put(_config(number, stack))
        self._stacks += stacks
        errors = []
        for _ in stacks:
            if isinstance(ended := self._ended.get(), BaseException):
                raise ended
            if error := ended[1]:
                errors.append(_explained(error))
            for job in () if error else self._stacks[ended[0]]:
                finished(job)
        return errors

    def close(self) -> None:
        import ray

        self._closed = True
        self._waiting.put(None)
        self._thread.join()
        ray.kill(self._shelf)
