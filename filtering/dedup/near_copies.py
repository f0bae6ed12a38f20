"""Clusters of near-copies in a bounded sample of the corpus. Nothing is removed: they are only counted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Self

import numpy as np

from keepline.files import digest, read_arrays, write_arrays
from keepline.filtering.corpus import Corpus
from keepline.filtering.dedup.duplicates import BANDS, band_keys
from keepline.filtering.readers.documents import read_documents
from keepline.filtering.readers.sampling import shards_to_sample
from keepline.filtering.readers.shard_splits import ShardSplit, scan_splits
from keepline.filtering.tables.scoring import drawn_rows, usable_count
from keepline.filtering.tables.shard_table import ShardTable, TableColumns
from keepline.filtering.text.ngrams import byte_shingles
from keepline.filtering.workspace import Workspace
from keepline.rules import Portion

MOST_DOCUMENTS = 500_000  # chosen: their keys take about 60 MB
_SALT = 15_485_863


def _keys(share: float, table: ShardTable, shard_split: ShardSplit) -> np.ndarray:
    """Each examined document's shard, row and band keys. A very short one has its hash for every key."""
    columns, found = TableColumns(table), [np.empty((0, 2 + BANDS), np.uint64)]
    chosen = drawn_rows(columns, share, _SALT)
    for batch in read_documents(table.shard, table.reading, (), shard_split) if chosen.any() else ():
        rows = batch.start + np.flatnonzero(chosen[batch.rows])
        keys = np.repeat(columns.get("hash_high")[rows, None], 2 + BANDS, axis=1)
        long_enough, bands = band_keys(*byte_shingles(list(compress(batch.encoded, chosen[batch.rows]))))
        keys[:, 0], keys[:, 1], keys[long_enough, 2:] = table.index, rows, bands
        found.append(keys)
    return np.concatenate(found)


def _clusters(bands: np.ndarray) -> np.ndarray:
    """Documents that share a band are joined, each taking the lowest label among them until none changes."""
    groups = [np.unique(band, return_inverse=True)[1] for band in bands.T]
    labels, earlier = np.arange(len(bands)), None
    while earlier is None or (labels != earlier).any():
        earlier = labels
        for group in groups:
            lowest = np.full(len(bands), len(bands))
            np.minimum.at(lowest, group, labels)
            labels = labels[lowest[group]]
    return labels


@dataclass(frozen=True)
class NearCopies:
    """`share` of the documents in `shards` were examined. `members` has each copy's shard, row and cluster."""

    shards: Sequence[int]
    share: float
    members: np.ndarray

    @classmethod
    def of(cls, workspace: Workspace, corpus: Corpus, shard_tables: Sequence[ShardTable]) -> Self:
        workers = workspace.workers
        shards, prints = shards_to_sample(corpus.shards), [(one.name, one.fingerprint) for one in corpus.shards]
        key = digest(prints, *corpus.identity, MOST_DOCUMENTS)
        if not (file := workspace.cache / "near-copies" / f"{key}.npz").exists():
            tables = [shard_tables[index] for index in shards]
            share = min(1.0, MOST_DOCUMENTS / max(1, sum(workers.map(usable_count, tables))))
            keys = np.concatenate(
                list(scan_splits(workers, partial(_keys, share), [one.shard for one in tables], tables))
            )
            labels = _clusters(keys[:, 2:])
            members = np.column_stack([keys[:, :2].astype(np.int64), labels])[np.bincount(labels)[labels] > 1]
            write_arrays(file, share=share, members=members[np.argsort(members[:, 0])])
        stored = read_arrays(file)
        return cls(shards, float(stored["share"]), stored["members"])

    def under(self, portions: Sequence[Portion], table: ShardTable) -> list[tuple[np.ndarray, int, int]]:
        """For each portion: the cluster, shard, hash and tokens of each copy that it trains on in this shard; and the
        examined tokens that it trains on, with the sum of their documents' squares.
        """
        columns, found = TableColumns(table), []
        _, rows, clusters = self.members[slice(*np.searchsorted(self.members[:, 0], [table.index, table.index + 1]))].T
        hashes, examined = columns.get("hash_low")[rows].astype(np.int64), drawn_rows(columns, self.share, _SALT)
        for portion in portions:
            tokens = columns.tokens(portion.rule) * (columns.holds(portion) & examined)
            copies = np.stack([clusters, np.full(len(rows), table.index), hashes, tokens[rows]])
            found.append((copies[:, copies[3] > 0], int(tokens.sum()), int(tokens @ tokens)))
        return found
