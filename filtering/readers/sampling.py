"""A bounded, seeded sample of text that does not depend on file order, sharding or format."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import xxhash

from keepline.errors import InputError
from keepline.files import digest
from keepline.filtering.formats.base import Shard
from keepline.filtering.readers.documents import read_documents
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shard_splits import ShardSplit, scan_splits
from keepline.filtering.readers.shards import Listing
from keepline.workers import Workers

# A sample reads every shard of a corpus up to this size, and a seeded choice of them beyond it.
READS_BYTES = 2_000_000_000
READS_SHARDS = 16
EXCERPT_CHARS = 16_000
MAX_TEXTS = 50_000
MAX_FITTED_SOURCES = 100


class Lowest:
    """The distinct texts with the lowest keys that together hold `chars` characters, or MAX_TEXTS of them."""

    def __init__(self, chars: int) -> None:
        self._room = chars
        self._heap: list[int] = []
        self.texts: dict[int, str] = {}

    def offer(self, key: int, text: str) -> None:
        full = self._room <= 0 or len(self._heap) >= MAX_TEXTS
        if key in self.texts or (full and key > -self._heap[0]):
            return
        start = key % max(1, len(text) - EXCERPT_CHARS)
        self.texts[key] = text[start : start + EXCERPT_CHARS]
        self._room -= len(self.texts[key])
        heapq.heappush(self._heap, -key)
        while len(self._heap) > MAX_TEXTS or self._room + len(self.texts[-self._heap[0]]) <= 0:
            self._room += len(self.texts.pop(-heapq.heappop(self._heap)))


def _check_sources(count: int, reading: ReaderSettings) -> None:
    if count > MAX_FITTED_SOURCES:
        raise InputError(f"{reading.source_field!r} has over {MAX_FITTED_SOURCES} values, too many to fit one by one")


def _shard_sample(
    reading: ReaderSettings, chars: int, seed: int, by_source: bool, whole: bool, shard: Shard, shard_split: ShardSplit
) -> dict[str, dict[int, str]]:
    samples: dict[str, Lowest] = defaultdict(partial(Lowest, chars))
    for batch in read_documents(shard, reading, (), shard_split):
        groups = batch.sources if by_source else [""] * len(batch)
        for text, encoded, group in zip(batch.texts, batch.encoded, groups, strict=True):
            step = EXCERPT_CHARS if whole else len(text) + 1
            for piece in (text[start : start + step] for start in range(0, len(text), step)):
                content = encoded if len(piece) == len(text) else piece.encode()
                samples[group].offer(xxhash.xxh3_64_intdigest(content, seed + 1), piece)
        _check_sources(len(samples), reading)
    return {group: sample.texts for group, sample in samples.items()}


def shards_to_sample(shards: Sequence[Shard]) -> list[int]:
    chosen, size = list[int](), 0
    for index in sorted(range(len(shards)), key=lambda index: digest(shards[index].name)):
        if size >= READS_BYTES and len(chosen) >= READS_SHARDS:
            break
        chosen.append(index)
        size += shards[index].size
    return chosen


def sample_texts(
    listing: Listing,
    reading: ReaderSettings,
    chars: int,
    workers: Workers,
    seed: int = 0,
    by_source: bool = False,
    whole: bool = False,
) -> dict[str, list[str]]:
    """About `chars` characters of excerpts: from each source, or from all of them under the key "".

    A document gives one excerpt at most, unless it may be taken `whole`.
    """
    shards = [listing.shards[index] for index in shards_to_sample(listing.shards)]
    samples: dict[str, Lowest] = defaultdict(partial(Lowest, chars))
    for part in scan_splits(workers, partial(_shard_sample, reading, chars, seed, by_source, whole), shards, shards):
        for group, texts in part.items():
            for key, text in texts.items():
                samples[group].offer(key, text)
        _check_sources(len(samples), reading)
    return {group: [text for _, text in sorted(sample.texts.items())] for group, sample in samples.items()}
