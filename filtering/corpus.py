"""A body of text: its shards, known by their content, and how they are read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from keepline.errors import InputError, log
from keepline.files import digest
from keepline.filtering.formats.base import Shard
from keepline.filtering.readers import downloads
from keepline.filtering.readers.draws import Drawn, draw_files, draw_row_groups
from keepline.filtering.readers.sampling import sample_texts
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shards import Listing, fingerprinted, list_shards
from keepline.filtering.workspace import Workspace
from keepline.workers import Workers

# Part of every cache key. Raise it when a change to reading or scoring alters results.
CACHE_VERSION = 1


class Draw(NamedTuple):
    """`key` is that of the corpus in an earlier release, where the study began there."""

    shards: Sequence[Drawn]
    shard_share: float
    key: str = ""


def draw_key(pool: Sequence[Shard], sample: float, seed: int, whole_files: bool = False) -> str:
    files = [(shard.names, file.content if (file := downloads.hub_file(shard)) else shard.size) for shard in pool]
    return digest("draw", files, *([sample, seed, whole_files] if sample < 1 else []))


@dataclass(frozen=True)
class Corpus:
    """When sampling, `listing` holds `shard_share` of the bytes, and `document_share` of its documents are scored."""

    reading: ReaderSettings
    listing: Listing
    shard_share: float = 1.0
    document_share: float = 1.0
    seed: int = 0
    earlier_key: str = ""

    @classmethod
    def open(
        cls,
        reading: ReaderSettings,
        workspace: Workspace,
        sample: float = 1.0,
        seed: int = 0,
        leave_out: Sequence[str] = (),
        keep_bytes: int | None = None,
        whole_files: bool = False,
    ) -> "Corpus":
        """The study's own corpus gives `keep_bytes`, for its downloads. Side files need `whole_files`."""
        listing = list_shards(reading, leave_out)
        pool, on_hub = listing.shards, any(map(downloads.hub_file, listing.shards))
        key = draw_key(pool, sample, seed, whole_files) if on_hub else ""
        folder = None if keep_bytes is None else downloads.claim(workspace.cache, key, keep_bytes * on_hub)

        def draw() -> Draw:
            files = draw_files([shard.name for shard in pool], sample, seed)
            drawn = draw_row_groups(pool, files, 1 if whole_files else sample, seed, folder, workspace.workers)
            return Draw(drawn, max(1, sum(one.size for one in drawn)) / max(1, listing.size))

        drawn, share, earlier_key = workspace.cached(key, draw) if on_hub else draw()
        shards = tuple(Drawn(*one).of(pool) for one in drawn)
        if on_hub and share > 2 * sample:
            log.info(
                "The smallest sample of these files fetches %.2g%% of their %.3g GB", 100 * share, listing.size / 1e9
            )
        if folder and keep_bytes:
            shards = downloads.keep(shards, folder, keep_bytes)
        else:
            shards = downloads.reuse(shards, workspace.cache)
        marked = fingerprinted(replace(listing, shards=shards), workspace.cache, workspace.workers)
        return cls(reading, marked, share, min(1.0, sample / share), seed, earlier_key)

    @property
    def shards(self) -> Sequence[Shard]:
        return self.listing.shards

    @cached_property
    def key(self) -> str:
        """Changes when the text does."""
        marks = sorted(shard.fingerprint for shard in self.shards)
        return self.earlier_key or digest(CACHE_VERSION, self.reading.text_field, marks)

    def sample(self, chars: int, workers: Workers, seed: int = 0) -> list[str]:
        texts = sample_texts(self.listing, self.reading, chars, workers, seed).get("")
        if not texts:
            raise InputError(f"{', '.join(self.reading.path)} holds no text in the field {self.reading.text_field!r}")
        return texts
