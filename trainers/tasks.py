"""Evaluations as a trainer sees them: token ids, and the byte counts that make losses comparable."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ids = Sequence[int]
Metrics = dict[str, float]


@dataclass(frozen=True)
class TextTask:
    """Held-out text end to end. End tokens separate its documents and are not scored."""

    tokens: NDArray[np.unsignedinteger]
    text_bytes: int


@dataclass(frozen=True)
class Question:
    """`answers[right]` is the right one. A question with one answer is a completion."""

    context: Ids
    answers: Sequence[Ids]
    right: int
    right_bytes: int


@dataclass(frozen=True)
class ChoiceTask:
    questions: Sequence[Question]


@dataclass(frozen=True)
class Example:
    sentences: Sequence[Ids]
    label: int


@dataclass(frozen=True)
class FinetuneTask:
    train: Sequence[Example]
    dev: Sequence[Example]
    classes: int


Task = TextTask | ChoiceTask | FinetuneTask
