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

from keepline.files import atomic, digest, readable
from keepline.filtering.corpus import CACHE_VERSION, Corpus
from keepline.filtering.formats.base import Shard
from keepline.filtering.readers.documents import Batch, Status, read_documents
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shard_splits import WHOLE, ShardSplit, fill
from keepline.filtering.records.fields import column, label
from keepline.filtering.scorers import Scorer, kind_of
from keepline.filtering.tables.shard_table import ShardTable, TableColumns
from keepline.filtering.tables.spot_check import current_edition
from keepline.filtering.text.encoders import load_encoder
from keepline.filtering.text.ngrams import Hashes, scramble
from keepline.filtering.workspace import Workspace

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

    reading: ReaderSettings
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


def usable_count(table: ShardTable) -> int:
    return int((TableColumns(table).get("status") == 0).sum())


def drawn_rows(columns: TableColumns, share: float, salt: int) -> np.ndarray:
    """Which of a shard's usable documents are in a seeded `share` of them."""
    return np.asarray(below_share(columns.get("hash_high"), share, salt) & (columns.get("status") == 0))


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
        schema = SCHEMA.set(SCHEMA.get_field_index("score"), pa.field("score", masked.type))
        tables[name] = pa.table([ids, batch.sources, status, chars, tokens, high, low, masked], schema=schema)
        batch.status[:], batch.texts[:], batch.encoded[:] = status, texts, encoded
    return tables


@contextmanager
def _table_writer(path: Path, group_rows: int) -> Iterator[Callable[[pa.Table], None]]:
    """The scores keep the precision of the first that are written."""
    pending: list[pa.Table] = []
    file: pq.ParquetWriter | None = None
    with atomic(path) as partial_path, ExitStack() as stack:

        def flush() -> None:
            nonlocal file
            if file is None:
                schema = pending[0].schema if pending else SCHEMA
                file = stack.enter_context(pq.ParquetWriter(partial_path, schema, use_dictionary=["source", "status"]))
            if pending:
                file.write_table(pa.concat_tables(table.cast(file.schema) for table in pending))
                pending.clear()

        def write(table: pa.Table) -> None:
            pending.append(table)
            if sum(map(len, pending)) >= group_rows:
                flush()

        yield write
        flush()


def _score_split(job: _Pass, shard: Shard, shard_split: ShardSplit, targets: dict[str, Path]) -> None:
    """A split's part has a row group for each block, by which the parts are put back in order."""
    needs = [job.scorers[name].fields() for name in targets]
    fields = None if None in needs else [job.reading.id_field, *(field for need in needs for field in need or ())]
    with ExitStack() as stack:
        rows = GROUP_ROWS if shard_split == WHOLE else 1
        writers = {name: stack.enter_context(_table_writer(path, rows)) for name, path in targets.items()}
        records = 0
        for batch in read_documents(shard, job.reading, fields, shard_split):
            records += len(batch)
            for name, table in _score_batch(job, batch, list(targets)).items():
                writers[name](table)
        for name in targets if shard_split.number == 0 else ():
            job.scorers[name].check_length(shard, records if shard_split == WHOLE else None)


def _join(target: Path, parts: list[Path]) -> None:
    files = [pq.ParquetFile(readable(part)) for part in parts]
    with _table_writer(target, GROUP_ROWS) as write:
        for index in range(sum(file.num_row_groups for file in files)):
            write(files[index % len(files)].read_row_group(index // len(files)))


def _tables_of(storage: Path, corpus: Corpus, common: object, name: str, scorer: Scorer) -> list[Path]:
    identity = scorer.identity()
    files = {one: f"{digest(one.fingerprint, scorer.shard_identity(one))}.parquet" for one in corpus.shards}

    def folder_of(edition: int) -> Path:
        key = digest(common, identity, edition) if edition else digest(common, identity)
        return storage / "scores" / f"{kind_of(scorer)}-{key}"

    folder = folder_of(current_edition(name, scorer, corpus.reading, files, folder_of) if scorer.spot_checked else 0)
    return [folder / files[shard] for shard in corpus.shards]


def score_shards(
    workspace: Workspace, corpus: Corpus, tokenizer: str | None, scorers: Mapping[str, Scorer]
) -> list[dict[str, Path]]:
    """For each shard, the table of each prepared scorer. Only missing tables are computed, in one pass."""
    common = (
        CACHE_VERSION,
        corpus.reading.identity,
        tokenizer and Path(tokenizer).name,
        (corpus.document_share, corpus.seed) if corpus.document_share < 1 else None,
    )
    paths = {name: _tables_of(workspace.storage, corpus, common, name, scorer) for name, scorer in scorers.items()}
    tables = [{name: paths[name][index] for name in scorers} for index in range(len(corpus.shards))]
    job = _Pass(corpus.reading, tokenizer, scorers, corpus.document_share, corpus.seed)
    neural = any(scorer.neural for scorer in scorers.values())
    fill(workspace.workers, partial(_score_split, job), _join, corpus.shards, corpus.shards, tables, neural)
    return tables
