"""What every format shares: shards, blocks of records, compression and limits."""

import bz2
import io
import lzma
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import fsspec
import pyarrow as pa
from isal import igzip

from keepline.filtering.errors import InputError

MAX_RECORD_CHARS = 256_000_000
BLOCK_CHARS = 2_000_000
BLOCK_RECORDS = 20_000

# Each of these raises on a truncated stream. The `zstandard` package's reader ends silently.
CODECS: dict[str, Callable[[Any, str], Any]] = {
    ".gz": lambda file, mode: igzip.IGzipFile("", mode, fileobj=file, mtime=0),
    ".zst": lambda file, mode: (pa.CompressedInputStream if mode == "rb" else pa.CompressedOutputStream)(file, "zstd"),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
CODECS[".zstd"] = CODECS[".zst"]


@dataclass(frozen=True)
class Shard:
    """The unit of work: one file, or a group of one-document text files.

    `names` are the files' paths within the corpus, free of credentials.
    """

    urls: tuple[str, ...]
    names: tuple[str, ...]
    kind: str
    size: int
    fingerprint: str = ""

    @property
    def name(self) -> str:
        return self.names[0]


class Wanted(NamedTuple):
    """`fields` lets a columnar format skip the rest; None asks for whole records."""

    text_field: str
    fields: tuple[str, ...] | None = None


class Broken(NamedTuple):
    reason: str


# A record as parsed, as stored, and its place in the file.
Entry = tuple[dict[str, Any] | Broken, str, int]


class Frame(NamedTuple):
    """The text that stands before, between and after the records of a file."""

    head: str = ""
    separator: str = ""
    tail: str = ""


@dataclass(frozen=True)
class Block:
    """Consecutive records, parsed and as they were stored. `places` are line or row numbers, for messages.

    `render` gives the stored form of an edited record, for formats that store text.
    """

    records: list[dict[str, Any] | Broken]
    raw: list[str] | pa.RecordBatch
    places: list[int]
    unit: str = "line"
    frame: Frame = Frame()
    render: Callable[[dict[str, Any]], str] = str


def split_name(name: str) -> tuple[str, str]:
    """The format and compression suffixes of a file name, in lower case."""
    stem, last = os.path.splitext(name.partition("?")[0].lower() if "://" in name else name.lower())
    return (os.path.splitext(stem)[1], last) if last in CODECS else (last, "")


@contextmanager
def open_bytes(url: str) -> Iterator[IO[bytes]]:
    """The decompressed content of a local or remote file."""
    with ExitStack() as stack:
        if "://" in url:
            filesystem, path = fsspec.url_to_fs(url)
            file = stack.enter_context(filesystem.open(path, "rb"))
        else:
            file = stack.enter_context(open(url, "rb"))
        codec = split_name(url)[1]
        yield stack.enter_context(CODECS[codec](file, "rb")) if codec else file


@contextmanager
def open_text(url: str, newline: str | None = "") -> Iterator[IO[str]]:
    """Bytes that are not UTF-8 come through as escapes, so the record that holds them can be named and kept."""
    with open_bytes(url) as file:
        text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape", newline=newline)
        text._CHUNK_SIZE = 1 << 18  # type: ignore[attr-defined]
        yield text


def not_utf8(text: str) -> Broken | None:
    try:
        text.encode()
    except UnicodeEncodeError:
        return Broken("it is not UTF-8; save the file as UTF-8")
    return None


def lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise InputError(f"{name}, line {number}: over {MAX_RECORD_CHARS:,} characters; split the record")
        yield line


def in_blocks(entries: Iterable[Entry], **layout: Any) -> Iterator[Block]:
    """Group entries into blocks of bounded size."""
    block, size = Block([], [], [], **layout), 0
    for record, raw, place in entries:
        block.records.append(record)
        block.raw.append(raw)
        block.places.append(place)
        size += len(raw)
        if size >= BLOCK_CHARS or len(block.places) >= BLOCK_RECORDS:
            yield block
            block, size = Block([], [], [], **layout), 0
    if block.records:
        yield block
