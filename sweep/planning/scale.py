"""From the tokens of a sample to those of the pool that it was drawn from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Literal

import numpy as np

from keepline.errors import InputError
from keepline.files import digest
from keepline.filtering.corpus import Corpus
from keepline.filtering.dedup.duplicates import Preference, deduplicate
from keepline.filtering.scorers import Noise
from keepline.filtering.tables.scoring import score_shards
from keepline.filtering.tables.shard_table import ShardTable, TableColumns
from keepline.filtering.tables.yields import Yield
from keepline.quantities import short
from keepline.rules import Cut, Rule
from keepline.sweep.planning.tally import ScoredCorpus

# Student's t for 95% with the fewest files that a sample reads.
_Z = 2.04


def _margin(variance: float, unseen: float) -> float:
    """A score interval's: it allows for a few documents of `unseen` tokens that the sample happened to miss."""
    return _Z * math.sqrt(variance + (_Z * unseen / 2) ** 2) + _Z**2 * unseen / 2


@dataclass(frozen=True)
class Scale:
    """`raw` and `unique` are the whole sample's yields in each shard, before and after exact deduplication.

    `known` is what was known of the pool, from which its `total_tokens` follow. `sizes` are the shards' bytes.
    """

    raw: Sequence[Yield]
    unique: Sequence[Yield]
    total_tokens: float | None = None
    unique_share: float = 1.0
    known: Literal["tokens", "chars", "bytes"] = "tokens"
    shard_share: float = 1.0
    sizes: Sequence[int] = ()

    def _parts(self, rule: Rule) -> Sequence[Yield]:
        return self.raw if rule.dedup == "none" else self.unique

    def factor(self, rule: Rule) -> float:
        if self.total_tokens is None:
            return 1.0
        pool = self.total_tokens * (1.0 if rule.dedup == "none" else self.unique_share)
        return pool / max(1, sum(part.tokens for part in self._parts(rule)))

    def interval(self, rule: Rule, kept_parts: Sequence[Yield]) -> tuple[int, int] | None:
        """95% for U, which is estimated as a ratio to what is known of the pool."""
        if self.total_tokens is None:
            return None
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


def _characters(shard_table: ShardTable) -> tuple[int, int]:
    columns = TableColumns(shard_table)
    chars = columns.get("chars").astype(np.int64)
    return int(chars.sum()), int(chars[columns.tiers(Rule()) == 0].sum())


def open_pool(scored: ScoredCorpus) -> Corpus:
    settings, corpus = scored.config.corpus, scored.corpus
    reading = settings.reading.model_copy(update={"path": settings.pool or settings.path})
    return Corpus.open(reading, corpus.storage, corpus.workers, leave_out=scored.config.evaluation_paths)


def _hash_pool(scored: ScoredCorpus) -> tuple[int, int]:
    """The whole pool's characters, in all and in distinct documents, from a pass that tokenises nothing."""
    pool = open_pool(scored)
    tables = score_shards(pool, None, {"hashes": Noise()})
    folder = pool.cache / "duplicates" / digest([paths["hashes"].parts[-2:] for paths in tables])
    shard_tables = [
        ShardTable(shard, index, pool.reading, paths, duplicates={repr(Rule()): folder})
        for index, (shard, paths) in enumerate(zip(pool.shards, tables, strict=True))
    ]
    deduplicate(pool, shard_tables, "exact", Preference(Cut("hashes"), False), "", folder)
    total, unique = np.sum(list(pool.workers.map(_characters, shard_tables)), axis=0)
    return int(total), int(unique)


def measure_scale(scored: ScoredCorpus) -> Scale:
    settings, corpus = scored.config.corpus, scored.corpus
    if not settings.is_sample:
        return Scale((), ())
    raw, unique = scored.with_overlap().yields([Rule(dedup="none"), Rule(dedup="exact")])
    tokens = sum(part.tokens for part in raw)
    total = tokens / corpus.shard_share / corpus.document_share
    if isinstance(settings.unique_share, float):
        share = settings.unique_share
    else:
        chars, unique_chars = _hash_pool(scored)
        total, share = tokens * chars / sum(part.chars for part in raw), unique_chars / chars
    total = settings.total_tokens or total
    if total < 0.95 * tokens:
        raise InputError(
            f"corpus.total_tokens is {short(total)}, yet the sample alone holds {short(tokens)}; give the pool's size"
        )
    known: Final = "tokens" if settings.total_tokens else "chars" if settings.unique_share == "measure" else "bytes"
    return Scale(raw, unique, total, share, known, corpus.shard_share, [shard.size for shard in corpus.shards])
