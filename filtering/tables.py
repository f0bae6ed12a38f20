"""Score once: a Parquet table for each shard and scorer, a row for each record, keyed by all that determines it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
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
from keepline.filtering.fields import column, label
from keepline.filtering.formats.base import Shard
from keepline.filtering.lanes import WHOLE, Lane, fill
from keepline.filtering.ngrams import Hashes, scramble
from keepline.filtering.scorers import Scorer, kind_of
from keepline.filtering.settings import Reading
from keepline.filtering.store import atomic, digest, readable

GROUP_ROWS = 100_000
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
    ids = list(map(label, column(batch.records, job.reading.id_field)))
    chars = list(map(len, batch.texts))
    # A record that one scorer rejects has no score from it, and stays usable for the others.
    status, texts, encoded = batch.status.copy(), list(batch.texts), list(batch.encoded)
    tables = {}
    for name in names:
        scores = job.scorers[name].score(batch)
        masked = pa.array(scores, mask=(status != 0) | ~np.isfinite(scores))
        tables[name] = pa.table([ids, batch.sources, status, chars, tokens, high, low, masked], schema=SCHEMA)
        batch.status[:], batch.texts[:], batch.encoded[:] = status, texts, encoded
    return tables


@contextmanager
def _table_writer(path: Path, group_rows: int) -> Iterator[Callable[[pa.Table], None]]:
    pending: list[pa.Table] = []
    with (
        atomic(path) as partial_path,
        pq.ParquetWriter(partial_path, SCHEMA, use_dictionary=["source", "status"]) as file,
    ):

        def write(table: pa.Table) -> None:
            pending.append(table)
            if sum(map(len, pending)) >= group_rows:
                file.write_table(pa.concat_tables(pending))
                pending.clear()

        yield write
        if pending:
            file.write_table(pa.concat_tables(pending))


def _score_lane(job: _Pass, shard: Shard, lane: Lane, targets: dict[str, Path]) -> None:
    """A lane's part has a row group for each block, by which the parts are put back in order."""
    needs = [job.scorers[name].fields() for name in targets]
    fields = None if None in needs else [job.reading.id_field, *(field for need in needs for field in need or ())]
    with ExitStack() as stack:
        rows = GROUP_ROWS if lane == WHOLE else 1
        writers = {name: stack.enter_context(_table_writer(path, rows)) for name, path in targets.items()}
        for batch in read_documents(shard, job.reading, fields, lane):
            for name, table in _score_batch(job, batch, list(targets)).items():
                writers[name](table)


def _join(target: Path, parts: list[Path]) -> None:
    files = [pq.ParquetFile(readable(part)) for part in parts]
    with _table_writer(target, GROUP_ROWS) as write:
        for index in range(sum(file.num_row_groups for file in files)):
            write(files[index % len(files)].read_row_group(index // len(files)))


def score_shards(corpus: Corpus, tokenizer: str | None, scorers: Mapping[str, Scorer]) -> list[dict[str, Path]]:
    """For each shard, the table of each prepared scorer. Only missing tables are computed, in one pass."""
    common = (
        CACHE_VERSION,
        corpus.reading.identity,
        tokenizer and Path(tokenizer).name,
        (corpus.document_share, corpus.seed) if corpus.document_share < 1 else None,
    )
    folders = {
        name: corpus.storage / "scores" / f"{kind_of(scorer)}-{digest(common, scorer.identity(corpus))}"
        for name, scorer in scorers.items()
    }
    tables = [
        {
            name: folders[name] / f"{digest(shard.fingerprint, scorer.shard_identity(corpus, shard))}.parquet"
            for name, scorer in scorers.items()
        }
        for shard in corpus.shards
    ]
    job = _Pass(corpus.reading, tokenizer, scorers, corpus.document_share, corpus.seed)
    neural = any(scorer.neural for scorer in scorers.values())
    fill(corpus.workers, partial(_score_lane, job), _join, corpus.shards, corpus.shards, tables, neural)
    return tables
