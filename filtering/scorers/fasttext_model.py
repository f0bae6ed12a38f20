"""The probability of one label under a fastText model, as in DCLM."""

from functools import lru_cache
from typing import Any, ClassVar

from keepline.errors import InputError
from keepline.filtering.scorers.base import TextScorer, require
from keepline.filtering.workspace import Workspace
from keepline.settings import LocalFile

PREFIX = "__label__"


@lru_cache(2)
def _load(path: str, fingerprint: str) -> Any:
    try:
        return require("fasttext").load_model(path)
    except ValueError as error:
        raise InputError(f"{path} is not a fastText model ({error})") from None


def one_line(text: str) -> str:
    """fastText reads a line at a time. This is DCLM's way of making one."""
    return " ".join(text.strip().splitlines())


def probabilities(path: str, fingerprint: str, label: str, lines: list[str]) -> list[float]:
    model, wanted = _load(path, fingerprint), PREFIX + label.removeprefix(PREFIX)
    if wanted not in model.labels:
        raise InputError(f"{path} has no label {label!r}; set `label` to one of: {', '.join(model.labels[:20])}")
    labels, values = model.predict(lines, k=-1)
    # A hierarchical softmax leaves out labels that it finds all but impossible.
    return [float(dict(zip(*found, strict=True)).get(wanted, 0.0)) for found in zip(labels, values, strict=True)]


class FastText(TextScorer):
    keep: ClassVar[str | None] = "above"
    main_setting: ClassVar[str] = "model"

    model: LocalFile
    label: str = "hq"

    def version(self, workspace: Workspace) -> str:
        return workspace.fingerprint(self.model)

    def identity(self) -> object:
        return self._version, self.label

    def score_texts(self, texts: list[str]) -> list[float]:
        return probabilities(self.model, self._version, self.label, list(map(one_line, texts)))
