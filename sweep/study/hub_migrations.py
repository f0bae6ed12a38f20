"""Format 1 knew a Hub dataset's files by commit and number, and drew its sample by those numbers."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from keepline.files import digest
from keepline.filtering.corpus import Draw, draw_key
from keepline.filtering.hub.hub_files import explained
from keepline.filtering.readers import hub
from keepline.filtering.readers.draws import Drawn, draw_files
from keepline.filtering.readers.shards import list_shards
from keepline.filtering.workspace import Workspace
from keepline.sweep.config.settings import Config
from keepline.workers import LocalWorkers


def _commit_then(location: str, files: int, tables: Collection[str]) -> str:
    """The commit by which the stored tables are named."""
    from huggingface_hub import HfApi

    def is_stored(commit: str) -> bool:
        return any(digest(digest(location, commit, number), None) in tables for number in range(files))

    present = hub.present_commit(address := hub.Address.of(location))
    if not is_stored(present):
        with suppress(OSError), explained(address.name):
            history = HfApi().list_repo_commits(address.name, repo_type="dataset")
            return next(filter(is_stored, (one.commit_id for one in history)), present)
    return present


def keep_draw(storage: Path, config: Config) -> None:
    """The study goes on with the files that it drew, under the key of the tokenizers and classifiers fitted to them."""
    corpus, pool = config.corpus, list_shards(config.corpus.reading, config.evaluation_paths).shards
    tables, places = (
        {file.stem for file in storage.glob("scores/*/*")},
        {one.urls[0]: at for at, one in enumerate(pool)},
    )
    then: list[tuple[str, str, int]] = []
    for location in dict.fromkeys(corpus.locations):
        name, _, subset, split = hub.Address.of(location)
        stem, files = "-".join(filter(None, (name, subset, split))).replace("/", "-"), hub.files_of(location)
        commit = _commit_then(location, len(files), tables)
        then += [
            (f"{stem}-{number:05}.parquet", digest(location, commit, number), places[file])
            for number, file in enumerate(files)
            if file in places
        ]
    chosen = [then[at] for at in draw_files([name for name, _, _ in then], corpus.sample or 1.0, corpus.seed)]
    key = digest(1, corpus.text_field, sorted(mark for _, mark, _ in chosen))
    draw = Draw([Drawn(at, pool[at].size) for _, _, at in chosen], len(chosen) / len(then), key)
    Workspace(storage, LocalWorkers()).cached(draw_key(pool, corpus.sample or 1.0, corpus.seed), lambda: draw)
