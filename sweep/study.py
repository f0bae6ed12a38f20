"""A study's folder: its format version, its lock, and the little state that is not a cache or a record."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from keepline.filtering.errors import InputError
from keepline.filtering.folders import STUDY_MARK
from keepline.filtering.store import PARTIAL, place, read_json, remote, write_json
from keepline.sweep.config import Config

FORMAT_VERSION = 1
# What keepline writes. A folder that holds any of these and is not a study belongs to someone else.
OWN_NAMES = (
    *("plan.json", "decision.json", "trials.csv", "audit.csv", "map.json", "report.html", "mlflow.db", "sweep.json"),
    *("backtest.json", "backtest.csv", "cache", "scores", "tokenizers", "trials", "overlap", "classifiers"),
)


def _check_format(mark: Path, state: Any) -> None:
    version = state.get("format") if isinstance(state, dict) else None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{mark} has format {version}, and this keepline reads format {FORMAT_VERSION}; "
            "upgrade keepline or choose another `out`"
        )


class Study:
    """`out` holds the results. `storage`, by default the same folder, holds what workers read and write."""

    def __init__(self, out: Path, storage: Path) -> None:
        self.out, self.storage = out, storage
        self._state = self.read(STUDY_MARK)
        _check_format(out / STUDY_MARK, self._state)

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


def _check_free(setting: str, location: str, corpus: Sequence[str]) -> None:
    if location.rstrip("/") in (path.rstrip("/") for path in corpus):
        raise InputError(f"{setting} is the corpus's own folder, {location}; choose another")
    try:
        folder = place(location)
        is_file, is_study = folder.is_file(), (folder / STUDY_MARK).exists()
        if (stored := remote(folder)) and not is_study:
            stored[0].ls(stored[1].partition("/")[0])  # a missing bucket is a typing mistake
    except Exception as error:  # each fsspec backend has errors of its own
        raise InputError(f"cannot use {setting} {location}: {error}") from None
    if is_file:
        raise InputError(f"{setting} must be a folder, and {location} is a file")
    for name in () if is_study else OWN_NAMES:
        if (folder / name).exists():
            raise InputError(f"{location} holds {name} and is not a keepline study; choose another `{setting}`")


def _opened(out: Path, storage: Path) -> Study:
    apart = storage != out
    if not (out / STUDY_MARK).exists():
        write_json(out / STUDY_MARK, {"format": FORMAT_VERSION, "id": uuid.uuid4().hex, "storage_apart": apart})
    study = Study(out, storage)
    if study.get("storage_apart", False) != apart:
        began = "without `storage`; leave it out" if apart else "with `storage`; give it again"
        raise InputError(f"the study in {out} began {began}, or choose another `out`")
    if apart:
        if not (storage / STUDY_MARK).exists():
            write_json(storage / STUDY_MARK, {"format": FORMAT_VERSION})
        _check_format(storage / STUDY_MARK, read_json(storage / STUDY_MARK))
    return study


@contextmanager
def locked_study(config: Config) -> Iterator[Study]:
    """The config's study, created if need be, for one command at a time."""
    out = Path(config.out)
    for setting, location in (("out", config.out), ("storage", config.storage)):
        if location:
            _check_free(setting, location, config.corpus.path)
    out.mkdir(parents=True, exist_ok=True)
    lock, working = FileLock(out / ".lock"), out / ".working"
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"another keepline command is working in {out}; wait for it, or choose another `out`"
        ) from None
    try:
        study = _opened(out, config.storage_root)
        for folder in (study.storage / name for name in OWN_NAMES) if working.exists() else ():
            # The last command did not end well, and half-written files may be what fills the disk.
            for leftover in () if remote(folder) else folder.rglob(PARTIAL):
                leftover.unlink(missing_ok=True)
        working.touch()
        yield study
        working.unlink()
    finally:
        lock.release()
