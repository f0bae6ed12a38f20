"""What every format shares: shards, blocks of records, compression and limits."""

import bz2
import io
import lzma
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from compression import zstd
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any, NamedTuple

import pyarrow as pa
from isal import igzip, isal_zlib

from keepline.errors import InputError
from keepline.files import filesystem_of
from keepline.filtering.hub.hub_files import HubFile

MAX_RECORD_CHARS = 256_000_000
BLOCK_CHARS = 2_000_000
BLOCK_RECORDS = 20_000

_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # what `zstd --long` may write
# Each of these raises on a truncated stream.
CODECS: dict[str, Callable[[Any, Any], Any]] = {
    ".gz": lambda file, mode: igzip.IGzipFile("", mode, fileobj=file, mtime=0),
    ".zst": lambda file, mode: zstd.ZstdFile(file, mode, options=_LONG_WINDOW if mode == "rb" else None),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
CODECS[".zstd"] = CODECS[".zst"]
CORRUPT: tuple[Any, ...] = (
    OSError,
    EOFError,
    UnicodeDecodeError,
    isal_zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    pa.ArrowException,
)


@dataclass(frozen=True)
class Shard:
    """The unit of work: one file, or a group of one-document text files.

    `names` are the files' paths within the corpus, free of credentials. `columns` and `quoted` are the settings of
    those names, for a CSV or TSV file. A sample may read only some `row_groups` of a Parquet file.
    `source` is set where sources are given by name.
    """

    urls: tuple[str, ...]
    names: tuple[str, ...]
    kind: str
    size: int
    fingerprint: str = ""
    columns: tuple[str, ...] | None = None
    quoted: bool | None = None
    row_groups: tuple[int, ...] | None = None
    source: str = ""

    @property
    def name(self) -> str:
        return self.names[0]


class Wanted(NamedTuple):
    """`fields` are needed besides the text, and a columnar format converts no others; None asks for whole records.

    `carry` has it read the others all the same, to be written back.
    """

    text_field: str
    fields: tuple[str, ...] | None = None
    carry: bool = False

    @property
    def paths(self) -> tuple[str, ...] | None:
        return None if self.fields is None else (self.text_field, *self.fields)


class Broken(NamedTuple):
    reason: str


Record = dict[str, Any] | Broken
# A record as parsed, as stored, and its place in the file.
Entry = tuple[Record, str, int]
Edit = Callable[[str, dict[str, Any], dict[str, Any]], str]
TableWriter = Callable[[IO[bytes], pa.Schema], Any]


class Frame(NamedTuple):
    """The text that stands before, between and after the records of a file."""

    head: str = ""
    separator: str = ""
    tail: str = ""


@dataclass(frozen=True)
class Block:
    """Consecutive records as they were stored. `places` are line or row numbers, for messages.

    `parse` waits until records are asked for, so a block that is only counted or copied costs little.
    A format that stores text has `edit`, which takes a record as stored, as parsed and as changed, and stores the
    change. A columnar one has `writer`, which starts a file of its own form.
    """

    raw: list[bytes] | pa.RecordBatch
    parse: Callable[[], list[Record]]
    places: Sequence[int]
    unit: str = "line"
    frame: Frame = Frame()
    edit: Edit | None = None
    writer: TableWriter | None = None

    def __len__(self) -> int:
        return len(self.places)

    @cached_property
    def records(self) -> list[Record]:
        return self.parse()


def split_name(name: str) -> tuple[str, str]:
    """The format and compression suffixes of a file name, in lower case."""
    stem, last = os.path.splitext(name.partition("?")[0].lower() if "://" in name else name.lower())
    return (os.path.splitext(stem)[1], last) if last in CODECS else (last, "")


@contextmanager
def open_bytes(url: str) -> Iterator[IO[bytes]]:
    """The decompressed content of a local or remote file."""
    with ExitStack() as stack:
        file: Any
        if isinstance(url, HubFile):
            file = stack.enter_context(io.BufferedReader(url.open()))
        elif "://" in url:
            filesystem, path = filesystem_of(url)
            file = stack.enter_context(filesystem.open(path, "rb"))
        else:
            file = stack.enter_context(open(url, "rb"))
        codec = split_name(url)[1]
        yield stack.enter_context(CODECS[codec](file, "rb")) if codec else file


def decoded(file: IO[bytes]) -> IO[str]:
    """Bytes that are not UTF-8 come through as escapes, so the record that holds them can be named and kept."""
    return io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape", newline="")


@contextmanager
def open_text(url: str) -> Iterator[IO[str]]:
    with open_bytes(url) as file, decoded(file) as text:
        yield text


def not_utf8(text: str) -> Broken | None:
    try:
        text.encode()
    except UnicodeEncodeError:
        return Broken("it is not UTF-8; save the file as UTF-8")
    return None


def too_long(where: str) -> InputError:
    return InputError(f"{where}: over {MAX_RECORD_CHARS:,} characters; split the record")


def lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARS:
            raise too_long(f"{name}, line {number}")
        yield line


def line_end(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def as_stored(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def from_stored(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")


def in_blocks(entries: Iterable[Entry], **layout: Any) -> Iterator[Block]:
    """Group entries into blocks of bounded size."""

    def block(group: list[Entry]) -> Block:
        records, stored, places = zip(*group, strict=True)
        return Block(list(map(as_stored, stored)), lambda: list(records), places, **layout)

    group, size = [], 0
    for entry in entries:
        group.append(entry)
        size += len(entry[1])
        if size >= BLOCK_CHARS or len(group) >= BLOCK_RECORDS:
            yield block(group)
            group, size = [], 0
    if group:
        yield block(group)
