"""A score in Dolma or RedPajama side files, which hold a line for each document of the shard of the same name."""

import re
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from keepline.errors import InputError
from keepline.filtering.corpus import Corpus
from keepline.filtering.formats.base import Broken, Shard, Wanted
from keepline.filtering.readers.documents import Batch, read_blocks
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shards import fingerprinted, list_shards
from keepline.filtering.records.fields import ABSENT, column, label, lookup
from keepline.filtering.scorers.base import Scorer, Scores
from keepline.filtering.scorers.column import Precision, precision_of, read_scores
from keepline.filtering.scorers.spans import SIGNALS, Spans, are_flags
from keepline.filtering.workspace import Workspace
from keepline.settings import Locations

CONTAINERS = ("attributes", SIGNALS)
SAME_ORDER = "side files must list the same documents in the same order"
_SUFFIXES = re.compile(r"(\.signals)?\.(jsonl?|ndjson|parquet)(\.\w+)?$", re.I)
# RedPajama's documents hold no id. Their signals name them as snapshot/shard/file/row.
_REDPAJAMA_FILE = re.compile(r"\d{4}-\d\d/\d+/[^/.]+(?=\.[^/]+$)")
_REDPAJAMA_ID = re.compile(r"(\d{4}-\d\d/\d+/[^/.]+)[^/]*/(\d+)")


class _Lines(NamedTuple):
    ids: list[str | None]
    urls: list[str | None]
    values: list[Any]
    precision: Precision
    flags: bool


def _path_parts(shard: Shard) -> list[str]:
    return _SUFFIXES.sub("", shard.urls[0]).split("/")


@lru_cache(4)
def _read(side: Shard, name: str, id_field: str) -> _Lines:
    ids, urls, values = [], [], []
    precision: Precision = np.float64
    container = None
    for _, block in read_blocks(side, Wanted("id")):
        for record, place in zip(block.records, block.places, strict=True):
            if isinstance(record, Broken):
                raise InputError(f"side file {side.name}, {block.unit} {place}: {record.reason}")
            ids.append(label(lookup(record, "id")) or label(lookup(record, id_field)))
            urls.append(label(lookup(record, "metadata.url")))
            found = ((one, lookup(lookup(record, one), name)) for one in CONTAINERS)
            container, value = next((pair for pair in found if pair[1] is not ABSENT), (container, ABSENT))
            values.append(value)
        precision = precision_of(block, f"{container}.{name}")
    return _Lines(ids, urls, values, precision, container != SIGNALS and are_flags(values))


def _difference(side_id: str, side_url: str | None, own_ids: list[str], url: str | None, place: str) -> str | None:
    """What a document is known as, if a line is about another. `place` is its RedPajama file, if any, and row."""
    if side_id in own_ids:
        return None
    named = _REDPAJAMA_ID.fullmatch(side_id)
    if not named or any(map(_REDPAJAMA_ID.fullmatch, own_ids)):
        return repr(own_ids[0]) if own_ids else None
    file, _, row = place.rpartition("/")
    if file and file != named[1]:
        return f"in {file}"
    # Equal URLs outweigh the row, which is off where both files were thinned alike.
    if url and side_url:
        return None if url == side_url else f"from {url}"
    return None if named[2] == row else f"row {row}"


class SideFile(Scorer):
    path: Locations
    name: str
    spans: Spans = "auto"

    _sides: dict[tuple[str, ...], list[Shard]] = {}
    _reading: ReaderSettings

    def prepare(self, workspace: Workspace, corpus: Corpus, counting_tokenizer: str) -> Self:
        ready = self.model_copy()
        ready._sides, ready._reading = {}, corpus.reading
        listing = list_shards(ReaderSettings(path=self.path, text_field="id"))
        # Each side file under every tail of its path.
        for side in fingerprinted(listing, workspace.cache, workspace.workers).shards:
            parts = _path_parts(side)
            for depth in range(1, len(parts)):
                ready._sides.setdefault(tuple(parts[-depth:]), []).append(side)
        return ready

    def _side(self, shard: Shard) -> Shard:
        parts = _path_parts(shard)
        below_documents = (
            f"/{shard.name}".removeprefix(f"/{shard.source}" * bool(shard.source))
            .rpartition("/documents/")[2]
            .lstrip("/")
        )
        for depth in range(len(parts), below_documents.count("/"), -1):
            if len(found := self._sides.get(tuple(parts[-depth:]), [])) == 1:
                return found[0]
        raise InputError(f"{', '.join(self.path)} holds no single side file for {shard.name}; their names must match")

    def _lines(self, shard: Shard) -> _Lines:
        return _read(self._side(shard), self.name, self._reading.of(shard).id_field)

    def identity(self) -> object:
        return self.name if self.spans == "auto" else (self.name, self.spans)

    def shard_identity(self, shard: Shard) -> object:
        return self._side(shard).fingerprint

    def fields(self) -> tuple[str, ...]:
        return ("id", "url")

    def check_length(self, shard: Shard, records: int | None) -> None:
        if records is None:
            records = sum(len(block) for _, block in read_blocks(shard, Wanted(self._reading.of(shard).text_field, ())))
        if (lines := len(self._lines(shard).ids)) != records:
            raise InputError(
                f"side file {self._side(shard).name} has {lines:,} lines for {records:,} documents "
                f"in {shard.name}; {SAME_ORDER}"
            )

    def _check_documents(self, batch: Batch, lines: _Lines) -> None:
        if len(lines.ids) < batch.rows.stop:
            self.check_length(batch.shard, None)
        file = match[0] if (match := _REDPAJAMA_FILE.search(batch.shard.urls[0])) else ""
        own = (map(label, column(batch.records, field)) for field in (batch.reading.id_field, "id", "url"))
        for row, (*ids, url) in enumerate(zip(*own, strict=True), batch.start):
            side_id, known = lines.ids[row], list(filter(None, ids))
            if side_id and (it := _difference(side_id, lines.urls[row], known, url, f"{file}/{row}")):
                self.check_length(batch.shard, None)
                raise InputError(
                    f"{batch.shard.name}, {batch.block.unit} {batch.block.places[row - batch.start]}: "
                    f"the document is {it} but its side file has {side_id!r} there; {SAME_ORDER}"
                )

    def score(self, batch: Batch) -> Scores:
        lines = self._lines(batch.shard)
        self._check_documents(batch, lines)
        flags = lines.flags if self.spans == "auto" else self.spans == "flags"
        return read_scores(batch, lines.values[batch.rows], self.name, lines.precision, flags)
