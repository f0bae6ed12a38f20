"""File formats. A new one is a module with `read`, and a line below."""

from collections.abc import Callable, Iterator
from pkgutil import resolve_name

from keepline.filtering.formats.base import Block, Shard, Wanted

Reader = Callable[[Shard, Wanted], Iterator[Block]]

_READERS = {
    ".jsonl": "json_records:read",
    ".ndjson": "json_records:read",
    ".json": "json_records:read",
    ".parquet": "columnar:read_parquet",
    ".arrow": "columnar:read_arrow",
    ".feather": "columnar:read_arrow",
    ".csv": "delimited:read",
    ".tsv": "delimited:read",
    ".wet": "wet:read",
    ".txt": "plain:read",
    ".md": "plain:read",
    ".raw": "plain:read",
    "lines": "plain:read_lines",
}
FORMATS: dict[str, Reader] = {kind: resolve_name(f"{__name__}.{name}") for kind, name in _READERS.items()}
