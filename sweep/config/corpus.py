"""The `corpus` section: one body of text or several sources by name, their weights, and rewrites."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, PlainValidator, TypeAdapter, ValidationInfo, model_validator

from keepline.filtering.readers.settings import ReaderSettings
from keepline.quantities import Quantity, Share
from keepline.settings import AS_FUNCTION, Locations, Settings, as_list, lowered, shorthand
from keepline.sweep.config.scoring import Direction, ScorerChoice, check_direction
from keepline.user_code import FunctionName

MAX_WEIGHTED_SOURCES, MAX_WEIGHTINGS = 50, 50
REWRITES = "rewrites"
# What says how large one pool is, and so is not handed down from `corpus` to its sources.
_OWN = ("total_tokens", "pool")

Dedup = Annotated[Literal["none", "exact", "near", "substring"], BeforeValidator(lowered)]


class PoolSettings(ReaderSettings):
    """Text to read, and the pool that it may be a sample of."""

    total_tokens: Quantity | None = None
    unique_share: Annotated[Literal["measure"] | Share | None, BeforeValidator(lowered)] = None
    sample: Share | None = None
    seed: int = Field(0, ge=0, lt=2**31)
    pool: Locations | None = None

    @property
    def reading(self) -> ReaderSettings:
        return ReaderSettings(**{name: getattr(self, name) for name in ReaderSettings.model_fields})

    @property
    def is_sample(self) -> bool:
        return bool(self.total_tokens or self.pool or (self.sample or 1) < 1)

    def check(self) -> None:
        if self.is_sample and self.unique_share is None:
            raise ValueError(
                "a sample hides the pool's duplicates, so set unique_share: 1 for a deduplicated pool, "
                "the share that you know, or `measure` to hash the whole pool"
            )
        if self.unique_share is not None and not self.is_sample:
            raise ValueError("unique_share describes a larger pool; give total_tokens too, or leave it out")
        if self.unique_share == "measure" and not (self.pool or self.sample):
            raise ValueError("unique_share: measure reads the whole pool; name its files in corpus.pool")
        if self.pool and not self.total_tokens and self.unique_share != "measure":
            raise ValueError("with pool, give its total_tokens, or set unique_share: measure")


class SourceSettings(PoolSettings):
    """`score` and `keep` stand in for the filter's."""

    score: ScorerChoice | None = None
    keep: Direction | None = None

    @model_validator(mode="after")
    def _has_direction(self) -> Self:
        if self.score:
            check_direction(self.score, self.keep)
        return self


def _paths(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, dict):
        return TypeAdapter(Locations).validate_python(value, context=info.context)
    named = {str(name): own for name, own in value.items() if own is not None}
    if not 0 < len(named) <= MAX_WEIGHTED_SOURCES:
        raise ValueError(f"name from 1 to {MAX_WEIGHTED_SOURCES} sources")
    for name in named:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name) or name == REWRITES:
            raise ValueError(f"{name!r} cannot name a source; use letters, digits, _, - and ., and not {REWRITES!r}")
    sources = TypeAdapter(dict[str, Annotated[SourceSettings, shorthand("path")]])
    return sources.validate_python(named, context=info.context)


def _weighting(value: Any) -> dict[str, float]:
    if not isinstance(value, dict) or not 0 < len(value) <= MAX_WEIGHTED_SOURCES:
        raise ValueError(f"give up to {MAX_WEIGHTED_SOURCES} sources a weight each, as in {{web: 70%, code: 30%}}")
    written, weights = {str(name): str(weight).strip() for name, weight in value.items()}, {}
    for name, text in written.items():
        try:
            weights[name] = float(text.removesuffix("%"))
        except ValueError:
            weights[name] = math.nan
        if not 0 <= weights[name] < 1e30:
            raise ValueError(f"{name} has the weight {text!r}; write it like 30% or 3, or 0 to leave the source out")
    total, kinds = sum(weights.values()), {text.endswith("%") for name, text in written.items() if weights[name]}
    if len(kinds) != 1:
        raise ValueError("give every weight as a percentage or every one as a plain number, and not all as 0")
    # Three times 33% is meant as thirds.
    if True in kinds and abs(total - 100) > 1 + 1e-9:
        raise ValueError(f"the percentages add up to {total:g}%, not 100%; mend them, or give plain numbers")
    return {name: round(weight / total, 12) for name, weight in weights.items()}


class RewriteSettings(Settings):
    """Records at `path` whose id names an original, or a `function` or `command` that writes them."""

    path: Locations | None = None
    text_field: str = "text"
    id_field: str = "id"
    function: FunctionName | None = None
    command: Annotated[tuple[str, ...], Field(min_length=1)] | None = None

    def reading(self, path: tuple[str, ...]) -> ReaderSettings:
        return ReaderSettings(path=path, text_field=self.text_field, id_field=self.id_field)

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if bool(self.path) + bool(self.function) + bool(self.command) != 1:
            raise ValueError("give one of path, function and command")
        return self


class CorpusSettings(PoolSettings):
    path: Annotated[Any, PlainValidator(_paths)]
    dedup: Annotated[tuple[Dedup, ...], BeforeValidator(as_list), Field(min_length=1)] = ("exact",)
    downloads: ByteSize = ByteSize(100 * 10**9)
    weights: Annotated[
        tuple[Annotated[dict[str, float], BeforeValidator(_weighting)], ...],
        BeforeValidator(as_list),
        Field(max_length=MAX_WEIGHTINGS),
    ] = ()
    rewrites: Annotated[RewriteSettings, shorthand("path"), AS_FUNCTION] | None = None

    @property
    def sources(self) -> dict[str, SourceSettings]:
        """Those that `path` names. Each takes from here the keys that it does not set."""
        sources = {}
        for name, own in self.path.items() if isinstance(self.path, dict) else ():
            shared = (self.model_fields_set & PoolSettings.model_fields.keys()) - own.model_fields_set
            source = own.model_copy(update={key: getattr(self, key) for key in shared})
            exact = "unique_share" in shared and not source.is_sample
            sources[name] = source.model_copy(update={"unique_share": None}) if exact else source
        return sources

    @property
    def pools(self) -> Mapping[str, PoolSettings]:
        """The sources, or the one body of text under the name ""."""
        return self.sources or {"": self}

    @property
    def locations(self) -> list[str]:
        return [location for pool in self.pools.values() for location in pool.path]

    @property
    def has_sources(self) -> bool:
        return bool(self.sources or self.source_field)

    @property
    def has_larger_pool(self) -> bool:
        """Whether there are files of the pool that a study does not read."""
        return any(pool.pool or pool.sample for pool in self.pools.values())

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.sources and any(getattr(self, key) for key in _OWN):
            raise ValueError("each source has a pool of its own, so give total_tokens and pool beside its path")
        if any(source.source_field for source in self.sources.values()):
            raise ValueError("sources are told apart by name or by source_field, not both")
        if self.weights and not self.has_sources:
            raise ValueError("weights are for sources; name them under path, or give source_field")
        for name, pool in self.pools.items():
            try:
                pool.check()
            except ValueError as error:
                raise ValueError(f"{name}: {error}".removeprefix(": ")) from None
        return self
