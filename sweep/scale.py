"""From the tokens of a sample to those of the pool that it was drawn from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keepline.filtering.corpus import Corpus
from keepline.filtering.dedup import deduplicate
from keepline.filtering.errors import InputError
from keepline.filtering.rules import Rule
from keepline.filtering.scorers import Noise
from keepline.filtering.settings import Reading
from keepline.filtering.tables import score_shards
from keepline.filtering.views import Columns, View
from keepline.filtering.yields import Yield
from keepline.sweep.quantities import short
from keepline.sweep.scored import Scored


@dataclass(frozen=True)
class Scale:
    """`raw` and `unique` are the whole sample's yields in each shard, before and after exact deduplication."""

    raw: Sequence[Yield]
    unique: Sequence[Yield]
    total_tokens: float | None = None
    unique_share: float = 1.0
    shard_share: float = 1.0

    def _whole(self, rule: Rule) -> tuple[Sequence[Yield], float]:
        """The part of the sample that `rule` chooses from, and that part's size in the pool."""
        parts = self.raw if rule.dedup == "none" else self.unique
        if self.total_tokens is None:
            return parts, sum(part.tokens for part in parts)
        return parts, self.total_tokens * (1.0 if rule.dedup == "none" else self.unique_share)

    def factor(self, rule: Rule) -> float:
        parts, pool = self._whole(rule)
        return pool / max(1, sum(part.tokens for part in parts))

    def interval(self, rule: Rule, kept_parts: Sequence[Yield]) -> tuple[int, int] | None:
        """95% for U, from the sampling error of the share that is kept. The pool's stated size is taken as exact."""
        if self.total_tokens is None:
            return None
        parts, pool = self._whole(rule)
        kept, whole = sum(kept_parts, Yield()), sum(parts, Yield())
        share = kept.tokens / whole.tokens
        variance = (1 - share) ** 2 * kept.squared_tokens + share**2 * (whole.squared_tokens - kept.squared_tokens)
        if self.shard_share < 1:  # whole files were drawn, and their documents are alike
            residuals = [mine.tokens - share * all_.tokens for mine, all_ in zip(kept_parts, parts, strict=True)]
            variance = max(variance, float(np.var(residuals, ddof=1)) * len(residuals))
        margin = 1.96 * math.sqrt(variance) / whole.tokens
        return round(pool * max(0, share - margin)), round(pool * min(1, share + margin))


def _characters(view: View) -> tuple[int, int]:
    columns = Columns(view)
    chars = columns.get("chars").astype(np.int64)
    return int(chars.sum()), int(chars[columns.tiers(Rule()) == 0].sum())


def pool_reading(scored: Scored) -> Reading:
    settings = scored.config.corpus
    return settings.reading.model_copy(update={"path": settings.pool or settings.path})


def _hash_pool(scored: Scored) -> tuple[int, int]:
    """The whole pool's characters, in all and in distinct documents, from a pass that tokenises nothing."""
    pool = Corpus.open(pool_reading(scored), scored.corpus.storage, scored.corpus.workers)
    tables = score_shards(pool, None, {"hashes": Noise()})
    views = [View(shard, pool.reading, paths) for shard, paths in zip(pool.shards, tables, strict=True)]
    total, unique = np.sum(list(pool.workers.map(_characters, deduplicate(pool, views, (), "", False))), axis=0)
    return int(total), int(unique)


def measure_scale(scored: Scored) -> Scale:
    settings, corpus = scored.config.corpus, scored.corpus
    # The arms need the base rule's yield next, and asking now saves a pass over the tables.
    raw, unique, _ = scored.yields([Rule(dedup="none"), Rule(dedup="exact"), scored.base])
    if not settings.is_sample:
        return Scale(raw, unique)
    tokens = sum(part.tokens for part in raw)
    total = tokens / corpus.shard_share / corpus.document_share
    if isinstance(settings.unique_share, float):
        share = settings.unique_share
    else:
        chars, unique_chars = _hash_pool(scored)
        sample_chars = sum(count for count, _ in corpus.workers.map(_characters, scored.views))
        total, share = tokens * chars / sample_chars, unique_chars / chars
    total = settings.total_tokens or total
    if total < 0.95 * tokens:
        raise InputError(
            f"corpus.total_tokens is {short(total)}, yet the sample alone holds {short(tokens)}; give the pool's size"
        )
    return Scale(raw, unique, total, share, corpus.shard_share)
