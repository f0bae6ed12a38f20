"""Ray, which no other module touches: trials through Tune, and per-shard work on a cluster."""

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
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from keepline.errors import InputError, log
from keepline.files import remote, remove
from keepline.sweep.config.settings import RaySettings
from keepline.sweep.execution.jobs import Job
from keepline.workers import KILLED, Item, Result, cores, has_gpu

RETRIES = 2
OBJECT_STORE_BYTES = 100_000_000
TASKS_IN_FLIGHT = 2000
_TOKEN = secrets.token_hex(32)

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_WARN_EXCESSIVE_EXPERIMENT_CHECKPOINT_SYNC_THRESHOLD_S": "0",
}
LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this binds every port to loopback on Linux too
    "RAY_enable_metrics_collection": "0",
    # Without these glibc hands each step's activations back to the kernel, and faults them in again.
    "MALLOC_MMAP_THRESHOLD_": "1000000000",
    "MALLOC_TRIM_THRESHOLD_": "2000000000",
}


def _trial(config: dict[str, int], jobs: Sequence[Job], threads: int) -> dict[str, int]:
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), str(threads)))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
    from keepline.sweep.execution.worker import run_job

    run_job(jobs[config["job"]])
    return {"finished": 1}


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name, None) if before is None else os.environ.update({name: before})


@contextmanager
def _overriding(owner: object, name: str, value: object) -> Iterator[None]:
    """Fails if `owner` has no such name."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


class _Failed(NamedTuple):
    """An error that the user can mend travels as a value, so that it arrives without Ray's traceback."""

    error: Exception


def _attempt(task: Callable[[Item], Result], item: Item) -> Result | _Failed:
    os.environ.setdefault("RAYON_NUM_THREADS", "1")
    try:
        return task(item)
    except (InputError, OSError, MemoryError) as error:
        return _Failed(error if isinstance(error, InputError) else OSError(str(error) or "out of memory"))


class RayBackend:
    """Ray starts when first needed and stops with the `with` block. One that the caller started is left alone."""

    def __init__(self, settings: RaySettings, storage: Path) -> None:
        self._settings, self._storage, self._cleanup = settings, storage, ExitStack()
        self._ray: Any = None

    def __enter__(self) -> "RayBackend":
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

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
        self._cleanup.enter_context(_overriding(ray_constants, "ENABLE_RAY_CLUSTER", False))
        wanted = (self._settings.workers or 1) * self._settings.cpus_per_trial
        with _overriding(node.Node, "start_api_server", lambda *args, **kwargs: None):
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

    def _resources(self) -> dict[str, float]:
        cpus, gpus = self._settings.cpus_per_trial, self._settings.gpus_per_trial
        if gpus is None:
            gpus = float(bool(self._total("GPU") if self._settings.address else has_gpu()))
        if gpus and not self._settings.address and not self._total("GPU"):
            raise InputError("ray.gpus_per_trial asks for a GPU, and this machine has none; leave it out")
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        if not any(node.get("CPU", 0) >= cpus and node.get("GPU", 0) >= gpus for node in nodes):
            log.warning("No node has %g CPUs and %g GPUs for a trial; waiting for one to join", cpus, gpus)
        return {"cpu": cpus, "gpu": gpus}

    def launch(self, jobs: Sequence[Job], finished: Callable[[Job], None]) -> list[str]:
        self._start()
        from pyarrow.fs import FSSpecHandler, PyFileSystem
        from ray import tune

        class Report(tune.Callback):
            def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
                finished(jobs[trial.config["job"]])

            def __reduce__(self) -> tuple[type, tuple[()]]:
                """Tune saves its callbacks, and this one holds the jobs and the whole command."""
                return tune.Callback, ()

        # Tune's own state is never read back: the trials' records are the truth.
        remove(storage := self._storage / "cache" / "tune")
        filesystem, path = remote(storage) or (None, str(storage))
        # Parameters stay in Ray's memory. The rest of a trainable is saved, and a job may hold a command's secrets.
        trainable = tune.with_parameters(_trial, jobs=jobs, threads=self._settings.cpus_per_trial)
        tuner = tune.Tuner(
            tune.with_resources(trainable, self._resources()),
            param_space={"job": tune.grid_search(list(range(len(jobs))))},
            tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=self._settings.workers),
            run_config=tune.RunConfig(
                name="round",
                storage_path=path,
                storage_filesystem=filesystem and PyFileSystem(FSSpecHandler(filesystem)),
                verbose=0,
                progress_reporter=tune.CLIReporter(),  # its choice for a notebook would wipe the cell's output
                callbacks=[Report()],
                failure_config=tune.FailureConfig(max_failures=RETRIES),
            ),
        )
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        with redirect_stdout(StringIO()):
            errors = tuner.fit().errors
        remove(storage)
        return [_explained(getattr(error, "cause", error)) for error in errors]

    def map(self, task: Callable[[Item], Result], items: Sequence[Item], gpus: float = 0) -> Iterator[Result]:
        ray = self._start()
        # Without `max_calls`, Ray would end a GPU worker after each task, and its model would be loaded again.
        run = ray.remote(num_cpus=1, num_gpus=gpus, max_calls=0, scheduling_strategy="SPREAD")(_attempt)
        submitted = map(partial(run.remote, ray.put(task)), items)
        pending = deque(islice(submitted, TASKS_IN_FLIGHT))
        try:
            while pending:
                if isinstance(result := ray.get(pending.popleft()), _Failed):
                    raise result.error
                pending.extend(islice(submitted, 1))
                yield result
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError, ray.exceptions.NodeDiedError):
            raise OSError(KILLED) from None
        finally:
            for unwanted in pending:
                ray.cancel(unwanted)

    def scan(
        self, task: Callable[[Item], Result], items: Sequence[Item], size: int, neural: bool = False
    ) -> Iterator[Result]:
        return self.map(task, items, gpus=int(neural and self._total("GPU") > 0))


def _explained(error: Exception) -> str:
    from ray import exceptions

    if isinstance(error, exceptions.RayActorError | exceptions.OutOfMemoryError | MemoryError):
        return f"{KILLED}; lower ray.workers or sweep.flops, or raise ray.gpus_per_trial"
    return f"{type(error).__name__}: {error}"


@contextmanager
def _own_sigterm() -> Iterator[None]:
    """`ray.init` installs a SIGTERM handler of its own; put the program's back."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
