"""From the tokens of a sample to those of the pool that it was drawn from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, Literal

import numpy as np

from keepline.errors import InputError
from keepline.filtering.corpus import Corpus
from keepline.filtering.scored import ScoredCorpus
from keepline.filtering.tables.yields import Yield
from keepline.filtering.workspace import Workspace
from keepline.quantities import short
from keepline.rules import Cut, Rule
from keepline.sweep.config.corpus import PoolSettings
from keepline.sweep.config.settings import Config
from keepline.sweep.planning.tally import CONTROL, Tally

# Student's t for 95% with the fewest files that a sample reads.
_Z = 2.04


def _margin(variance: float, unseen: float) -> float:
    """A score interval's: it allows for a few documents of `unseen` tokens that the sample happened to miss."""
    return _Z * math.sqrt(variance + (_Z * unseen / 2) ** 2) + _Z**2 * unseen / 2


@dataclass(frozen=True)
class Scale:
    """`raw` and `unique` are the whole sample's yields in each shard, before and after exact deduplication.

    `known` is what was known of the pool, from which its `total_tokens` follow. `sizes` are the shards' bytes.
    Each of a corpus's named `sources` has a scale of its own, for the run of `shards` that it holds.
    """

    raw: Sequence[Yield]
    unique: Sequence[Yield]
    total_tokens: float | None = None
    unique_share: float = 1.0
    known: Literal["tokens", "chars", "bytes"] = "tokens"
    shard_share: float = 1.0
    sizes: Sequence[int] = ()
    shards: slice = field(default_factory=lambda: slice(None))
    sources: Mapping[str, Scale] = field(default_factory=dict)

    def of(self, source: str | None) -> Scale:
        return self.sources.get(source or "", self)

    @property
    def pools(self) -> Mapping[str, Scale]:
        return self.sources or {"": self}

    def tokens(self, rule: Rule, kept_parts: Sequence[Yield]) -> float:
        """U, from a rule's yield in each shard."""
        return sum(
            sum(part.tokens for part in kept_parts[one.shards]) * one.factor(rule) for one in self.pools.values()
        )

    def _parts(self, rule: Rule) -> Sequence[Yield]:
        return self.raw if rule.dedup == "none" else self.unique

    def factor(self, rule: Rule) -> float:
        if self.total_tokens is None:
            return 1.0
        pool = self.total_tokens * (1.0 if rule.dedup == "none" else self.unique_share)
        return pool / max(1, sum(part.tokens for part in self._parts(rule)))

    def interval(self, rule: Rule, kept_parts: Sequence[Yield]) -> tuple[int, int] | None:
        """95% for U, which is estimated as a ratio to what is known of the pool. Sources' ends are added up."""
        if not any(one.total_tokens for one in self.pools.values()):
            return None
        lows, highs = zip(*(one._ends(rule, kept_parts[one.shards]) for one in self.pools.values()), strict=True)
        return sum(lows), sum(highs)

    def _ends(self, rule: Rule, kept_parts: Sequence[Yield]) -> tuple[int, int]:
        if self.total_tokens is None:
            return (sum(part.tokens for part in kept_parts),) * 2
        parts = self._parts(rule)
        kept, whole = sum(kept_parts, Yield()), sum(parts, Yield())
        measures, products, squares = {
            "tokens": ([part.tokens for part in parts], kept.squared_tokens, whole.squared_tokens),
            "chars": ([part.chars for part in parts], kept.tokens_by_chars, whole.squared_chars),
            "bytes": (self.sizes, 0, 0),
        }[self.known]
        ratio = kept.tokens / sum(measures)
        variance = max(0.0, kept.squared_tokens - 2 * ratio * products + ratio**2 * squares)
        if self.shard_share < 1:  # whole files were drawn, and their documents are alike
            residuals = [mine.tokens - ratio * measure for mine, measure in zip(kept_parts, measures, strict=True)]
            variance = max(variance, float(np.var(residuals, ddof=1)) * len(residuals) * (1 - self.shard_share))
        # How far one more document of a typical token's length would move the estimate, if kept and if dropped.
        typical, share = whole.squared_tokens / whole.tokens, kept.tokens / whole.tokens
        up, down = (
            (typical, 0.0) if self.known == "bytes" else (typical * (1 - share), typical * share * bool(rule.cut))
        )
        low, high = max(0, kept.tokens - _margin(variance, down)), kept.tokens + _margin(variance, up)
        high = min(high, whole.tokens) if self.known == "tokens" else high
        return max(kept.tokens, round(low * self.factor(rule))), round(high * self.factor(rule))


def _open(config: Config, workspace: Workspace, name: str, pool: PoolSettings) -> Corpus:
    reading = pool.reading.model_copy(update={"path": pool.pool or pool.path})
    return Corpus.open(reading, workspace, leave_out=config.evaluation_paths, source=name)


def open_pool(config: Config, workspace: Workspace) -> Corpus:
    return Corpus.joined({name: _open(config, workspace, name, pool) for name, pool in config.corpus.pools.items()})


def _whole(config: Config, workspace: Workspace, scored: ScoredCorpus, cut: Cut | None = None) -> list[list[Yield]]:
    return Tally(config, workspace, scored).yields([Rule(cut, dedup) for dedup in ("none", "exact")])


def _measure(config: Config, workspace: Workspace, name: str, scored: ScoredCorpus, shards: slice) -> Scale:
    settings, corpus = config.corpus.pools[name], scored.corpus.sources.get(name, scored.corpus)
    if not settings.is_sample:
        return Scale((), (), shards=shards)
    raw, unique = (parts[shards] for parts in _whole(config, workspace, scored.with_overlap()))
    tokens = sum(part.tokens for part in raw)
    total = tokens / corpus.shard_share / corpus.document_share
    if isinstance(settings.unique_share, float):
        share = settings.unique_share
    else:  # the whole pool's characters, in all and in distinct documents, from a pass that tokenises nothing
        hashed = ScoredCorpus.of(
            workspace, _open(config, workspace, name, settings), "", {CONTROL.label: CONTROL.score}
        )
        chars, unique_chars = (
            sum(part.chars for part in parts) for parts in _whole(config, workspace, hashed, Cut(CONTROL.label))
        )
        total, share = tokens * chars / max(1, sum(part.chars for part in raw)), unique_chars / chars
    total = settings.total_tokens or total
    if total < 0.95 * tokens:
        key = f"corpus.path.{name}" if name else "corpus"
        raise InputError(
            f"{key}.total_tokens is {short(total)}, yet the sample alone holds {short(tokens)}; give the pool's size"
        )
    if not any(part.tokens for part in unique):
        raise InputError(f"the source {name} has no text left that is not in another; leave it out")
    known: Final = "tokens" if settings.total_tokens else "chars" if settings.unique_share == "measure" else "bytes"
    return Scale(raw, unique, total, share, known, corpus.shard_share, [shard.size for shard in corpus.shards], shards)


def measure_scale(config: Config, workspace: Workspace, scored: ScoredCorpus) -> Scale:
    scales, start = {}, 0
    for name, corpus in (scored.corpus.sources or {"": scored.corpus}).items():
        scales[name] = _measure(config, workspace, name, scored, slice(start, start := start + len(corpus.shards)))
    return scales.get("") or Scale((), (), sources=scales)
