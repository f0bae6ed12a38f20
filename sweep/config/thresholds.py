"""Where to cut, as a user writes it: `0.25` is a score, `70%` a share of tokens, `{from: , to: }` a band,
and `{by_source: }` one of those for each source.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer, PlainValidator

from keepline.quantities import parse_share
from keepline.settings import as_list, lowered


@dataclass(frozen=True)
class Threshold:
    """A band has a `start` too. Shares count from the best-scoring end, so `{from: 15%, to: 85%}` drops both ends."""

    value: float
    is_share: bool = False
    start: float | None = None

    def written(self) -> Any:
        def one(number: float) -> float | str:
            return f"{100 * number:.6g}%" if self.is_share else number

        return one(self.value) if self.start is None else {"from": one(self.start), "to": one(self.value)}

    def __str__(self) -> str:
        written = self.written()
        return str(written) if self.start is None else f"{written['from']} to {written['to']}"


@dataclass(frozen=True)
class BySource(Threshold):
    """A source that is not named is kept whole."""

    sources: tuple[tuple[str, Threshold], ...] = ()

    @classmethod
    def of(cls, sources: Mapping[str, Threshold]) -> BySource:
        return cls(1.0, True, None, tuple(sources.items()))

    def written(self) -> Any:
        return {"by_source": {name: own.written() for name, own in self.sources}}


def _point(value: Any) -> Threshold:
    if str(value).strip().endswith("%"):
        return Threshold(parse_share(value), is_share=True)
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{value!r} is neither a score such as 0.25 nor a share of tokens such as 70%")
    return Threshold(number)


def parse_threshold(value: Any) -> Threshold:
    if isinstance(value, Threshold):
        return value
    if not isinstance(value, dict):
        return _point(value)
    if set(value) == {"by_source"} and isinstance(named := value["by_source"], dict) and named:
        own = {str(name): parse_threshold(one) for name, one in named.items() if one is not None}
        if not any(isinstance(one, BySource) for one in own.values()):
            return BySource.of(own)
    if set(value) != {"from", "to"}:
        raise ValueError(
            "a band is written {from: 0.2, to: 0.3} or {from: 15%, to: 85%}, "
            "and a cut for each source {by_source: {web: 50%, code: 90%}}"
        )
    start, end = _point(value["from"]), _point(value["to"])
    if start.is_share != end.is_share or start.value >= end.value:
        raise ValueError("a band's ends are both scores or both shares, and `from` is the smaller")
    return Threshold(end.value, end.is_share, start.value)


def _listed(value: Any) -> Any:
    # `0.2,0.3` on a command line is a list; `0,25` could be one number.
    if isinstance(value, str) and "," in value and all(re.search(r"[.%]", part) for part in value.split(",")):
        return value.split(",")
    # The no-filter arm is always there, so listing it adds nothing.
    return [item for item in as_list(value) if lowered(item) not in (None, "none")]


OneThreshold = Annotated[Threshold, PlainValidator(parse_threshold), PlainSerializer(lambda one: one.written())]
Thresholds = Annotated[tuple[OneThreshold, ...], BeforeValidator(_listed)]
ThresholdsOrAuto = Annotated[Thresholds | None, BeforeValidator(lambda v: None if lowered(v) == "auto" else v)]
