"""A corpus opened for one study: its shards, where its caches live, and the tokenizers drawn from it."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from keepline.errors import InputError
from keepline.files import digest, read_json, write_json
from keepline.filtering.formats.base import Shard
from keepline.filtering.readers.fingerprints import fingerprints
from keepline.filtering.readers.sampling import sample_texts
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shards import Listing, fingerprinted, list_shards
from keepline.filtering.text import tokenizer_files
from keepline.filtering.text.hub_models import Pinned, pin
from keepline.filtering.text.special_tokens import Declared, declared_beside, declared_on_hub
from keepline.filtering.text.tokenizer_files import FIT_CHARS, TokenizerSettings
from keepline.workers import LocalWorkers, Workers

# Part of every cache key. Raise it when a change to reading or scoring alters results.
CACHE_VERSION = 1
SAMPLED_SHARDS_AT_LEAST = 32


@dataclass(frozen=True)
class Corpus:
    """When sampling, `listing` holds `shard_share` of the bytes, and `document_share` of its documents are scored."""

    reading: ReaderSettings
    listing: Listing
    storage: Path
    workers: Workers
    shard_share: float = 1.0
    document_share: float = 1.0
    seed: int = 0

    @classmethod
    def open(
        cls,
        reading: ReaderSettings,
        storage: Path,
        workers: Workers,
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
        marked = fingerprinted(listing, storage / "cache", workers)
        return cls(reading, marked, storage, workers, shard_share, min(1.0, sample / shard_share), seed)

    @property
    def cache(self) -> Path:
        return self.storage / "cache"

    @property
    def shards(self) -> Sequence[Shard]:
        return self.listing.shards

    @cached_property
    def key(self) -> str:
        """Changes when the text does."""
        return digest(CACHE_VERSION, self.reading.text_field, sorted(shard.fingerprint for shard in self.shards))

    def sample(self, chars: int, seed: int = 0) -> list[str]:
        texts = sample_texts(self.listing, self.reading, chars, self.workers, seed).get("")
        if not texts:
            raise InputError(f"{', '.join(self.reading.path)} holds no text in the field {self.reading.text_field!r}")
        return texts

    @cached_property
    def _pinned(self) -> dict[tuple[str, str], Pinned]:
        return {}

    def _pin(self, name: str, file: str) -> Pinned:
        """The Hub is asked once, so that one command sees one revision."""
        if (name, file) not in self._pinned:
            self._pinned[name, file] = pin(name, file, self.cache)
        return self._pinned[name, file]

    def fingerprint(self, path: str) -> str:
        """Of a model or tokenizer: a file, a folder of them, or a Hub model as name@revision."""
        if not os.path.isabs(path):
            return self._pin(path, "config.json").mark
        if not os.path.isdir(path):
            return fingerprints([path], self.cache, LocalWorkers())[path]
        files = [str(file) for file in sorted(Path(path).rglob("*")) if file.is_file()]
        prints = fingerprints(files, self.cache, LocalWorkers())
        return digest([(os.path.relpath(file, path), prints[file]) for file in files])

    def cached(self, key: str, make: Callable[[], Any], holds: Callable[[Any], bool] = lambda value: True) -> Any:
        """The JSON value that `make` gave the first time that this study asked for `key`, for as long as it `holds`."""
        note = self.cache / "notes" / f"{key}.json"
        if not (note.exists() and holds(value := read_json(note))):
            write_json(note, value := make())
        return value

    def _is_frozen(self, name: str) -> bool:
        return (self.storage / "tokenizers" / name).exists()

    def _freeze(self, tokenizer: Tokenizer) -> str:
        return Path(tokenizer_files.freeze(tokenizer.to_str(), self.storage / "tokenizers")).name

    def declared(self, settings: TokenizerSettings) -> Declared:
        """The special tokens that the files beside a named tokenizer declare."""
        if not (name := settings.name):
            return Declared()
        if os.path.isabs(name):
            return declared_beside(name)
        return declared_on_hub(self._pin(name, "tokenizer.json"), self.cache)

    def tokenizer(self, settings: TokenizerSettings) -> str:
        """The path of the frozen tokenizer, which is fitted on a sample of the corpus unless it is named."""
        name = settings.name
        pinned = self._pin(name, "tokenizer.json") if name and not os.path.isabs(name) else None
        origin = pinned.mark if pinned else self.fingerprint(name) if name else self.key

        def make() -> str:
            if name:
                return self._freeze(tokenizer_files.load(name, settings.lowercase, pinned.revision if pinned else None))
            return self._freeze(tokenizer_files.fit(settings, self.sample(FIT_CHARS)))

        key = digest("tokenizer", origin, settings.model_dump(exclude={"name"}))
        frozen = str(self.storage / "tokenizers" / self.cached(key, make, self._is_frozen))
        return tokenizer_files.with_special(frozen, self.declared(settings))

    def tokenizers_by_source(self, settings: TokenizerSettings) -> dict[str, str]:
        def make() -> dict[str, str]:
            samples = sample_texts(self.listing, self.reading, FIT_CHARS // 4, self.workers, by_source=True)
            return {source: self._freeze(tokenizer_files.fit(settings, texts)) for source, texts in samples.items()}

        key = digest("tokenizers", self.key, self.reading.source_field, settings.model_dump())
        files = self.cached(key, make, lambda names: all(map(self._is_frozen, names.values())))
        return {source: str(self.storage / "tokenizers" / name) for source, name in files.items()}
