"""A corpus with its tables: scored once, and with its evaluation overlap marked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from keepline.files import digest
from keepline.filtering.corpus import Corpus
from keepline.filtering.dedup.item_index import Guarded
from keepline.filtering.dedup.overlap import find_overlap
from keepline.filtering.scorers.base import Scorer
from keepline.filtering.tables.scoring import score_shards
from keepline.filtering.tables.shard_table import ShardTable
from keepline.filtering.workspace import Workspace


@dataclass(frozen=True)
class ScoredCorpus:
    """`tokenizer` is the frozen one that counts, and `scorers` are prepared. A source may have `own_scorers`."""

    corpus: Corpus
    tokenizer: str
    scorers: Mapping[str, Scorer]
    shard_tables: Sequence[ShardTable]
    own_scorers: Mapping[str, Mapping[str, Scorer]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        workspace: Workspace,
        corpus: Corpus,
        tokenizer: str,
        scorers: Mapping[str, Scorer],
        guarded: Sequence[Guarded] = (),
        own_scorers: Mapping[str, Mapping[str, Scorer]] | None = None,
    ) -> Self:
        own_scorers, scores = own_scorers or {}, []
        for name, part in (corpus.sources or {"": corpus}).items():
            scores += score_shards(workspace, part, tokenizer or None, {**scorers, **own_scorers.get(name, {})})
        found = enumerate(zip(corpus.shards, scores, find_overlap(workspace, corpus, guarded), strict=True))
        tables = [
            ShardTable(shard, index, corpus.reading.of(shard), own, overlap) for index, (shard, own, overlap) in found
        ]
        return cls(corpus, tokenizer, scorers, tables, own_scorers)

    @cached_property
    def key(self) -> str:
        """Changes when any table does."""
        names = [[(name, path.parts[-2:]) for name, path in table.scores.items()] for table in self.shard_tables]
        return digest(names, list(self.shard_tables[0].overlap))

    def with_overlap(self) -> Self:
        """The corpus as it is, evaluation text and all."""
        return replace(self, shard_tables=[replace(table, overlap={}) for table in self.shard_tables])
