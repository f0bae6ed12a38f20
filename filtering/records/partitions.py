"""Hive's partition folders, `key=value`, as Spark, Arrow and DuckDB write them."""

import re
from urllib.parse import unquote

NULL = "__HIVE_DEFAULT_PARTITION__"
_FOLDER = re.compile(r"([^=.][^=]*)=([^=]*)")


def is_partition(folder: str) -> bool:
    return bool(_FOLDER.fullmatch(folder))


def partition_of(name: str) -> dict[str, str | None]:
    """The fields that the folders in a file's `name` give to each of its records."""
    found = filter(None, map(_FOLDER.fullmatch, name.split("/")[:-1]))
    return {unquote(match[1]): None if match[2] == NULL else unquote(match[2]) for match in found}
