"""Token files for trainers: the documents of one tier of an arm, or a seeded share of them."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from keepline.filtering.corpus import Corpus
from keepline.filtering.documents import Batch, read_documents
from keepline.filtering.encoders import load_encoder
from keepline.filtering.ngrams import Hashes, scramble, shingles, split_words
from keepline.filtering.rules import Rule, Tier
from keepline.filtering.tables import below_share
from keepline.filtering.views import Columns, View, without

_STAGING_SALT = 7919


@dataclass(frozen=True)
class PoolOrder:
    """`folder` gets `tokens.bin` (uint16, `end_token` after each document) and `documents.npz`, which indexes it."""

    rule: Rule
    tier: Tier
    share: float
    tokenizer: str
    end_token: int
    folder: Path

    @property
    def scratch(self) -> Path:
        return self.folder.with_suffix(".partial")


def texts_after_dedup(batch: Batch, indices: Sequence[int], columns: Columns, dedup: str) -> list[str]:
    if dedup != "substring":
        return [batch.texts[index] for index in indices]
    return [without(batch.encoded[index], columns.cuts_in(batch.start + index)) for index in indices]


def _families(texts: list[str], hashes: Hashes) -> Hashes:
    """One MinHash value: two documents share it as often as they share their shingles."""
    flat, offsets = shingles(split_words(texts))
    families, long_enough = hashes.copy(), np.diff(offsets) > 0
    families[long_enough] = np.minimum.reduceat(flat, offsets[:-1][long_enough])
    return families


def _stage_shard(orders: Sequence[PoolOrder], task: tuple[int, View]) -> None:
    index, view = task
    columns = Columns(view)
    hashes = columns.get("hash_high")
    chosen = [
        columns.trainable(order.rule, order.tier) & below_share(hashes, order.share, _STAGING_SALT) for order in orders
    ]
    wanted = np.any(chosen, axis=0)
    families = hashes.copy()
    lengths: list[list[np.ndarray]] = [[np.empty(0, np.int64)] for _ in orders]
    with ExitStack() as stack:
        files = [stack.enter_context((order.scratch / f"{index}.bin").open("wb")) for order in orders]
        for batch in read_documents(view.shard, view.reading, ()) if wanted.any() else ():
            indices = np.flatnonzero(wanted[batch.rows])
            rows = batch.start + indices
            families[rows] = _families([batch.texts[i] for i in indices], hashes[rows])
            encoded: dict[tuple[str, bool], tuple[np.ndarray, np.ndarray]] = {}
            for order, mask, file, counts in zip(orders, chosen, files, lengths, strict=True):
                form = (order.tokenizer, order.rule.dedup == "substring")
                if form not in encoded:
                    texts = texts_after_dedup(batch, indices.tolist(), columns, order.rule.dedup)
                    ids, sizes = load_encoder(order.tokenizer).encode(texts)
                    encoded[form] = np.insert(ids.astype("<u2"), np.cumsum(sizes), order.end_token), sizes + 1
                ids, sizes = encoded[form]
                file.write(ids[np.repeat(mask[rows], sizes)])
                counts.append(sizes[mask[rows]])
    for order, mask, counts in zip(orders, chosen, lengths, strict=True):
        np.savez(order.scratch / f"{index}.npz", np.concatenate(counts), hashes[mask], families[mask])


def _merge(shards: int, order: PoolOrder) -> None:
    parts = []
    with (order.scratch / "tokens.bin").open("wb") as tokens:
        for index in range(shards):
            text, table = order.scratch / f"{index}.bin", order.scratch / f"{index}.npz"
            with text.open("rb") as part, np.load(table) as stored:
                shutil.copyfileobj(part, tokens)
                parts.append(list(stored.values()))
            text.unlink()
            table.unlink()
    lengths, hashes, families = map(np.concatenate, zip(*parts, strict=True))
    # Without deduplication a text can be here twice, and each copy needs a key of its own.
    by_hash = np.argsort(hashes, kind="stable")
    copy = np.arange(len(hashes)) - np.searchsorted(hashes[by_hash], hashes[by_hash])
    keys = hashes[by_hash] + scramble(copy.astype(np.uint64))
    starts = np.cumsum(lengths) - lengths
    index_file = order.scratch / "documents.npz"
    np.savez(index_file, starts=starts[by_hash], lengths=lengths[by_hash], keys=keys, families=families[by_hash])
    order.scratch.rename(order.folder)


def stage(corpus: Corpus, views: Sequence[View], orders: Sequence[PoolOrder]) -> None:
    """Write the pools that do not exist yet, in one pass over the corpus."""
    missing = list({order.folder: order for order in orders if not order.folder.exists()}.values())
    if not missing:
        return
    for order in missing:
        shutil.rmtree(order.scratch, ignore_errors=True)
        order.scratch.mkdir(parents=True)
    list(corpus.workers.map(partial(_stage_shard, missing), list(enumerate(views)), corpus.listing.size + 1))
    list(corpus.workers.map(partial(_merge, len(views)), missing))
