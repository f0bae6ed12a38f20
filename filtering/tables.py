"""Score once: a Parquet table for each shard and scorer, a row for each record, keyed by all that determines it."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from keepline.filtering.corpus import CACHE_VERSION, Corpus
from keepline.filtering.documents import Batch, Status, read_documents
from keepline.filtering.encoders import load_encoder
from keepline.filtering.fields import label, lookup
from keepline.filtering.formats.base import Shard
from keepline.filtering.ngrams import Hashes, scramble
from keepline.filtering.scorers import Scorer, kind_of
from keepline.filtering.settings import Reading
from keepline.filtering.store import atomic, digest

SCHEMA = pa.schema(
    [
        ("document", pa.string()),
        ("source", pa.string()),
        ("status", pa.int8()),
        ("chars", pa.int32()),
        ("tokens", pa.int32()),
        ("hash_high", pa.uint64()),
        ("hash_low", pa.uint64()),
        ("score", pa.float64()),
    ]
)


@dataclass(frozen=True)
class _Pass:
    """`tokenizer` is None in a pass that only hashes."""

    reading: Reading
    tokenizer: str | None
    scorers: Mapping[str, Scorer]
    document_share: float
    seed: int


def content_hashes(encoded: list[bytes]) -> tuple[Hashes, Hashes]:
    halves = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, encoded)), ">u8").astype(np.uint64)
    return halves[0::2], halves[1::2]


def below_share(hashes: Hashes, share: float, salt: int) -> np.ndarray:
    """A seeded choice of `share` of all documents, by content: copies of a text are chosen together."""
    return np.asarray(
        scramble(hashes ^ np.uint64(salt * 0x9E3779B9 + 1)) <= np.uint64(min(2**64 - 1, int(share * 2**64)))
    )


def _score_batch(job: _Pass, batch: Batch, names: list[str]) -> dict[str, pa.Table]:
    high, low = content_hashes(batch.encoded)
    if job.document_share < 1:
        for index in np.flatnonzero(~below_share(high, job.document_share, job.seed) & (batch.status == 0)).tolist():
            batch.set_aside(index, Status.UNSAMPLED)
    tokens = np.zeros(len(batch), np.int64)
    if job.tokenizer:
        batch.encodings[job.tokenizer] = load_encoder(job.tokenizer).encode(batch.texts, batch.encoded)
        tokens = batch.encodings[job.tokenizer][1]
    ids = [label(lookup(record, job.reading.id_field)) for record in batch.records]
    chars = list(map(len, batch.texts))
    # A record that one scorer rejects has no score from it, and stays usable for the others.
    status, texts, encoded = batch.status.copy(), list(batch.texts), list(batch.encoded)
    tables = {}
    for name in names:
        scores = job.scorers[name].score(batch)
        column = pa.array(scores, mask=(status != 0) | ~np.isfinite(scores))
        tables[name] = pa.table([ids, batch.sources, status, chars, tokens, high, low, column], schema=SCHEMA)
        batch.status[:], batch.texts[:], batch.encoded[:] = status, texts, encoded
    return tables


def _score_shard(job: _Pass, task: tuple[Shard, dict[str, Path]]) -> None:
    shard, targets = task
    needs = [job.scorers[name].fields() for name in targets]
    fields = None if None in needs else [job.reading.id_field, *(field for need in needs for field in need or ())]
    with ExitStack() as stack:
        writers = {
            name: stack.enter_context(
                pq.ParquetWriter(stack.enter_context(atomic(path)), SCHEMA, use_dictionary=["source", "status"])
            )
            for name, path in targets.items()
        }
        pending: dict[str, list[pa.Table]] = {name: [SCHEMA.empty_table()] for name in targets}

        def flush(at_least: int) -> None:
            for name, tables in pending.items():
                if sum(map(len, tables)) >= at_least:
                    writers[name].write_table(pa.concat_tables(tables))
                    tables.clear()

        for batch in read_documents(shard, job.reading, fields):
            for name, table in _score_batch(job, batch, list(targets)).items():
                pending[name].append(table)
            flush(100_000)
        flush(1)


def score_shards(corpus: Corpus, tokenizer: str | None, scorers: Mapping[str, Scorer]) -> list[dict[str, Path]]:
    """For each shard, the table of each prepared scorer. Only missing tables are computed, in one pass."""
    common = (
        CACHE_VERSION,
        corpus.reading.model_dump(exclude={"path"}),
        tokenizer and Path(tokenizer).name,
        (corpus.document_share, corpus.seed) if corpus.document_share < 1 else None,
    )
    folders = {
        name: corpus.out / "scores" / f"{kind_of(scorer)}-{digest(common, scorer.identity(corpus))}"
        for name, scorer in scorers.items()
    }
    tables = [
        {
            name: folders[name] / f"{digest(shard.fingerprint, scorer.shard_identity(corpus, shard))}.parquet"
            for name, scorer in scorers.items()
        }
        for shard in corpus.shards
    ]
    tasks, claimed = [], set[Path]()
    for shard, paths in zip(corpus.shards, tables, strict=True):
        missing = {path: name for name, path in paths.items() if path not in claimed and not path.exists()}
        claimed.update(missing)
        if missing:
            tasks.append((shard, {name: path for path, name in missing.items()}))
    tasks.sort(key=lambda task: -task[0].size)
    size = sum(shard.size for shard, _ in tasks) + 1
    if any(scorer.uses_every_core for scorer in scorers.values()):
        size = 1
    job = _Pass(corpus.reading, tokenizer, scorers, corpus.document_share, corpus.seed)
    list(corpus.workers.map(partial(_score_shard, job), tasks, size))
    return tables
