"""A body of text: its shards, known by their content, and how they are read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from keepline.errors import InputError, log
from keepline.files import digest
from keepline.filtering.formats.base import Shard
from keepline.filtering.readers import downloads
from keepline.filtering.readers.draws import Drawn, draw_files, draw_row_groups
from keepline.filtering.readers.sampling import sample_texts
from keepline.filtering.readers.settings import ReaderSettings, SourcesReading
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
    """When sampling, `listing` holds `shard_share` of the bytes, and `document_share` of its documents are scored.

    One that is joined from `sources` has their shards in order, and each of those says how it was sampled.
    """

    reading: ReaderSettings
    listing: Listing
    shard_share: float = 1.0
    document_share: float = 1.0
    seed: int = 0
    given_key: str = ""
    sources: Mapping[str, Corpus] = field(default_factory=dict)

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
        source: str = "",
    ) -> Corpus:
        """The study's own corpus gives `keep_bytes`, for its downloads. Side files need `whole_files`.

        The files of a `source` are named as if they lay in a folder of its name.
        """
        listing, cache = (
            list_shards(reading, leave_out),
            workspace.cache / "sources" / source if source else workspace.cache,
        )
        if source:
            named = [
                replace(one, source=source, names=tuple(f"{source}/{name}" for name in one.names))
                for one in listing.shards
            ]
            passed_over = {f"{source}/{name}": reason for name, reason in listing.passed_over.items()}
            listing = Listing(tuple(named), passed_over, listing.notes)
        pool, on_hub = listing.shards, any(map(downloads.hub_file, listing.shards))
        key = draw_key(pool, sample, seed, whole_files) if on_hub else ""
        folder = None if keep_bytes is None else downloads.claim(cache, key, keep_bytes * on_hub)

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
        shards = downloads.keep(shards, folder, keep_bytes) if folder and keep_bytes else downloads.reuse(shards, cache)
        marked = fingerprinted(replace(listing, shards=shards), workspace.cache, workspace.workers)
        return cls(reading, marked, share, min(1.0, sample / share), seed, earlier_key)

    @classmethod
    def joined(cls, sources: Mapping[str, Corpus]) -> Corpus:
        """A body of text without sources is given under the name "", and stays as it is."""
        if "" in sources:
            return sources[""]
        listings = [one.listing for one in sources.values()]
        listing = Listing(
            tuple(shard for one in listings for shard in one.shards),
            {name: reason for one in listings for name, reason in one.passed_over.items()},
            tuple(dict.fromkeys(note for one in listings for note in one.notes)),
        )
        readings = {name: one.reading for name, one in sources.items()}
        paths = tuple(path for one in readings.values() for path in one.path)
        key = digest({name: (one.key, one.document_share, one.seed) for name, one in sources.items()})
        return cls(SourcesReading(path=paths, sources=readings), listing, given_key=key, sources=sources)

    @property
    def identity(self) -> tuple[object, ...]:
        """With its shards, all that decides which documents are read and what they hold."""
        return self.reading.identity, self.document_share, self.key if self.sources else self.seed

    @property
    def shards(self) -> Sequence[Shard]:
        return self.listing.shards

    @cached_property
    def key(self) -> str:
        """Changes when the text does."""
        marks = sorted(shard.fingerprint for shard in self.shards)
        return self.given_key or digest(CACHE_VERSION, self.reading.text_field, marks)

    def sample(self, chars: int, workers: Workers, seed: int = 0, whole: bool = False) -> list[str]:
        texts = sample_texts(self.listing, self.reading, chars, workers, seed, whole=whole).get("")
        if not texts:
            raise InputError(f"{', '.join(self.reading.path)} holds no text in the field {self.reading.text_field!r}")
        return texts
