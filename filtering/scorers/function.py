"""The user's own Python function."""

import os
from typing import ClassVar, Literal, Self

import numpy as np

from keepline import user_code
from keepline.filtering.corpus import Corpus
from keepline.filtering.readers.documents import Batch
from keepline.filtering.records.fields import number
from keepline.filtering.scorers.base import Scorer, Scores
from keepline.filtering.workspace import Workspace


class Function(Scorer):
    """The function takes a document's text, or its whole record, and returns a number or None."""

    main_setting: ClassVar[str] = "function"
    spot_checked: ClassVar[bool] = True

    function: user_code.FunctionName
    takes: Literal["text", "record"] = "text"

    _loading: str = ""

    def prepare(self, workspace: Workspace, corpus: Corpus, counting_tokenizer: str) -> Self:
        ready = super().prepare(workspace, corpus, counting_tokenizer)
        # Each command loads it anew, for the files that it reads on import.
        ready._loading = os.urandom(8).hex()
        return ready

    def version(self, workspace: Workspace) -> str:
        return user_code.version(self.function)

    def identity(self) -> object:
        return self._version, self.takes

    def fields(self) -> tuple[str, ...] | None:
        return None if self.takes == "record" else ()

    def score(self, batch: Batch) -> Scores:
        function = user_code.load_function(self.function, self._loading)
        inputs = batch.records if self.takes == "record" else batch.texts
        scores = np.full(len(batch), np.nan)
        for index in np.flatnonzero(batch.status == 0).tolist():
            try:
                value = function(inputs[index])
                scores[index] = number(value.item() if hasattr(value, "item") else value)
            except Exception as error:
                batch.reject(index, f"{self.function} gave no number ({type(error).__name__}: {str(error)[:200]})")
        return scores
