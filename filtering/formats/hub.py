"""Hugging Face datasets, streamed through `datasets`: `hf:owner/name[:config[:split]]`."""

import os
from collections.abc import Iterator
from typing import Any

from keepline.errors import InputError
from keepline.files import digest
from keepline.filtering.formats.base import Block, Shard, Wanted
from keepline.filtering.formats.columnar import BATCH_ROWS, ParquetWriter, blocks
from keepline.settings import HUB_PREFIX, is_hub_dataset

KIND = "hub"
# The Hub does not say how large a streamed shard is. This only steers scheduling and sampling.
NOMINAL_BYTES = 200_000_000


def _parse(location: str) -> tuple[str, str | None, str]:
    name, config, split, *_ = [*location.removeprefix(HUB_PREFIX).split(":"), "", ""]
    return name, config or None, split or "train"


def is_same(location: str, other: str) -> bool:
    return is_hub_dataset(other) and _parse(location) == _parse(other)


def _load(location: str, revision: str) -> Any:
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    import datasets

    name, config, split = _parse(location)
    return datasets.load_dataset(name, config, split=split, revision=revision, streaming=True)


def list_shards(location: str) -> list[Shard]:
    """Shards pinned to the dataset's present commit."""
    from huggingface_hub import HfApi

    try:
        revision = str(HfApi().dataset_info(_parse(location)[0], timeout=30).sha)
        count = _load(location, revision).num_shards
    except Exception as error:
        raise InputError(f"cannot load the Hugging Face dataset {location}: {error}") from None
    stem = "-".join(filter(None, _parse(location))).strip("/").replace("/", "-")
    return [
        Shard(
            (location, revision, str(index)),
            (f"{stem}-{index:05}.parquet",),
            KIND,
            NOMINAL_BYTES,
            digest(location, revision, index),
        )
        for index in range(count)
    ]


def read(shard: Shard, wanted: Wanted) -> Iterator[Block]:
    location, revision, index = shard.urls
    dataset = _load(location, revision)
    tables = dataset.shard(dataset.num_shards, int(index)).with_format("arrow").iter(BATCH_ROWS)
    return blocks((batch for table in tables for batch in table.to_batches()), wanted, ParquetWriter)
