"""A score in Dolma or RedPajama side files, which hold a line for each document of the shard of the same name."""

import re
from functools import lru_cache
from typing import Any, Self

from keepline.filtering.corpus import Corpus
from keepline.filtering.documents import Batch, read_blocks
from keepline.filtering.errors import InputError
from keepline.filtering.fields import ABSENT, label, lookup
from keepline.filtering.formats.base import Broken, Shard, Wanted
from keepline.filtering.scorers.base import Scorer, Scores
from keepline.filtering.scorers.column import read_scores
from keepline.filtering.settings import Locations, Reading
from keepline.filtering.shards import fingerprinted, list_shards

CONTAINERS = ("attributes", "quality_signals")
_SUFFIXES = re.compile(r"(\.signals)?\.(jsonl?|ndjson|parquet)(\.\w+)?$", re.I)


def _path_parts(shard: Shard) -> list[str]:
    return _SUFFIXES.sub("", shard.urls[0]).split("/")


@lru_cache(1)
def _entries(side: Shard, name: str) -> list[tuple[str | None, Any]]:
    entries = []
    for _, block in read_blocks(side, Wanted("id")):
        for record, place in zip(block.records, block.places, strict=True):
            if isinstance(record, Broken):
                raise InputError(f"side file {side.name}, {block.unit} {place}: {record.reason}")
            values = (lookup(lookup(record, container), name) for container in CONTAINERS)
            entries.append((label(lookup(record, "id")), next((v for v in values if v is not ABSENT), None)))
    return entries


class SideFile(Scorer):
    path: Locations
    name: str

    _sides: dict[tuple[str, ...], Shard] = {}
    _id_field: str = "id"

    def prepare(self, corpus: Corpus, counting_tokenizer: str) -> Self:
        ready = self.model_copy()
        sides = fingerprinted(
            list_shards(Reading(path=self.path, text_field="id")), corpus.cache, corpus.workers
        ).shards
        # Each side file under every tail of its path that no other one shares.
        tails: dict[tuple[str, ...], list[Shard]] = {}
        for side in sides:
            parts = _path_parts(side)
            for depth in range(1, len(parts)):
                tails.setdefault(tuple(parts[-depth:]), []).append(side)
        ready._sides = {tail: found[0] for tail, found in tails.items() if len(found) == 1}
        ready._id_field = corpus.reading.id_field
        return ready

    def _side(self, shard: Shard) -> Shard:
        parts = _path_parts(shard)
        for depth in range(len(parts), shard.name.count("/"), -1):
            if side := self._sides.get(tuple(parts[-depth:])):
                return side
        raise InputError(f"{', '.join(self.path)} holds no single side file for {shard.name}; their names must match")

    def identity(self, corpus: Corpus) -> object:
        return self.name

    def shard_identity(self, corpus: Corpus, shard: Shard) -> object:
        return self._side(shard).fingerprint

    def score(self, batch: Batch) -> Scores:
        side = self._side(batch.shard)
        entries = _entries(side, self.name)[batch.rows]
        if len(entries) < len(batch):
            raise InputError(f"side file {side.name} has fewer lines than {batch.shard.name} has documents")
        for (side_id, _), record, place in zip(entries, batch.records, batch.block.places, strict=True):
            own_id = label(lookup(record, self._id_field))
            if side_id and own_id and side_id != own_id:
                raise InputError(
                    f"{batch.shard.name}, {batch.block.unit} {place}: the document is {own_id!r} but its side file "
                    f"has {side_id!r} there; side files must list the same documents in the same order"
                )
        return read_scores(batch, [value for _, value in entries], self.name)
