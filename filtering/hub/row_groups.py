"""Where a Parquet file's row groups and columns lie, so that only some of them need be fetched."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

# Chosen. The Hub limits requests, and skipping a column costs one for each row group. So columns that together add
# no more than this share are fetched with the wanted ones.
ALONG_SHARE = 0.2


class Chunk(NamedTuple):
    group: int
    column: str
    start: int
    size: int


def chunks(metadata: Any) -> Iterator[Chunk]:
    for group in range(metadata.num_row_groups):
        for one in map(metadata.row_group(group).column, range(metadata.num_columns)):
            start = min(filter(None, (one.dictionary_page_offset, one.data_page_offset)), default=0)
            yield Chunk(group, one.path_in_schema, start, one.total_compressed_size)


def unwanted(metadata: Any, columns: Collection[str] | None, groups: Collection[int] | None) -> list[tuple[int, int]]:
    """The byte ranges that are not worth fetching. None asks for every column, or every row group."""
    found, sizes = list(chunks(metadata)), Counter[str]()
    for chunk in found:
        sizes[chunk.column] += chunk.size
    others = [
        path for path in sizes if columns is not None and not any(f"{path}.".startswith(f"{c}.") for c in columns)
    ]
    spare, skipped = ALONG_SHARE * (sizes.total() - sum(sizes[path] for path in others)), set()
    for path in sorted(others, key=sizes.__getitem__):
        if (spare := spare - sizes[path]) < 0:
            skipped.add(path)
    return [
        (chunk.start, chunk.start + chunk.size)
        for chunk in found
        if chunk.column in skipped or (groups is not None and chunk.group not in groups)
    ]
