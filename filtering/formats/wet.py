"""Common Crawl's WET files: WARC archives whose records hold extracted text."""

from collections.abc import Iterator
from typing import Any

from keepline.errors import InputError
from keepline.filtering.formats.base import (
    MAX_RECORD_CHARS,
    Block,
    Entry,
    Shard,
    Wanted,
    in_blocks,
    not_utf8,
    open_bytes,
)


def _stored(headers: dict[str, str], text: str) -> str:
    return "WARC/1.0\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items()) + f"\r\n{text}\r\n\r\n"


def _entries(shard: Shard, text_field: str) -> Iterator[Entry]:
    from warcio.archiveiterator import ArchiveIterator
    from warcio.exceptions import ArchiveLoadFailed

    with open_bytes(shard.urls[0]) as file:
        try:
            for number, entry in enumerate(ArchiveIterator(file), 1):
                if entry.rec_type != "conversion":
                    continue
                content = entry.content_stream().read(MAX_RECORD_CHARS)
                if len(content) != entry.length:
                    raise InputError(f"{shard.name}, record {number}: cut short, or over {MAX_RECORD_CHARS:,} bytes")
                text, headers = content.decode(errors="surrogateescape"), dict(entry.rec_headers.headers)
                record = {"id": headers.get("WARC-Record-ID"), "url": headers.get("WARC-Target-URI"), "warc": headers}
                yield not_utf8(text) or record | {text_field: text}, _stored(headers, text), number
        except ArchiveLoadFailed as error:
            raise InputError(f"{shard.name}: not a WET file ({error})") from None


def read(shard: Shard, wanted: Wanted) -> Iterator[Block]:
    def render(record: dict[str, Any]) -> str:
        text = record[wanted.text_field]
        headers = {name: value for name, value in record["warc"].items() if not name.endswith("-Digest")}
        return _stored(headers | {"Content-Length": str(len(text.encode()))}, text)

    return in_blocks(_entries(shard, wanted.text_field), unit="record", render=render)
