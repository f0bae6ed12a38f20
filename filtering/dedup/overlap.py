"""Find the documents that hold an evaluation's text.

A document overlaps if it holds most of an item, or shares a long run of words with one. A run that several other
documents have too is boilerplate, such as a notice about cookies, and does not count.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from keepline.filtering.text.ngrams import Hashes, words_in_pieces
from keepline.filtering.workspace import Workspace

# Measured on web pages: at 3, most runs that are passed over are the menus and notices of one site.
BOILERPLATE_TEXTS = 3
_MATCH = np.dtype([("row", "i8"), ("text", "u8"), ("run", "u8"), ("weight", "f8"), ("held", "?")])


@lru_cache(64)
def _index(path: Path) -> ItemIndex:
    return ItemIndex(**read_arrays(path))


def _join(target: Path, parts: list[Path]) -> None:
    write_array(target, np.concatenate(list(map(read_array, parts))))


def _matches(batch: Batch, files: Iterable[Path]) -> Iterator[tuple[Path, np.ndarray]]:
    """With each evaluation whose index lies beside one of `files`."""
    hashes = content_hashes(batch.encoded)[0]
    for owners, words in words_in_pieces(batch.texts):
        for file in files:
            if shared := _index(file.with_name("index.npz")).shared_with(words):
                rows = owners[shared.documents]
                yield file, np.rec.fromarrays([batch.start + rows, hashes[rows], *shared[1:]], _MATCH)


def overlapping(batch: Batch, overlaps: Iterable[Overlap]) -> list[int]:
    """The rows of a batch from elsewhere that overlap, where boilerplate is what the corpus of `overlaps` showed."""
    by_file = {one.matches: one for one in overlaps}
    return [row for file, found in _matches(batch, by_file) for row in by_file[file].counted(found)["row"].tolist()]


def _scan(reading: ReaderSettings, shard: Shard, shard_split: ShardSplit, targets: dict[str, Path]) -> None:
    found = {target: [np.empty(0, _MATCH)] for target in targets.values()}
    for batch in read_documents(shard, reading, (), shard_split):
        for target, matches in _matches(batch, found):
            found[target].append(matches)
    for target, parts in found.items():
        write_array(target, np.concatenate(parts))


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
    pieces = ((owners, *item_runs(words)) for owners, words in words_in_pieces(texts))
    return {at for owners, hashes, items in pieces for at in owners[items[np.isin(hashes, runs)]].tolist()}
