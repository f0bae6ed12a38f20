"""Find the documents that hold an evaluation's text.

A document overlaps if it holds most of an item, or shares a long run of words with one. A run that several other
documents have too is boilerplate, such as a notice about cookies, and does not count.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from keepline.files import digest, read_array, read_arrays, write_array, write_arrays
from keepline.filtering.corpus import Corpus
from keepline.filtering.dedup.item_index import Guarded, ItemIndex, item_runs
from keepline.filtering.formats.base import Shard
from keepline.filtering.readers.documents import Batch, read_documents
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shard_splits import ShardSplit, fill
from keepline.filtering.tables.scoring import content_hashes
from keepline.filtering.tables.shard_table import Overlap
from keepline.filtering.text.ngrams import Hashes, Words, matching_words
from keepline.filtering.workspace import Workspace

# Measured on web pages: at 3, most runs that are passed over are the menus and notices of one site.
BOILERPLATE_TEXTS = 3
_MATCH = np.dtype([("row", "i8"), ("text", "u8"), ("run", "u8"), ("weight", "f8"), ("held", "?")])


@lru_cache(64)
def _index(path: Path) -> ItemIndex:
    return ItemIndex(**read_arrays(path))


def _join(target: Path, parts: list[Path]) -> None:
    write_array(target, np.concatenate(list(map(read_array, parts))))


def _matches(batch: Batch, words: Words, beside: Path) -> np.ndarray:
    """With the evaluation whose index lies `beside` a file."""
    if not (shared := _index(beside.with_name("index.npz")).shared_with(words)):
        return np.empty(0, _MATCH)
    texts = content_hashes(batch.encoded)[0][shared.documents]
    return np.rec.fromarrays([batch.start + shared.documents, texts, *shared[1:]], _MATCH)


def overlapping(batch: Batch, overlaps: Iterable[Overlap]) -> list[int]:
    """The rows of a batch from elsewhere that overlap, where boilerplate is what the corpus of `overlaps` showed."""
    words = matching_words(batch.texts)
    return [row for one in overlaps for row in one.counted(_matches(batch, words, one.matches))["row"].tolist()]


def _scan(reading: ReaderSettings, shard: Shard, shard_split: ShardSplit, targets: dict[str, Path]) -> None:
    found = {key: [np.empty(0, _MATCH)] for key in targets}
    for batch in read_documents(shard, reading, (), shard_split):
        words = matching_words(batch.texts)
        for key, target in targets.items():
            found[key].append(_matches(batch, words, target))
    for key, target in targets.items():
        write_array(target, np.concatenate(found[key]))


def _find_boilerplate(task: tuple[Path, Sequence[Path]]) -> None:
    """No more than a few texts are remembered for each run, so memory grows with the evaluation alone."""
    target, files = task
    common: Hashes = np.empty(0, np.uint64)
    seen = np.empty((0, 2), np.uint64)
    for found in filter(len, map(read_array, files)):
        found = found[~found["held"] & ~np.isin(found["run"], common)]
        seen = np.unique(np.concatenate([seen, np.column_stack([found["run"], found["text"]])]), axis=0)
        runs, texts = np.unique(seen[:, 0], return_counts=True)
        common = np.concatenate([common, runs[texts >= BOILERPLATE_TEXTS]])
        seen = seen[np.repeat(texts < BOILERPLATE_TEXTS, texts)]
    write_array(target, common)


def find_overlap(workspace: Workspace, corpus: Corpus, sets: Sequence[Guarded]) -> list[dict[str, Overlap]]:
    """For each shard, its overlap with each set, under the set's digest."""
    folders = {}
    for guarded in sets:
        folder = folders[digest(guarded)] = workspace.cache / "overlap" / digest(guarded)
        if not (folder / "index.npz").exists():
            write_arrays(folder / "index.npz", **vars(ItemIndex.of(guarded)))
    names = [digest(shard.fingerprint, corpus.reading.of(shard).identity) for shard in corpus.shards]
    matches = [{key: folder / f"{name}.npy" for key, folder in folders.items()} for name in names]
    fill(workspace.workers, partial(_scan, corpus.reading), _join, corpus.shards, corpus.shards, matches)
    common = {key: folder / f"boilerplate-{digest(sorted(names))}.npy" for key, folder in folders.items()}
    lacking = [(file, [files[key] for files in matches]) for key, file in common.items() if not file.exists()]
    list(workspace.workers.map(_find_boilerplate, lacking))
    return [{key: Overlap(file, common[key]) for key, file in files.items()} for files in matches]


def seen_texts(
    texts: Sequence[str], key: str, shards: Sequence[Mapping[str, Overlap]], removed: Sequence[str]
) -> set[int]:
    """Which texts of the set `key` were trained on, when only the overlap of the sets in `removed` was kept out."""
    runs: Hashes = np.empty(0, np.uint64)
    for overlaps in shards:
        found, gone = overlaps[key].counted(), [one.rows() for name, one in overlaps.items() if name in removed]
        runs = np.union1d(runs, found["run"][~np.isin(found["row"], np.concatenate([[], *gone]))])
    hashes, owners = item_runs(matching_words(texts))
    return set(owners[np.isin(hashes, runs)].tolist())
