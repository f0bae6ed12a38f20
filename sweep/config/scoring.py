"""A scorer, and the side of it to keep, as a config names them."""

import difflib
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer, PlainValidator, ValidationInfo

from keepline.filtering.scorers import SCORERS, Scorer, kind_of
from keepline.settings import lowered

Direction = Annotated[Literal["below", "above"], BeforeValidator(lowered)]


def _scorer(value: Any, info: ValidationInfo) -> Scorer:
    if isinstance(value, Scorer):
        return value
    if callable(value):
        value = {"python": value}
    if isinstance(value, dict) and len(value) != 1:
        raise ValueError(
            "name one scorer, as in {column: score}; its own settings go inside, as in {fasttext: {model: m}}"
        )
    written, options = next(iter(value.items())) if isinstance(value, dict) else (value, None)
    kind = str(lowered(written))
    if kind not in SCORERS:
        near = difflib.get_close_matches(kind, SCORERS, 1)
        hint = f"did you mean {near[0]}?" if near else f"for a field of the records write {{column: {written}}}"
        raise ValueError(f"{written!r} is not one of {', '.join(SCORERS)}; {hint}")
    if options is not None and not isinstance(options, dict):
        options = {SCORERS[kind].main_setting: options}
    return SCORERS[kind].model_validate(options or {}, context=info.context)


def check_direction(scorer: Scorer, keep: str | None) -> None:
    if not (keep or scorer.keep):
        raise ValueError("say which side to keep: `keep: above` if a higher score is better, else `keep: below`")


ScorerChoice = Annotated[
    Scorer,
    PlainValidator(_scorer),
    PlainSerializer(lambda scorer, info: {kind_of(scorer): scorer.model_dump(mode=info.mode)}),
]
