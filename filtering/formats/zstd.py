"""Zstandard streams. Arrow's reader refuses `zstd --long`, and that of `zstandard` ends silently when cut short."""

import io
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import zstandard

MAX_WINDOW = 1 << 31  # the largest that zstd writes
FEED_BYTES = 8192  # chosen: it expands to 256 MB at worst


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    decompressor, frame, rest = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW), None, b""
    while data := rest or file.read(FEED_BYTES):
        frame, rest = frame or decompressor.decompressobj(), b""
        if chunk := frame.decompress(data):
            yield chunk
        if frame.eof:
            rest, frame = frame.unused_data, None
    if frame:
        raise EOFError("the stream ends within a frame")


class _Reader(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._chunks, self._ready = _chunks(file), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        ready = self._ready or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(ready))
        buffer[:size], self._ready = ready[:size], ready[size:]
        return size


def open_stream(file: IO[bytes], mode: str) -> Any:
    return io.BufferedReader(_Reader(file)) if mode == "rb" else pa.CompressedOutputStream(file, "zstd")
