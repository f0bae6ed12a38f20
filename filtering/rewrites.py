"""Rewrites of a corpus's documents, as tables in which each has its original's scores and source.

A cut then sorts a rewrite into the tier of its original, so those of the dropped documents are its `LOWER` tier.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from keepline.errors import InputError
from keepline.files import atomic, digest, read_table
from keepline.filtering.readers.documents import Status
from keepline.filtering.scored import ScoredCorpus
from keepline.filtering.tables.shard_table import ShardTable, TableColumns
from keepline.filtering.workspace import Workspace
from keepline.rules import Rule


@dataclass(frozen=True)
class Rewrites:
    """`length` is their tokens over their originals'."""

    scored: ScoredCorpus
    length: float


def content_names(columns: TableColumns) -> pa.Array:
    """Names that every document has, for the rewrites that keepline asks for."""
    return pa.array(columns.get("hash_high")).cast(pa.string())


def _originals(wanted: pa.Array, by_content: bool, base: Rule, table: ShardTable) -> pa.Table:
    columns = TableColumns(table)
    names = content_names(columns) if by_content else pa.array(columns.get("document"), pa.string())
    rows = np.flatnonzero(pc.is_in(names, wanted, skip_nulls=True).to_numpy(False) & (columns.get("status") == 0))
    source_ids, sources = columns.sources
    found = {
        "name": names.take(rows),
        "source": pa.array(sources, pa.string()).take(source_ids[rows]),
        "hash": columns.get("hash_high")[rows],
        "tokens": columns.get("tokens")[rows],
        "trainable": columns.trainable(base)[rows],
    }
    return pa.table(found | {f"score:{name}": columns.get("score", name)[rows] for name in table.scores})


def _distinct(found: pa.Table) -> pa.Table:
    """Copies of one text may share a name, and the one that is trained on speaks for them."""
    texts = found.group_by("name").aggregate([("hash", "count_distinct")])
    if len(shared := texts.filter(pc.field("hash_count_distinct") > 1)):
        raise InputError(
            f"corpus.rewrites: several documents have the id {min(shared['name'].to_pylist())!r}, "
            "so its rewrite could be of any; give corpus.id_field a field that tells them apart"
        )
    return found.sort_by([("trainable", "descending")])


def _write(own: pa.Table, originals: pa.Table, targets: dict[str, Path]) -> None:
    status = np.where(originals["trainable"].fill_null(False).to_numpy(), own["status"].to_numpy(), Status.UNSAMPLED)
    for name, target in targets.items():
        changed = {"source": originals["source"].fill_null(""), "status": status.astype(np.int8)}
        columns = {column: own[column] for column in own.column_names} | changed | {"score": originals[f"score:{name}"]}
        with atomic(target) as file:
            pq.write_table(pa.table(columns), file)


def join_rewrites(
    workspace: Workspace,
    rewritten: ScoredCorpus,
    tables: Sequence[ShardTable],
    base: Rule,
    key: str,
    by_content: bool,
    sampled: bool,
) -> Rewrites:
    """`tables` are the originals', which `key` identifies. If they are `sampled`, a rewrite may name another."""
    folder = workspace.cache / "rewrites" / digest(key, rewritten.key)
    targets = [
        {name: folder / f"{digest(name)}-{one.index}.parquet" for name in tables[0].scores}
        for one in rewritten.shard_tables
    ]

    def join() -> float:
        owns = [read_table(next(iter(one.scores.values()))) for one in rewritten.shard_tables]
        every = pa.concat_tables(owns)
        look_up = partial(_originals, pc.unique(every["document"]), by_content, base)
        found = _distinct(pa.concat_tables(workspace.workers.map(look_up, tables), promote_options="permissive"))
        places = pc.index_in(every["document"], found["name"].combine_chunks(), skip_nulls=True)
        unknown = every.filter(pc.is_null(places))["document"]
        if len(unknown) and not by_content and (not sampled or len(unknown) == len(every)):
            first = unknown[0].as_py()
            raise InputError(
                f"corpus.rewrites: {len(unknown):,} of them name no document of the corpus, and the first has "
                + (f"the id {first!r}" if first else "no id")
                + "; a rewrite's id is that of its original (see corpus.id_field and corpus.rewrites.id_field)"
            )
        starts = np.cumsum([0, *map(len, owns)])
        for own, start, paths in zip(owns, starts, targets, strict=False):
            _write(own, found.take(places.slice(start, len(own))), paths)
        before = pc.sum(found["tokens"].take(pc.unique(places).drop_null())).as_py() or 0
        return (pc.sum(every.filter(pc.is_valid(places))["tokens"]).as_py() or 0) / max(1, before)

    length = workspace.cached(
        f"length-{folder.name}", join, lambda _: all(path.exists() for paths in targets for path in paths.values())
    )
    joined = [
        replace(one, scores=paths, rewritten=True) for one, paths in zip(rewritten.shard_tables, targets, strict=True)
    ]
    return Rewrites(replace(rewritten, shard_tables=joined), length)


def rewrites_rule(rule: Rule) -> Rule:
    """Its `LOWER` tier holds the distinct rewrites of what `rule` drops for its score."""
    return Rule(rule.cut, "exact")
