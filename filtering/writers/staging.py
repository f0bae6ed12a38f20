"""Token files for trainers: the documents of one portion of the corpus, or a seeded share of them."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from keepline.files import atomic_file, digest, read_arrays, remove, write_arrays
from keepline.filtering.readers.documents import Batch, read_documents
from keepline.filtering.readers.shard_splits import ShardSplit, scan_splits
from keepline.filtering.tables.scoring import below_share
from keepline.filtering.tables.shard_table import ShardTable, TableColumns, without
from keepline.filtering.text.encoders import load_encoder
from keepline.filtering.text.ngrams import Hashes, scramble, shingles, split_words
from keepline.rules import Portion, Rule
from keepline.workers import Workers

_STAGING_SALT = 7919


@dataclass(frozen=True)
class StagingOrder:
    """`folder` gets `tokens.bin` (`dtype`, `end_token` after each document) and `documents.npz`, which indexes it."""

    portion: Portion
    share: float
    tokenizer: str
    end_token: int
    dtype: np.dtype[np.unsignedinteger]
    folder: Path

    @property
    def index(self) -> Path:
        """Written last."""
        return self.folder / "documents.npz"

    @property
    def parts(self) -> Path:
        return self.folder.with_suffix(".parts")


def texts_after_dedup(batch: Batch, indices: Sequence[int], columns: TableColumns, rule: Rule) -> list[str]:
    excisions = columns.excisions_in(rule, [batch.start + index for index in indices])
    return [
        without(batch.encoded[at], own) if own else batch.texts[at] for at, own in zip(indices, excisions, strict=True)
    ]


def _families(texts: list[str], hashes: Hashes) -> Hashes:
    """One MinHash value: two documents share it as often as they share their shingles."""
    flat, offsets = shingles(split_words(texts))
    families, long_enough = hashes.copy(), np.diff(offsets) > 0
    families[long_enough] = np.minimum.reduceat(flat, offsets[:-1][long_enough])
    return families


def _stage_split(orders: Sequence[StagingOrder], table: ShardTable, shard_split: ShardSplit) -> str:
    """Write a split's part of each order, unless it is there already, and return its name."""
    name = digest(repr(table), shard_split)
    if not (orders := [order for order in orders if not (order.parts / f"{name}.npz").exists()]):
        return name
    columns = TableColumns(table)
    hashes = columns.get("hash_high")
    chosen = [columns.holds(order.portion) & below_share(hashes, order.share, _STAGING_SALT) for order in orders]
    wanted, mine = np.any(chosen, axis=0), np.zeros(len(hashes), bool)
    families = hashes.copy()
    lengths: list[list[np.ndarray]] = [[np.empty(0, np.int64)] for _ in orders]
    with ExitStack() as stack:
        files = [stack.enter_context(atomic_file(order.parts / f"{name}.bin")) for order in orders]
        for batch in read_documents(table.shard, table.reading, (), shard_split) if wanted.any() else ():
            indices = np.flatnonzero(wanted[batch.rows])
            mine[rows := batch.start + indices] = True
            families[rows] = _families([batch.texts[i] for i in indices], hashes[rows])
            encoded: dict[tuple[str, object], tuple[np.ndarray, np.ndarray]] = {}
            for order, mask, file, counts in zip(orders, chosen, files, lengths, strict=True):
                rule = order.portion.rule
                form = (order.tokenizer, rule.dedup == "substring" and table.duplicates[repr(rule)])
                if form not in encoded:
                    texts = texts_after_dedup(batch, indices.tolist(), columns, rule)
                    encoded[form] = load_encoder(order.tokenizer).encode_ended(texts, order.end_token, order.dtype)
                ids, sizes = encoded[form]
                file.write(ids[np.repeat(mask[rows], sizes)])
                counts.append(sizes[mask[rows]])
    for order, mask, counts in zip(orders, chosen, lengths, strict=True):
        own = {"lengths": np.concatenate(counts), "hashes": hashes[mask & mine], "families": families[mask & mine]}
        write_arrays(order.parts / f"{name}.npz", **own)
    return name


def _merge(names: Sequence[str], order: StagingOrder) -> None:
    with atomic_file(order.folder / "tokens.bin") as tokens:
        for name in names:
            with (order.parts / f"{name}.bin").open("rb") as part:
                shutil.copyfileobj(part, tokens)
    parts = [read_arrays(order.parts / f"{name}.npz").values() for name in names]
    lengths, hashes, families = map(np.concatenate, zip(*parts, strict=True))
    # Without deduplication a text can be here twice, and each copy needs a key of its own.
    by_hash = np.argsort(hashes, kind="stable")
    copy = np.arange(len(hashes)) - np.searchsorted(hashes[by_hash], hashes[by_hash])
    keys = hashes[by_hash] + scramble(copy.astype(np.uint64))
    starts = np.cumsum(lengths) - lengths
    write_arrays(order.index, starts=starts[by_hash], lengths=lengths[by_hash], keys=keys, families=families[by_hash])
    remove(order.parts)


def _is_staged(order: StagingOrder) -> bool:
    tokens = order.folder / "tokens.bin"
    whole = order.index.exists() and tokens.exists()
    return whole and tokens.stat().st_size == order.dtype.itemsize * read_arrays(order.index)["lengths"].sum()


def stage(workers: Workers, shard_tables: Sequence[ShardTable], orders: Sequence[StagingOrder]) -> None:
    """Write the folders that do not exist yet, in one pass over the corpus."""
    if missing := [order for order in {order.folder: order for order in orders}.values() if not _is_staged(order)]:
        names = list(
            scan_splits(workers, partial(_stage_split, missing), [table.shard for table in shard_tables], shard_tables)
        )
        list(workers.map(partial(_merge, names), missing))
