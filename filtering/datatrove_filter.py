"""A study's decision as a step of a datatrove pipeline, for a pool that is too large to export from here."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from datatrove.pipeline.filters.base_filter import BaseFilter

from keepline.errors import InputError
from keepline.filtering.dedup.overlap import overlapping
from keepline.filtering.formats.base import Block, Record
from keepline.filtering.readers.documents import Batch, batch_of
from keepline.filtering.scored import ScoredCorpus
from keepline.filtering.scorers.side_file import SideFile
from keepline.filtering.tables.shard_table import TableColumns
from keepline.rules import Cut, Portion, Rule, Tier

BATCH_DOCUMENTS = 256
PARTS_KEY = "keepline_parts"


class KeeplineFilter(BaseFilter):
    """Keeps what `rule` does, less evaluation text. It removes no duplicates.

    Each kept document's metadata lists the `parts` of the plan that it belongs to. The workers of the pipeline read the
    study's tokenizer and its index of the evaluations, so they need its storage.
    """

    name = "keepline"

    def __init__(
        self, scored: ScoredCorpus, rule: Rule, parts: Sequence[tuple[str, Portion]], source: str, exclusion_writer: Any
    ) -> None:
        super().__init__(exclusion_writer, BATCH_DOCUMENTS)
        self._rule, self._parts = rule, parts
        self._table = next(table for table in scored.shard_tables if table.shard.source == source)
        scorers = {**scored.scorers, **scored.own_scorers.get(source, {})}
        cuts = [rule.cut, *rule.fixed, *(cut for _, one in parts for cut in (*one.passes, one.fails))]
        self._scorers = {cut.scorer: scorers[cut.scorer] for cut in cuts if cut}
        if any(isinstance(scorer, SideFile) for scorer in self._scorers.values()):
            raise InputError("a datatrove step sees no side files; put the score into the records, or use `export`")
        # datatrove widens a Parquet file's float32, and thresholds are compared at the stored precision.
        self._precisions = {name: TableColumns(self._table).get("score", name).dtype for name in self._scorers}

    def _batch(self, documents: Sequence[Any]) -> Batch:
        """datatrove moves a record's other fields, and those under its `metadata`, into one mapping."""
        reading = self._table.reading
        records: list[Record] = [
            {"metadata": one.metadata, **one.metadata, reading.id_field: one.id, reading.text_field: one.text}
            for one in documents
        ]
        block = Block([], partial(list, records), range(1, len(records) + 1), "document")
        return batch_of(self._table.shard, 0, block, reading)

    def filter_batch(self, batch: Sequence[Any]) -> list[bool | tuple[bool, str]]:
        posed = self._batch(batch)
        names, source_ids = np.unique(posed.sources, return_inverse=True)
        tiers = np.where(posed.status != 0, Tier.UNUSABLE, Tier.KEPT)
        tiers[overlapping(posed, self._table.overlap.values())] = Tier.OVERLAP
        # Each scorer gets a batch of its own, since one that rejects a record empties its text.
        scores = {
            name: one.score(self._batch(batch)).astype(self._precisions[name]) for name, one in self._scorers.items()
        }

        def apply(cut: Cut) -> np.ndarray:
            own = scores[cut.scorer]
            return cut.tiers(np.where(np.isfinite(own), own, np.nan), source_ids, names.tolist())

        for cut in self._rule.fixed:
            tiers[(tiers == Tier.KEPT) & (apply(cut) != Tier.KEPT)] = Tier.PREFILTERED
        if self._rule.cut:
            tiers = np.where(tiers == Tier.KEPT, apply(self._rule.cut), tiers)
        held = [(name, portion.narrows(apply, source_ids, names.tolist())) for name, portion in self._parts]
        for at in np.flatnonzero(tiers == Tier.KEPT).tolist() if held else ():
            batch[at].metadata[PARTS_KEY] = [name for name, mask in held if mask[at]]
        return [bool(tier == Tier.KEPT) or (False, Tier(tier).name.lower()) for tier in tiers]

    def filter(self, doc: Any) -> bool | tuple[bool, str]:
        return self.filter_batch([doc])[0]
