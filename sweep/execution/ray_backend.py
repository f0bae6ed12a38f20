"""Ray: starting it safely, the device that it offers trials, and per-shard work on a cluster."""

import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from keepline.devices import Device, probe, usable
from keepline.errors import InputError, log
from keepline.sweep.config.settings import Config
from keepline.sweep.execution.jobs import Job, stacks
from keepline.sweep.execution.tuning import Tuning
from keepline.sweep.method.ladder import Rung
from keepline.sweep.method.pace import stack_size
from keepline.trainers.recipe import Recipe
from keepline.workers import KILLED, cores

OBJECT_STORE_BYTES = 100_000_000
TASKS_IN_FLIGHT = 2000
USUAL_STACK = 5  # chosen: about as many trials as a round has
_TOKEN = secrets.token_hex(32)

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    "RAY_AIR_NEW_OUTPUT": "0",  # the newer output prints a banner whatever its verbosity
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_MAX_PENDING_TRIALS_PG": "200",  # with a searcher, Tune would otherwise start one worker at a time
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}
LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this binds every port to loopback on Linux too
    "RAY_enable_metrics_collection": "0",
    # Without these glibc hands each step's activations back to the kernel, and faults them in again.
    "MALLOC_MMAP_THRESHOLD_": "1000000000",
    "MALLOC_TRIM_THRESHOLD_": "2000000000",
}


def _usable(_: object) -> Device:
    return usable()


def _pace(kind: str, recipe: Recipe, rung: Rung) -> float:
    from keepline.sweep.execution.worker import hardware_for
    from keepline.trainers.checkup import tokens_per_second

    models = min(USUAL_STACK, stack_size(kind, recipe.batch(rung.shape, rung.tokens)))
    return rung.flops / rung.tokens * tokens_per_second(rung.shape, recipe, rung.tokens, models, hardware_for(kind), 3)


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name, None) if before is None else os.environ.update({name: before})


class _Failed(NamedTuple):
    """An error that the user can mend travels as a value, so that it arrives without Ray's traceback."""

    error: Exception


def _attempt[Item, Result](task: Callable[[Item], Result], item: Item) -> Result | _Failed:
    os.environ.setdefault("RAYON_NUM_THREADS", "1")
    try:
        return task(item)
    except (InputError, OSError, MemoryError) as error:
        return _Failed(error if isinstance(error, InputError) else OSError(str(error) or "out of memory"))


class RayBackend:
    """Ray starts when first needed and stops with the `with` block. One that the caller started is left alone."""

    def __init__(self, config: Config, storage: Path) -> None:
        self._settings, self._trainer, self._storage = config.ray, config.trainer, storage
        self._cleanup = ExitStack()
        self._ray: Any = None
        self._tuning: Tuning | None = None

    def __enter__(self) -> RayBackend:
        return self

    def __exit__(self, *error: object) -> None:
        with self._cleanup:
            self._release_workers()

    def _release_workers(self) -> None:
        if tuning := self._tuning:
            self._tuning = None
            tuning.close()

    def _start(self) -> Any:
        if self._ray:
            return self._ray
        address = self._settings.address
        # A token of its own keeps other users of the machine out of a local Ray, and Ray out of the home folder.
        local = LOCAL_ENVIRONMENT | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}
        started = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        for name, value in (ENVIRONMENT | ({} if address or started else local)).items():
            self._cleanup.enter_context(_variable(name, value))
        import ray

        if not started:
            with _own_sigterm():
                self._connect(ray, address) if address else self._start_local(ray)
        self._ray = ray
        return ray

    def _connect(self, ray: Any, address: str) -> None:
        self._cleanup.callback(ray.shutdown)
        try:
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot reach a Ray cluster at ray.address {address}: {error}") from None

    def _start_local(self, ray: Any) -> None:
        """Unguarded, Ray listens on every interface and asks cloud metadata addresses where it is running.

        Both patches reach into private names, and fail if those are gone.
        """
        from ray._private import node, ray_constants
        from ray._raylet import AuthenticationTokenLoader

        # Ray remembers a token, which would fail the user's own Ray after this one, or this one after the user's.
        (forget_token := AuthenticationTokenLoader.instance().reset_cache)()
        self._cleanup.callback(forget_token)

        # A long path would overflow the limit on the names of Ray's sockets.
        scratch = tempfile.mkdtemp(prefix="kl", dir=None if len(tempfile.gettempdir()) < 20 else "/tmp")
        self._cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        self._cleanup.callback(ray.shutdown)
        self._cleanup.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        wanted = (self._settings.workers or 1) * self._settings.cpus_per_trial
        with patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None):
            ray.init(
                address="local",
                include_dashboard=False,
                num_cpus=max(cores(), wanted),
                object_store_memory=OBJECT_STORE_BYTES,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=scratch,
            )

    def _total(self, resource: str) -> float:
        return float(self._start().cluster_resources().get(resource, 0))

    @property
    def slots(self) -> int:
        return max(1, int(self._total("CPU")))

    @cached_property
    def device(self) -> Device:
        """What trials will train on. A GPU that cannot be tried from here, or is not for torch, is taken on trust."""
        asked, on_cluster = self._settings.gpus_per_trial, self._settings.address and not self._trainer.is_elsewhere
        if asked == 0:
            return Device()
        if asked and self._trainer.is_custom:
            return Device("cuda", "GPU")
        if on_cluster and self._start().available_resources().get("GPU", 0) >= 1:
            found = next(self.map(_usable, [None], gpus=1, reused=False))
        elif on_cluster:
            found = Device("cuda", "GPU") if asked or self._total("GPU") else Device()
        else:
            found = probe()
        if asked and found.is_cpu:
            raise InputError("ray.gpus_per_trial asks for a GPU, and torch can use none; run `keepline doctor`")
        return found

    @property
    def _gpus(self) -> float:
        return (self._settings.gpus_per_trial or 1.0) * (self.device.kind == "cuda")

    @property
    def trial_workers(self) -> int:
        """How many stacks train at once."""
        settings, on_cluster = self._settings, self._settings.address and not self._trainer.is_elsewhere
        if self.device.is_cpu:
            return settings.workers or max(1, (self.slots if on_cluster else cores()) // settings.cpus_per_trial)
        gpus = self._total("GPU") if on_cluster else self.device.count
        return settings.workers or max(1, int(gpus / (self._gpus or 1)))

    def measure(self, rung: Rung, recipe: Recipe) -> float:
        task, workers = partial(_pace, self.device.kind, recipe), self.trial_workers
        paces = list(self.map(task, [rung] * min(workers, 8), self._gpus, self._settings.cpus_per_trial, reused=False))
        return workers * sum(paces) / len(paces)

    def _resources(self) -> dict[str, float]:
        cpus, gpus = self._settings.cpus_per_trial, self._gpus
        if gpus and not self._settings.address and not self._total("GPU"):
            raise InputError("Ray finds no GPU on this machine; set ray.gpus_per_trial: 0 to train on the CPU")
        nodes = [node["Resources"] for node in self._start().nodes() if node["Alive"]]
        if not any(node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus for node in nodes):
            log.warning("No node has %g CPUs and %g GPUs for a trial; waiting for one to join", cpus, gpus)
        return {"cpu": cpus, "gpu": gpus}

    def launch(self, jobs: Sequence[Job], finished: Callable[[Job], None]) -> list[str]:
        # Ray does not count an Apple GPU, so there the number of workers is what keeps trials from sharing it.
        most = self.trial_workers if self.device.kind == "mps" else self._settings.workers
        self._tuning = self._tuning or Tuning(self._storage / "cache" / "tune", self._resources(), most)
        return self._tuning.train(stacks(jobs, self.trial_workers), finished)

    def map[Item, Result](
        self, task: Callable[[Item], Result], items: Sequence[Item], gpus: float = 0, cpus: int = 1, reused: bool = True
    ) -> Iterator[Result]:
        ray = self._start()
        self._release_workers()  # they may hold every core of the cluster
        # Without `max_calls`, Ray would end a GPU worker after each task, and its model would be loaded again.
        run = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=int(not reused), scheduling_strategy="SPREAD")(
            _attempt
        )
        submitted = map(partial(run.remote, ray.put(task)), items)
        pending = deque(islice(submitted, TASKS_IN_FLIGHT))
        try:
            while pending:
                if isinstance(result := ray.get(pending.popleft()), _Failed):
                    raise result.error
                pending.extend(islice(submitted, 1))
                yield result
        except ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError, ray.exceptions.NodeDiedError:
            raise OSError(KILLED) from None
        finally:
            for unwanted in pending:
                ray.cancel(unwanted)

    def scan[Item, Result](
        self, task: Callable[[Item], Result], items: Sequence[Item], size: int, neural: bool = False
    ) -> Iterator[Result]:
        return self.map(task, items, gpus=int(neural and self._total("GPU") > 0))


@contextmanager
def _own_sigterm() -> Iterator[None]:
    """`ray.init` installs a SIGTERM handler of its own; put the program's back."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
