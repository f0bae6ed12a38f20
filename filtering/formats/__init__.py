"""File formats. A new one is a module with `read`, and a line in FORMATS."""

from collections.abc import Callable, Iterator

from keepline.filtering.formats import columnar, delimited, hub, json_records, plain, wet
from keepline.filtering.formats.base import Block, Shard, Wanted

Reader = Callable[[Shard, Wanted], Iterator[Block]]

FORMATS: dict[str, Reader] = {
    ".jsonl": json_records.read,
    ".ndjson": json_records.read,
    ".json": json_records.read,
    ".parquet": columnar.read_parquet,
    ".arrow": columnar.read_arrow,
    ".feather": columnar.read_arrow,
    ".csv": delimited.read,
    ".tsv": delimited.read,
    ".wet": wet.read,
    ".txt": plain.read,
    ".md": plain.read,
    ".raw": plain.read,
    plain.LINES_KIND: plain.read_lines,
    hub.KIND: hub.read,
}
