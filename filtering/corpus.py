"""A body of text: its shards, known by their content, and how they are read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from keepline.errors import InputError
from keepline.files import digest
from keepline.filtering.formats.base import Shard
from keepline.filtering.readers.sampling import sample_texts
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shards import Listing, fingerprinted, list_shards
from keepline.filtering.workspace import Workspace
from keepline.workers import Workers

# Part of every cache key. Raise it when a change to reading or scoring alters results.
CACHE_VERSION = 1
SAMPLED_SHARDS_AT_LEAST = 32


@dataclass(frozen=True)
class Corpus:
    """When sampling, `listing` holds `shard_share` of the bytes, and `document_share` of its documents are scored."""

    reading: ReaderSettings
    listing: Listing
    shard_share: float = 1.0
    document_share: float = 1.0
    seed: int = 0

    @classmethod
    def open(
        cls,
        reading: ReaderSettings,
        workspace: Workspace,
        sample: float = 1.0,
        seed: int = 0,
        leave_out: Sequence[str] = (),
    ) -> "Corpus":
        listing = list_shards(reading, leave_out)
        whole = max(1, listing.size)
        if sample < 1:
            count = max(SAMPLED_SHARDS_AT_LEAST, math.ceil(sample * len(listing.shards)))
            chosen = sorted(listing.shards, key=lambda shard: digest(seed, shard.name))[:count]
            listing = replace(listing, shards=tuple(sorted(chosen, key=lambda shard: shard.name)))
        shard_share = max(1, listing.size) / whole
        marked = fingerprinted(listing, workspace.cache, workspace.workers)
        return cls(reading, marked, shard_share, min(1.0, sample / shard_share), seed)

    @property
    def shards(self) -> Sequence[Shard]:
        return self.listing.shards

    @cached_property
    def key(self) -> str:
        """Changes when the text does."""
        return digest(CACHE_VERSION, self.reading.text_field, sorted(shard.fingerprint for shard in self.shards))

    def sample(self, chars: int, workers: Workers, seed: int = 0) -> list[str]:
        texts = sample_texts(self.listing, self.reading, chars, workers, seed).get("")
        if not texts:
            raise InputError(f"{', '.join(self.reading.path)} holds no text in the field {self.reading.text_field!r}")
        return texts
