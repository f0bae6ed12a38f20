"""A remote file that is fetched in pieces, each of them once."""

import io
import re
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from keepline.files import atomic_file

# Chosen. Requests grow while a reader goes straight on, so a look is cheap and a whole file takes few of them.
FIRST_BYTES, MOST_BYTES = 1 << 20, 16 << 20
MEMORY_BYTES = 128 << 20
_PIECE = re.compile(r"(\d+)-(\d+)-([0-9a-f]{16})")

Span = tuple[int, int]


class Unfetched(OSError):
    """A transfer failed, which says nothing about the file."""


class Piece(NamedTuple):
    start: int
    end: int
    checksum: str

    @property
    def name(self) -> str:
        return "-".join(map(str, self))


def _pieces_in(folder: Path | None) -> list[Piece]:
    found = filter(None, (_PIECE.fullmatch(file.name) for file in (folder.glob("*") if folder else ())))
    return [Piece(int(match[1]), int(match[2]), match[3]) for match in found]


class PieceReader(io.RawIOBase):
    """Looks in `recent`, which holds the pieces last used, then in `folder`. New pieces go there too if it `keeps`."""

    def __init__(
        self,
        size: int,
        fetch: Callable[[int, int], bytes],
        recent: dict[Piece, bytes],
        folder: Path | None,
        keeps: bool,
    ) -> None:
        self._size, self._fetch, self._recent, self._folder, self._keeps = size, fetch, recent, folder, keeps
        self._pieces = sorted({*recent, *_pieces_in(folder)})
        self._unwanted: list[Span] = []
        self._at = 0

    def avoid(self, spans: Iterable[Span]) -> None:
        """Reading ahead stops at each of `spans`."""
        self._unwanted = sorted(spans)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        start, end = self._at, min(self._size, self._at + len(buffer))
        while self._at < end:
            piece, content = self._piece_here(end)
            part = memoryview(content)[self._at - piece.start : end - piece.start]
            buffer[self._at - start : self._at - start + len(part)] = part
            self._at += len(part)
        return self._at - start

    def _piece_here(self, needed: int) -> tuple[Piece, bytes]:
        after = bisect_right(self._pieces, self._at, key=lambda piece: piece.start)
        last = self._pieces[after - 1] if after else Piece(0, 0, "")
        if last.end <= self._at:
            run = last.end - last.start if last.end == self._at else 0
            ahead = self._at + min(MOST_BYTES, max(FIRST_BYTES, 2 * run))
            stop = bisect_right(self._unwanted, self._at, key=lambda span: span[1])
            ahead = min([ahead, *(start for start, _ in self._unwanted[stop : stop + 1])])
            return self._new(min([max(needed, ahead), self._size, *(one.start for one in self._pieces[after:][:1])]))
        if content := self._recent.pop(last, None) or self._stored(last):
            return self._used(last, content)
        self._pieces.remove(last)
        return self._piece_here(needed)

    def _stored(self, piece: Piece) -> bytes | None:
        if self._folder:
            with suppress(FileNotFoundError):
                content = (file := self._folder / piece.name).read_bytes()
                if xxhash.xxh3_64_hexdigest(content) == piece.checksum:
                    return content
                file.unlink()
        return None

    def _new(self, end: int) -> tuple[Piece, bytes]:
        content = self._fetch(self._at, end)
        insort(self._pieces, piece := Piece(self._at, end, xxhash.xxh3_64_hexdigest(content)))
        if self._folder and self._keeps:
            try:
                with atomic_file(self._folder / piece.name) as file:
                    file.write(content)
            except OSError as error:
                raise Unfetched(f"cannot keep a download ({error}); make room, or lower corpus.downloads") from None
        return self._used(piece, content)

    def _used(self, piece: Piece, content: bytes) -> tuple[Piece, bytes]:
        while self._recent and sum(map(len, list(self._recent.values()))) + len(content) > MEMORY_BYTES:
            del self._recent[next(iter(self._recent))]
        self._recent[piece] = content
        return piece, content
