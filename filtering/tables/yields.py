"""Aggregates over the score tables: what each rule keeps, and how the scores are distributed."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from keepline.errors import InputError
from keepline.files import atomic, read_table
from keepline.filtering.readers.documents import Status
from keepline.filtering.tables.shard_table import ShardTable, TableColumns
from keepline.rules import Portion, Rule, Tier, as_typed
from keepline.workers import Workers

DIGITS = 6  # scores are binned to this many significant digits, which bounds a histogram's size
MAX_SOURCES = 1000


@dataclass(frozen=True)
class Yield:
    """What a rule keeps to train on, which `signature` identifies.

    The sums of squares and products over its documents give the error of a sample.
    """

    documents: int = 0
    tokens: int = 0
    signature: int = 0
    chars: int = 0
    squared_tokens: int = 0
    squared_chars: int = 0
    tokens_by_chars: int = 0

    def __add__(self, other: Yield) -> Yield:
        return Yield(*map(operator.add, vars(self).values(), vars(other).values(), strict=True))

    @property
    def identity(self) -> str:
        return f"{self.tokens}-{self.signature % 2**64:x}"


def _shard_yields(portions: Sequence[Portion], table: ShardTable) -> list[Yield]:
    columns = TableColumns(table)
    hashes, all_chars = columns.get("hash_low"), columns.get("chars").astype(np.int64)
    found = []
    for portion in portions:
        kept = columns.holds(portion)
        tokens, chars = columns.tokens(portion.rule)[kept], all_chars[kept]
        sums = len(tokens), tokens.sum(), hashes @ kept, chars.sum()
        found.append(Yield(*map(int, (*sums, tokens @ tokens, chars @ chars, tokens @ chars))))
    return found


def yields_by_shard(
    shard_tables: Sequence[ShardTable], portions: Sequence[Portion], workers: Workers
) -> list[list[Yield]]:
    """For each portion, its yield in each shard."""
    return [list(row) for row in zip(*workers.map(partial(_shard_yields, portions), shard_tables), strict=True)]


def _shard_counts(rule: Rule, table: ShardTable) -> dict[str, int]:
    columns = TableColumns(table)
    status, tiers = columns.get("status"), columns.tiers(rule)
    counts = {kind.name.lower(): int((status == kind).sum()) for kind in Status}
    counts["duplicates"] = int((tiers == Tier.DUPLICATES).sum())
    counts["prefiltered"] = int((tiers == Tier.PREFILTERED).sum())
    counts["overlap"] = int((columns.overlapping & (tiers == Tier.KEPT)).sum())
    counts["with_source"] = int((np.array([bool(name) for name in columns.sources[1]], bool)[columns.sources[0]]).sum())
    for name in table.scores:
        counts[f"unscored:{name}"] = int((np.isnan(columns.get("score", name)) & (status == 0)).sum())
    return counts


def count_records(shard_tables: Sequence[ShardTable], rule: Rule, workers: Workers) -> dict[str, int]:
    """Records by status and by why they were set aside, with `unscored:NAME` for each scorer."""
    parts = list(workers.map(partial(_shard_counts, rule), shard_tables))
    return {name: sum(part[name] for part in parts) for name in parts[0]}


def round_outward(scores: NDArray[np.float64], digits: int) -> NDArray[np.float64]:
    """The lowest numbers of `digits` significant digits that are at least `scores`, as a user would type them."""
    scores = as_typed(scores)
    exponent = digits - 1 - np.floor(np.log10(np.maximum(np.abs(scores), 1e-300)))
    # Powers of ten are exact up to 1e22, so one multiplication or division lands on the decimal's own float.
    up, down = 10.0 ** np.clip(exponent, 0, 300), 10.0 ** np.maximum(-exponent, 0)
    steps = np.round(scores * up / down)
    steps += steps * down / up < scores
    return np.asarray(steps * down / up + 0.0)


@dataclass(frozen=True)
class Distribution:
    """Tokens by binned score, best first, with scores negated when higher is better.

    `certain` tokens are kept at any threshold, and `total` also counts those that none keeps.
    """

    scores: NDArray[np.float64]
    tokens: NDArray[np.int64]
    certain: int
    total: int
    sign: int

    def threshold(self, share: float) -> float:
        """The shortest number that keeps about `share` of the tokens. Among tied scores, the nearest yield wins."""
        kept = (self.certain + np.cumsum(self.tokens)) / self.total
        nearest = int(np.abs(kept - share).argmin())
        slack = 0.01 * min(share, 1 - share)
        for digits in range(1, DIGITS + 1):
            value = self.scores[nearest : nearest + 1]
            for candidate in (round_outward(value, digits)[0], -round_outward(-value, digits)[0]):
                place = np.searchsorted(self.scores, candidate, side="right") - 1
                if place >= 0 and abs(kept[place] - kept[nearest]) <= slack:
                    return float(self.sign * candidate) + 0.0
        raise AssertionError("a bin's own edge keeps exactly its share")


def _shard_histogram(rule: Rule, sign: int, by_source: bool, table: ShardTable) -> pa.Table:
    """Exempt documents are binned at minus infinity, and those without a score at one infinity or the other."""
    columns, cut = TableColumns(table), rule.cut
    assert cut
    rows = (columns.tiers(rule) <= Tier.UNSCORED) & ~columns.overlapping
    source_ids, names = columns.sources
    scores = round_outward(sign * columns.get("score", cut.scorer)[rows], DIGITS)
    scores[np.isnan(scores)] = -math.inf if cut.keep_missing else math.inf
    scores[np.array([name in cut.exempt for name in names], bool)[source_ids[rows]]] = -math.inf
    sources = pa.array(names, pa.string()).take(source_ids[rows]) if by_source else pa.repeat("", len(scores))
    return _summed(pa.table({"source": sources, "score": scores, "tokens": columns.tokens(rule)[rows]}))


def _summed(table: pa.Table) -> pa.Table:
    grouped = table.group_by(["source", "score"], use_threads=False).aggregate([("tokens", "sum")])
    return grouped.rename_columns(["source", "score", "tokens"])


def distributions(
    shard_tables: Sequence[ShardTable],
    rule: Rule,
    higher_is_better: bool,
    by_source: bool,
    workers: Workers,
    cache: Path,
) -> dict[str, Distribution]:
    """The scores that a rule's cut has to choose among: by source, or all under the key "".

    The histogram is kept in the file `cache`.
    """
    sign = -1 if higher_is_better else 1
    if not cache.exists():
        parts: list[pa.Table] = []
        for part in workers.map(partial(_shard_histogram, rule, sign, by_source), shard_tables):
            parts.append(part)
            if sum(map(len, parts[1:])) > len(parts[0]) + 1_000_000:
                parts = [_summed(pa.concat_tables(parts))]
        with atomic(cache) as partial_path:
            pq.write_table(_summed(pa.concat_tables(parts)).sort_by("score"), partial_path)
    table = read_table(cache)
    sources = table["source"].combine_chunks().dictionary_encode()
    if len(sources.dictionary) > MAX_SOURCES:
        raise InputError(f"per_source takes up to {MAX_SOURCES:,} sources; choose a coarser corpus.source_field")
    all_scores, all_tokens, found = table["score"].to_numpy(), table["tokens"].to_numpy(), {}
    for index, name in enumerate(sources.dictionary.to_pylist()):
        mine = sources.indices.to_numpy() == index
        scores, tokens = all_scores[mine], all_tokens[mine]
        scored = np.isfinite(scores)
        certain, total = int(tokens[scores == -math.inf].sum()), max(1, int(tokens.sum()))
        found[name] = Distribution(scores[scored], tokens[scored], certain, total, sign)
    return dict(sorted(found.items()))
