"""A trial as a worker gets it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from keepline.files import digest
from keepline.sweep.config.trainer_code import CustomTrainer
from keepline.sweep.method.pace import stack_size
from keepline.sweep.study.trial_store import StoredTrial
from keepline.trainers.recipe import TRAINER_VERSION, Recipe
from keepline.trainers.shapes import Shape

STAGED = "cache/staged"
TRUNKS = f"{STAGED}/trunks"


@dataclass(frozen=True)
class Supply:
    """A draw from the folder of tokens that `staged` names by its content."""

    staged: str
    tokens: int
    unique_tokens: int
    met_share: float
    seen_share: float = 0.0

    def determinants(self, blended: bool) -> dict[str, Any]:
        """A `blended` one shares its phase with the one before. What is unused is left out, to keep stored keys."""
        first = {"pool": self.staged, "tokens": self.tokens, "unique_tokens": self.unique_tokens}
        unusual = {"seen_share": self.seen_share, "blended": blended}
        return first | {"met_share": self.met_share} | {name: value for name, value in unusual.items() if value}


@dataclass(frozen=True)
class EvaluationSpec:
    """The first `count` items of the evaluation stored in `file`. Its results are recorded under `key`."""

    key: str
    metric: str
    file: Path
    count: int


@dataclass(frozen=True)
class Job:
    """`trained_as` is the key of a finished trial that is only to be judged again, whatever its text is called now.

    `device` is the kind that it trains on, and `about` says in the study's terms what it is.
    """

    storage: Path
    shape: Shape
    recipe: Recipe
    seed: int
    phases: tuple[tuple[Supply, ...], ...]
    tokenizer: str
    evaluations: Mapping[str, EvaluationSpec]
    keep_model: bool = True
    custom: CustomTrainer | None = None
    trained_as: str = ""
    device: str = "cpu"
    about: Mapping[str, Any] = field(default_factory=dict)

    @property
    def determinants(self) -> dict[str, Any]:
        """All that decides what is trained. Evaluations are not among them, so adding one trains nothing.

        The kind of device is, so that a sweep which moves to another never compares arms across the two.
        """
        return {
            "trainer": self.custom.version if self.custom else TRAINER_VERSION,
            "shape": asdict(self.shape),
            "recipe": self.recipe.identity,
            "seed": self.seed,
            "phases": [one.determinants(bool(at)) for phase in self.phases for at, one in enumerate(phase)],
        } | ({} if self.custom or self.device == "cpu" else {"device": self.device})

    @property
    def tokens(self) -> int:
        return sum(one.tokens for phase in self.phases for one in phase)

    @property
    def trunk(self) -> Path | None:
        """Where the state at the start of its last phase is kept, for all runs that are the same up to there."""
        if self.custom or len(self.phases) < 2:
            return None
        same = self.determinants | {"phases": self.determinants["phases"][: -len(self.phases[-1])]}
        return self.storage / TRUNKS / f"{digest(same, self.tokens)}.pt"

    @cached_property
    def key(self) -> str:
        return self.trained_as or digest(self.determinants)

    @property
    def stored(self) -> StoredTrial:
        return StoredTrial(self.storage, self.key)

    def is_done(self) -> bool:
        record = self.stored.read()
        return bool(record and (record.diverged or all(one.key in record.results for one in self.evaluations.values())))

    def needs_training(self) -> bool:
        return not self.is_done() and not (self.stored.read() and self.stored.model_file.exists())


def waves(jobs: Sequence[Job]) -> list[list[Job]]:
    """First one job for each trunk that is missing, with all that need none; then those that branch from them."""
    first: list[Job] = []
    second: list[Job] = []
    coming: set[Path] = set()
    for job in jobs:
        missing = job.trunk if job.trunk and job.needs_training() and not job.trunk.exists() else None
        (second if missing in coming else first).append(job)
        coming.update([missing] if missing else [])
    return list(filter(None, (first, second)))


def stacks(jobs: Sequence[Job], workers: int) -> list[list[Job]]:
    """Groups of jobs to train as one model each: as few as keep all `workers` busy, and of like size."""
    alike: dict[object, list[Job]] = {}
    for job in jobs:
        alike.setdefault((job.shape, job.recipe, job.tokens), []).append(job)
    found = []
    for own in alike.values():
        job = own[0]
        size = 1 if job.custom or not job.tokens else stack_size(job.device, job.recipe.batch(job.shape, job.tokens))
        count = min(len(own), workers * math.ceil(len(own) / size / workers))
        found += [own[start::count] for start in range(count)]
    return found


class Launcher(Protocol):
    def launch(self, jobs: Sequence[Job], finished: Callable[[Job], None]) -> list[str]:
        """Run every job, calling `finished` after each one that succeeds. Returns the errors of the rest."""
