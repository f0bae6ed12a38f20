"""What a study keeps of the Hub's files, so that its passes fetch them once. It holds one sample, up to a limit."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from keepline.errors import log
from keepline.files import digest, remote, remove
from keepline.filtering.formats.base import Shard
from keepline.filtering.hub.hub_files import HubFile

# Chosen: the tables and staged tokens need room too.
FREE_SHARE = 0.5


def hub_file(shard: Shard) -> HubFile | None:
    return shard.urls[0] if isinstance(shard.urls[0], HubFile) else None


def kept_in(shard: Shard, folder: Path, keeps: bool = True) -> Shard:
    return replace(shard, urls=(file.kept_in(folder, keeps),)) if (file := hub_file(shard)) else shard


def _folders(cache: Path) -> list[Path]:
    return list((cache / "downloads").glob("*"))


def claim(cache: Path, sample: str, limit: int) -> Path | None:
    """The folder for the downloads of `sample`, if any are to be kept. Those of any other are removed."""
    own = cache / "downloads" / digest(sample, limit)
    for folder in _folders(cache):
        if folder.name != own.name:
            remove(folder)
    return own if limit else None


def _room(folder: Path, limit: int) -> float:
    if remote(folder):
        return limit
    folder.mkdir(parents=True, exist_ok=True)
    held = sum(file.stat().st_size for file in folder.glob("*/*"))
    return min(limit, FREE_SHARE * (shutil.disk_usage(folder).free + held))


def keep(shards: Sequence[Shard], folder: Path, limit: int) -> tuple[Shard, ...]:
    """Room goes first to the shards that the tokenizer and the audit sample, since more passes read those."""
    room, kept, left_out = _room(folder, limit), list(shards), 0
    for at in sorted(range(len(shards)), key=lambda at: digest(shards[at].name)):
        if hub_file(shard := shards[at]):
            kept[at] = kept_in(shard, folder, fits := shard.size <= room)
            room, left_out = room - shard.size * fits, left_out + shard.size * (not fits)
    if left_out:
        log.info(
            "%.3g GB of the corpus is beyond corpus.downloads or the disk, so each pass fetches it", left_out / 1e9
        )
    return tuple(kept)


def reuse(shards: Sequence[Shard], cache: Path) -> tuple[Shard, ...]:
    """A pool takes what its sample has fetched, and adds nothing."""
    folders = _folders(cache) if any(map(hub_file, shards)) else []
    return tuple(kept_in(shard, folders[0], False) if folders else shard for shard in shards)
