"""A trial as a worker gets it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from keepline.files import digest
from keepline.sweep.config.trainer_code import CustomTrainer
from keepline.sweep.study.trial_store import StoredTrial
from keepline.trainers.recipe import TRAINER_VERSION, Recipe
from keepline.trainers.shapes import Shape

STAGED = "cache/staged"
# Part of every stored trial's key.
_PHASE_KEYS = ("pool", "tokens", "unique_tokens", "met_share")


@dataclass(frozen=True)
class Phase:
    """`staged` names a folder of tokens by its content."""

    staged: str
    tokens: int
    unique_tokens: int
    met_share: float


@dataclass(frozen=True)
class EvaluationSpec:
    """The first `count` items of the evaluation stored in `file`. Its results are recorded under `key`."""

    key: str
    metric: str
    file: Path
    count: int


@dataclass(frozen=True)
class Job:
    """`trained_as` is the key of a finished trial that is only to be judged again, whatever its text is called now."""

    storage: Path
    shape: Shape
    recipe: Recipe
    seed: int
    phases: tuple[Phase, ...]
    tokenizer: str
    evaluations: Mapping[str, EvaluationSpec]
    keep_model: bool = True
    custom: CustomTrainer | None = None
    trained_as: str = ""

    @property
    def determinants(self) -> dict[str, Any]:
        """All that decides what is trained. Evaluations are not among them, so adding one trains nothing."""
        return {
            "trainer": self.custom.version if self.custom else TRAINER_VERSION,
            "shape": asdict(self.shape),
            "recipe": asdict(self.recipe),
            "seed": self.seed,
            "phases": [dict(zip(_PHASE_KEYS, astuple(phase), strict=True)) for phase in self.phases],
        }

    @property
    def tokens(self) -> int:
        return sum(phase.tokens for phase in self.phases)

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


class Launcher(Protocol):
    def launch(self, jobs: Sequence[Job], finished: Callable[[Job], None]) -> list[str]:
        """Run every job, calling `finished` after each one that succeeds. Returns the errors of the rest."""
