"""Common Crawl's WET files: WARC archives whose records hold extracted text."""

from collections.abc import Iterable, Iterator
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


def _stored(head: Iterable[str], text: str) -> str:
    return "\r\n".join([*head, "", text, "", ""])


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
                head = [entry.rec_headers.protocol, *map(": ".join, entry.rec_headers.headers)]
                yield not_utf8(text) or record | {text_field: text}, _stored(head, text), number
        except ArchiveLoadFailed as error:
            raise InputError(f"{shard.name}: not a WET file ({error})") from None


def read(shard: Shard, wanted: Wanted) -> Iterator[Block]:
    def edit(raw: str, old: dict[str, Any], new: dict[str, Any]) -> str:
        text, head = new[wanted.text_field], raw.partition("\r\n\r\n")[0].split("\r\n")
        true = [line for line in head if not line.partition(":")[0].lower().endswith(("-digest", "content-length"))]
        return _stored([*true, f"Content-Length: {len(text.encode())}"], text)

    return in_blocks(_entries(shard, wanted.text_field), unit="record", edit=edit)
