"""Whether stored scores are still what the user's own function gives: it may read files that no key covers.

Each state of those files gets an edition of the tables, so nothing that was derived from an older one is reused.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import count, islice
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from keepline.errors import log
from keepline.files import digest, readable
from keepline.filtering.formats.base import Shard
from keepline.filtering.readers.documents import Status, read_documents
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.scorers.base import Scorer, Scores

# Chosen: 256 documents show a change to 2% of the scores 99 times in 100.
DOCUMENTS, SHARDS, BLOCKS = 256, 8, 16
TOLERANCE = 1e-5  # chosen: above the rounding by which two machines differ in single precision
NOISE_FACTOR = 3

# A shard, how many of its documents to score, and the status of its first records as bytes.
Draw = tuple[Shard, int, bytes]


def _rescore(scorer: Scorer, reading: ReaderSettings, draw: Draw) -> tuple[np.ndarray, Scores]:
    """Some usable rows, spread over a shard's first blocks, and their scores as of now."""
    shard, wanted, status = draw
    rows, scores = list[int](), list[float]()
    for batch in islice(read_documents(shard, reading, scorer.fields()), BLOCKS):
        usable = np.flatnonzero(np.frombuffer(status[batch.rows], np.int8) == Status.USABLE)
        chosen = usable[np.linspace(0, len(usable) - 1, min(len(usable), wanted - len(rows))).round().astype(int)]
        batch.status[np.setdiff1d(np.arange(len(batch)), chosen)] = Status.UNSAMPLED
        scores += scorer.score(batch)[chosen].tolist()
        rows += (batch.start + chosen).tolist()
        if len(rows) == wanted:
            break
    return np.array(rows, int), np.array(scores)


def _rescore_afresh(scorer: Scorer, reading: ReaderSettings, draws: Sequence[Draw]) -> Scores:
    """In a new process, since a function may differ from one to the next, as `hash` does."""
    from joblib.externals.loky import ProcessPoolExecutor

    with ProcessPoolExecutor(1) as pool:
        return np.concatenate([scores for _, scores in pool.map(partial(_rescore, scorer, reading), draws)])


def _agree(stored: Scores, fresh: Scores, again: Scores) -> bool:
    """Whether stored scores are about as near to two fresh sets as those are to each other."""
    scores = np.array([stored, fresh, again])
    known = np.isfinite(scores)
    sizes = np.abs(scores[known]) if known.any() else np.zeros(1)
    stored, fresh, again = np.where(known, scores, 2 * sizes.max() + 1)
    gaps = np.minimum(np.abs(stored - fresh), np.abs(stored - again))
    beyond = gaps > TOLERANCE * (np.abs(stored) + np.median(sizes))
    return bool(gaps[beyond].sum() <= NOISE_FACTOR * np.abs(fresh - again).sum())


def _first_rows(table: Path) -> tuple[bytes, Scores]:
    file = pq.ParquetFile(readable(table))
    found = file.read_row_groups(range(min(1, file.num_row_groups)), ["status", "score"])
    return found["status"].to_numpy().tobytes(), found["score"].to_numpy()


def current_edition(
    name: str, scorer: Scorer, reading: ReaderSettings, files: Mapping[Shard, str], folder_of: Callable[[int], Path]
) -> int:
    """The first edition whose tables agree with the scorer, or else the first that has none of `files`."""
    rescore, afresh = cache(partial(_rescore, scorer, reading)), cache(partial(_rescore_afresh, scorer, reading))
    shards, doubted = sorted(files, key=lambda shard: digest(files[shard])), []
    for edition in count():
        folder = folder_of(edition)
        if not (present := list(islice((shard for shard in shards if (folder / files[shard]).exists()), SHARDS))):
            break
        statuses, columns = zip(*(_first_rows(folder / files[shard]) for shard in present), strict=True)
        draws = tuple((shard, DOCUMENTS // len(present), one) for shard, one in zip(present, statuses, strict=True))
        rows, parts = zip(*map(rescore, draws), strict=True)
        stored, fresh = np.concatenate(list(map(np.take, columns, rows, strict=True))), np.concatenate(parts)
        if _agree(stored, fresh, fresh):
            return edition
        doubted.append((stored, fresh, draws))
    for older, (stored, fresh, draws) in enumerate(doubted):
        if _agree(stored, fresh, afresh(draws)):
            log.warning("%s gives other scores on each run, so its stored ones are kept", name)
            return older
    if doubted:
        log.info("%s no longer gives its stored scores, so the corpus is scored again", name)
    return edition
