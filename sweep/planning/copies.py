"""The near-copies that each rule would train on, scaled from the documents examined to the pool."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import cache, cached_property, partial

import numpy as np

from keepline.files import digest
from keepline.filtering.dedup.near_copies import NearCopies
from keepline.filtering.workspace import Workspace
from keepline.rules import Rule
from keepline.sweep.method.copies import Copies, Pairs, Sampling, estimate
from keepline.sweep.planning.scale import Scale
from keepline.sweep.planning.tally import Tally


class CopyCounter:
    def __init__(self, workspace: Workspace, tally: Tally, scale: Scale) -> None:
        self._workspace, self._tally, self._scale = workspace, tally, scale

    @cached_property
    def _found(self) -> NearCopies:
        return NearCopies.of(self._workspace, self._tally.scored.corpus, self._tally.scored.shard_tables)

    def _samplings(self) -> tuple[Sampling, Sampling]:
        """How the examined documents were drawn from the pool, and how all that were read."""
        corpus, found = self._tally.scored.corpus, self._found
        files = min(1.0, 1 / self._scale.factor(Rule(dedup="none")) / corpus.document_share)
        share = sum(corpus.shards[index].size for index in found.shards) / corpus.listing.size
        examined = Sampling(len(found.shards), files * share, corpus.document_share * found.share)
        return examined, Sampling(len(corpus.shards), files, corpus.document_share)

    def _count(self, rules: Sequence[Rule]) -> list[Copies]:
        tables, counted = self._tally.tables_under(rules), []
        by_shard = self._workspace.workers.map(
            partial(self._found.under, rules), [tables[at] for at in self._found.shards]
        )
        for parts in zip(*by_shard, strict=True):
            copies, tokens, squares = zip(*parts, strict=True)
            clusters, files, texts, lengths = np.concatenate(copies, axis=1)
            pairs = Pairs(clusters, files, texts, lengths, sum(tokens), sum(squares) / max(1, sum(tokens)))
            counted.append(estimate(pairs, *self._samplings()))
        return counted

    def count(self, rules: Sequence[Rule]) -> list[Copies]:
        """Near and substring deduplication leave none."""
        counted = [rule for rule in rules if rule.dedup in ("none", "exact")]
        count_all = cache(lambda: dict(zip(map(repr, counted), map(astuple, self._count(counted)), strict=True)))

        def copies(rule: Rule) -> Copies:
            key = digest(self._tally.key_of("copies", rule), self._scale.total_tokens)
            return Copies(*self._workspace.cached(key, lambda: count_all()[repr(rule)]))

        return [copies(rule) if rule in counted else Copies() for rule in rules]
