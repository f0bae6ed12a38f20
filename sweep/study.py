"""A study's folder: its format version, its lock, and the little state that is not a cache or a record."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from keepline.filtering.errors import InputError
from keepline.filtering.shards import STUDY_MARK
from keepline.filtering.store import read_json, write_json
from keepline.sweep.config import Config

FORMAT_VERSION = 1
# What keepline writes. A folder that holds any of these and is not a study belongs to someone else.
OWN_NAMES = (
    *("plan.json", "decision.json", "trials.csv", "audit.csv", "map.json", "report.html", "mlflow.db", "sweep.json"),
    *("backtest.json", "backtest.csv", "cache", "scores", "tokenizers", "trials", "overlap", "classifiers"),
)


class Study:
    def __init__(self, out: Path) -> None:
        self.out = out
        self._state = self.read(STUDY_MARK)
        if self._state is None:
            raise InputError(f"{out} holds no study yet; run `keepline run` first")
        version = self._state.get("format") if isinstance(self._state, dict) else None
        if version != FORMAT_VERSION:
            raise InputError(
                f"{out / STUDY_MARK} has format {version}, and this keepline reads format {FORMAT_VERSION}; "
                "upgrade keepline or choose another `out`"
            )

    @property
    def id(self) -> str:
        return str(self._state["id"])

    def get(self, key: str, default: Any) -> Any:
        return self._state.get(key, default)

    def set(self, key: str, value: Any) -> None:
        self._state[key] = value
        write_json(self.out / STUDY_MARK, self._state)

    def read(self, name: str) -> Any:
        """A JSON file of the study, or None if there is none."""
        path = self.out / name
        try:
            return read_json(path) if path.exists() else None
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}); restore it or delete it") from None


@contextmanager
def locked_study(config: Config) -> Iterator[Study]:
    """The config's study, created if need be, for one command at a time."""
    out = Path(config.out)
    if config.out in config.corpus.path:
        raise InputError(f"out is the corpus's own folder, {out}; choose another")
    if out.exists() and not out.is_dir():
        raise InputError(f"out must be a folder, and {out} is a file")
    if not (out / STUDY_MARK).exists():
        for name in OWN_NAMES:
            if (out / name).exists():
                raise InputError(f"{out} holds {name} and is not a keepline study; choose another `out`")
        write_json(out / STUDY_MARK, {"format": FORMAT_VERSION, "id": uuid.uuid4().hex})
    lock = FileLock(out / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"another keepline command is working in {out}; wait for it, or choose another `out`"
        ) from None
    try:
        yield Study(out)
    finally:
        lock.release()
