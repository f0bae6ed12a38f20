"""The near-copies that each rule would train on, scaled from the documents examined to the pool."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import cache, cached_property, partial

import numpy as np

from keepline.files import digest
from keepline.filtering.dedup.near_copies import NearCopies
from keepline.filtering.workspace import Workspace
from keepline.rules import Portion, Rule
from keepline.sweep.method.copies import Copies, Pairs, Sampling, estimate
from keepline.sweep.planning.scale import Scale
from keepline.sweep.planning.tally import Tally


class CopyCounter:
    def __init__(self, workspace: Workspace, tally: Tally, scale: Scale) -> None:
        self._workspace, self._tally, self._scale = workspace, tally, scale

    @cached_property
    def _found(self) -> NearCopies:
        return NearCopies.of(self._workspace, self._tally.scored.corpus, self._tally.scored.shard_tables)

    def _samplings(self, source: str | None, shards: Sequence[int]) -> tuple[Sampling, Sampling]:
        """How the documents examined in `shards` were drawn from the source's pool, and how all that were read."""
        whole = self._tally.scored.corpus
        corpus = whole.sources.get(source or "", whole)
        files = min(1.0, 1 / self._scale.of(source).factor(Rule(dedup="none")) / corpus.document_share)
        share = sum(whole.shards[index].size for index in shards) / corpus.listing.size
        examined = Sampling(len(shards), files * share, corpus.document_share * self._found.share)
        return examined, Sampling(len(corpus.shards), files, corpus.document_share)

    def _count(self, portions: Sequence[Portion]) -> list[Copies]:
        tables, counted = self._tally.tables_under(portion.rule for portion in portions), []
        examined = [tables[at] for at in self._found.shards]
        by_shard = self._workspace.workers.map(partial(self._found.under, portions), examined)
        for portion, parts in zip(portions, zip(*by_shard, strict=True), strict=True):
            copies, tokens, squares = zip(*parts, strict=True)
            clusters, files, texts, lengths = np.concatenate(copies, axis=1)
            pairs = Pairs(clusters, files, texts, lengths, sum(tokens), sum(squares) / max(1, sum(tokens)))
            own = [table.index for table in examined if table.shard.source in ("", portion.source)]
            counted.append(estimate(pairs, *self._samplings(portion.source, own)))
        return counted

    def count(self, portions: Sequence[Portion]) -> list[Copies]:
        """Near and substring deduplication leave none."""
        counted = [portion for portion in portions if portion.rule.dedup in ("none", "exact")]
        count_all = cache(lambda: dict(zip(map(repr, counted), map(astuple, self._count(counted)), strict=True)))

        def copies(portion: Portion) -> Copies:
            key = digest(self._tally.key_of("copies", portion), self._scale.of(portion.source).total_tokens)
            return Copies(*self._workspace.cached(key, lambda: count_all()[repr(portion)]))

        return [copies(portion) if portion in counted else Copies() for portion in portions]
