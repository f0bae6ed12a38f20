"""The interface of a scorer."""

import importlib
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from keepline.errors import InputError
from keepline.filtering.corpus import Corpus
from keepline.filtering.formats.base import Shard
from keepline.filtering.readers.documents import Batch
from keepline.filtering.workspace import Workspace
from keepline.settings import Settings

Scores = NDArray[np.floating[Any]]


def require(module: str, installer: str = "") -> Any:
    """Unless it has an `installer`, the module comes with the extra of its name."""
    try:
        return importlib.import_module(module)
    except ImportError:
        command = installer or f"pip install '.[{module}]'"
        raise InputError(f"this needs {module}; in keepline's folder run: {command}") from None


class Scorer(Settings):
    """A scorer is its settings. It is prepared once, then sent to workers, which load models through a cache."""

    # The side of a threshold that is kept, where the kind of score settles it.
    keep: ClassVar[str | None] = None
    # The setting that a bare value stands for, as in `{column: score}`.
    main_setting: ClassVar[str] = ""
    # Whether it runs a torch model, which takes a GPU where there is one.
    neural: ClassVar[bool] = False
    # Whether its scores may depend on more than its identity, so that stored ones are tried before they are reused.
    spot_checked: ClassVar[bool] = False

    _version: Any = None

    def version(self, workspace: Workspace) -> Any:
        """What tells one state of the files that it names from another."""
        return None

    def prepare(self, workspace: Workspace, corpus: Corpus, counting_tokenizer: str) -> Self:
        """A copy that is ready to score, with whatever had to be fitted or trained."""
        ready = self.model_copy()
        ready._version = self.version(workspace)
        return ready

    def identity(self) -> object:
        """All that determines the scores of a prepared scorer, files by their content."""
        return self.model_dump()

    def shard_identity(self, shard: Shard) -> object:
        """What determines one shard's scores besides that and the shard itself."""
        return None

    def fields(self) -> tuple[str, ...] | None:
        """The record fields that it reads besides the text; None for whole records."""
        return ()

    def score(self, batch: Batch) -> Scores:
        """One score for each record, NaN where there is none. Those of unusable records are ignored.

        The array's type is the precision at which thresholds are compared.
        """
        raise NotImplementedError

    def check_length(self, shard: Shard, records: int | None) -> None:
        """Called before a shard's table is stored. `records` is None where this worker saw only some of them."""


class TextScorer(Scorer):
    """A scorer that needs only the text."""

    def score(self, batch: Batch) -> Scores:
        usable = np.flatnonzero(batch.status == 0)
        scores = np.full(len(batch), np.nan)
        if len(usable):
            scores[usable] = self.score_texts([batch.texts[index] for index in usable])
        return scores

    def score_texts(self, texts: list[str]) -> list[float]:
        raise NotImplementedError
