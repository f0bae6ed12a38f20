"""A study's folder. Only this module knows the files that hold its state and its answers."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import TypeAdapter

from keepline.errors import Damaged, InputError, log
from keepline.files import PARTIAL, digest, read_json, reading_back, remote, to_path, write_json
from keepline.filtering.dedup.item_index import Guarded
from keepline.filtering.readers.folders import STUDY_MARK
from keepline.locks import LOCK, locked
from keepline.sweep.config.settings import Config
from keepline.sweep.evaluations.sets import guarded_of
from keepline.sweep.forecasting.budget_map import BudgetMap
from keepline.sweep.method.suite import Evaluation
from keepline.sweep.study import migrations
from keepline.sweep.study.basis import Basis
from keepline.sweep.study.records import Answers, DecisionRecord, SweepRecord

FORMAT_VERSION = 2
SPARE_MARK = ".study.json"
# What can be worked out again from the user's inputs.
CACHES = ("cache", "scores", "tokenizers", "classifiers")


class Files(NamedTuple):
    """The single files of a study and its folder of waiting trials, by their names under `out`."""

    plan: Path = Path("plan.json")
    decision: Path = Path("decision.json")
    sweep: Path = Path("sweep.json")
    budget_map: Path = Path("map.json")
    trials: Path = Path("trials.csv")
    audit: Path = Path("audit.csv")
    report: Path = Path("report.html")
    backtest: Path = Path("backtest.json")
    backtest_trials: Path = Path("backtest.csv")
    mlflow: Path = Path("mlflow.db")
    pending: Path = Path("pending")

    @classmethod
    def under(cls, out: str | Path) -> Self:
        return cls(*(out / name for name in cls()))


# A folder that holds any of these and is not a study belongs to someone else.
OWN_NAMES = (*map(str, Files()), "trials", "overlap", "rewrites", *CACHES)


@dataclass(frozen=True)
class State:
    """study.json. `guarded` names the evaluation sets that it has trained against; `rungs` are by `Basis.question`."""

    format: int
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    storage_apart: bool = False
    guarded: Sequence[str] = ()
    rungs: Mapping[str, Sequence[tuple[int, int]]] = field(default_factory=dict)
    upgraded: Sequence[str] = ()


def _typed[Value](kind: type[Value], path: Path, value: Any = None) -> Value:
    with reading_back(path):
        return TypeAdapter(kind).validate_python(value or read_json(path))


def _state_in(folder: Path, apart: bool) -> State:
    """A damaged or deleted mark is restored from its spare. Before format 2 there was none, so it is made anew."""
    marks = [mark for name in (STUDY_MARK, SPARE_MARK) if (mark := folder / name).exists()]
    for mark in marks:
        with suppress(Damaged):
            if (state := _typed(State, mark)).format > FORMAT_VERSION:
                raise InputError(
                    f"{mark} has format {state.format}, and this keepline reads up to format {FORMAT_VERSION}; "
                    "upgrade keepline or choose another `out`"
                )
            return state
    return State(1 if marks else FORMAT_VERSION, storage_apart=apart)


def study_id(out: Path) -> str:
    return _state_in(out, False).id


def _write_state(folder: Path, state: Mapping[str, Any]) -> None:
    for name in (SPARE_MARK, STUDY_MARK):
        write_json(folder / name, state)


class Study:
    """`out` holds the results. `storage`, by default the same folder, holds what workers read and write."""

    def __init__(self, out: Path, storage: Path, state: State) -> None:
        self.out, self.storage, self.state = out, storage, state
        self.files, self.export = Files.under(out), storage / "export"

    def _update(self, **changes: Any) -> None:
        self.state = replace(self.state, **changes)
        _write_state(self.out, asdict(self.state))

    def is_cache(self, file: Path) -> bool:
        return any(file.is_relative_to(self.storage / name) for name in CACHES)

    def guarded(self, evaluations: Sequence[Evaluation]) -> list[Guarded]:
        """The text to keep out: that of `evaluations`, and of any that the study has trained against."""
        sets = {digest(own): own for own in (guarded_of(one.items, one.documents) for one in evaluations if one.items)}
        for key in self.state.guarded:
            if key not in sets and (file := self.storage / "overlap" / f"{key}.json").exists():
                sets[key] = _typed(Guarded, file)
        return [sets[key] for key in sorted(sets)]

    def _freeze(self, sets: Sequence[Guarded]) -> list[str]:
        for one in sets:
            write_json(self.storage / "overlap" / f"{digest(one)}.json", one)
        return sorted(set(map(digest, sets)))

    def begin_sweep(self, basis: Basis, sets: Sequence[Guarded], rung: tuple[int, int]) -> None:
        """Note what the coming trials rest on, and withdraw the last decision."""
        trained = sorted({rung, *self.state.rungs.get(basis.question, ())})
        self._update(guarded=self._freeze(sets), rungs={**self.state.rungs, basis.question: trained})
        self.files.decision.unlink(missing_ok=True)

    def end_sweep(
        self, sweep: SweepRecord, decision: Mapping[str, Any], budget_map: Mapping[str, Any] | None
    ) -> Answers:
        self.files.budget_map.unlink(missing_ok=True)
        write_json(self.files.sweep, asdict(sweep) | {"trials": [trial.to_json() for trial in sweep.trials]})
        if budget_map:
            write_json(self.files.budget_map, budget_map)
        write_json(self.files.decision, decision)
        return self._answers(sweep.basis, sweep)

    def _answers(self, now: Basis, sweep: SweepRecord) -> Answers:
        decision, budget_map = self.files.decision, self.files.budget_map
        return Answers(
            now,
            sweep,
            _typed(DecisionRecord, decision) if decision.exists() else None,
            _typed(BudgetMap, budget_map) if budget_map.exists() else None,
        )

    def answers(self, now: migrations.Present) -> Answers:
        if not (file := self.files.sweep).exists():
            return Answers(now.basis)
        if "basis" not in (sweep := _typed(dict, file)):
            sweep["basis"] = migrations.basis_of(sweep, self.storage, now)
        return self._answers(now.basis, _typed(SweepRecord, file, sweep))

    def _open(self, config: Config) -> None:
        """Bring the study, and a storage that is apart from it, to the present format."""
        apart = self.storage != self.out
        if self.state.storage_apart != apart:
            began = "without `storage`; leave it out" if apart else "with `storage`; give it again"
            raise InputError(f"the study in {self.out} began {began}, or choose another `out`")
        stored, redone = _state_in(self.storage, False) if apart else self.state, []
        if self.state.format == 1:
            migrations.keep_classifiers(self.out, self.storage)
            sets = migrations.guarded_sets(self.storage, config)
            self.state = replace(self.state, guarded=self._freeze(sets))
            redone += migrations.upgrade_results(self.out, self.storage, self.state.id, self.state.guarded)
        if stored.format == 1:
            redone += migrations.upgrade_storage(self.storage, config)
        if apart:
            _write_state(self.storage, asdict(stored) | {"format": FORMAT_VERSION})
        self._update(format=FORMAT_VERSION, upgraded=[*self.state.upgraded, *redone])
        if redone:
            log.warning("Upgraded the study, as keepline's changelog explains. %s", " ".join(redone))


def _check_free(setting: str, location: str, corpus: Sequence[str]) -> None:
    if location.rstrip("/") in (path.rstrip("/") for path in corpus):
        raise InputError(f"{setting} is the corpus's own folder, {location}; choose another")
    try:
        folder = to_path(location)
        is_file, marks = folder.is_file(), [name for name in (STUDY_MARK, SPARE_MARK) if (folder / name).exists()]
        if (stored := remote(folder)) and not marks:
            stored[0].ls(stored[1].partition("/")[0])  # a missing bucket is a typing mistake
    except Exception as error:  # each fsspec backend has errors of its own
        raise InputError(f"cannot use {setting} {location}: {error}") from None
    if is_file:
        raise InputError(f"{setting} must be a folder, and {location} is a file")
    if marks == [STUDY_MARK] and not (folder / LOCK).exists():
        try:
            _typed(State, folder / STUDY_MARK)
        except Damaged:
            marks = []
    for name in () if marks else (STUDY_MARK, *OWN_NAMES):
        if (folder / name).exists():
            raise InputError(f"{location} holds {name} and is not a keepline study; choose another `{setting}`")


@contextmanager
def locked_study(config: Config) -> Iterator[Study]:
    """The config's study, created if need be. Its folder and its storage serve one command at a time."""
    out, storage = Path(config.out), config.storage_root
    for setting, location in (("out", config.out), ("storage", config.storage)):
        if location:
            _check_free(setting, location, config.corpus.locations)
    with ExitStack() as locks:
        for folder in dict.fromkeys((out, storage)):
            locks.enter_context(locked(folder, out))
        study, working = Study(out, storage, _state_in(out, storage != out)), out / ".working"
        study._open(config)
        for folder in (storage / name for name in OWN_NAMES) if working.exists() else ():
            # The last command did not end well, and half-written files may be what fills the disk.
            for leftover in () if remote(folder) else folder.rglob(PARTIAL):
                leftover.unlink(missing_ok=True)
        working.touch()
        yield study
        working.unlink()
