"""Keys, fingerprints and whole-or-absent files: what makes a cached result safe to trust."""

import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import fsspec
import xxhash

# A file changed again within one tick of the file system's clock would keep its timestamps.
SETTLED_SECONDS = 2.0


def digest(*parts: Any) -> str:
    """A stable key for JSON-like values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())[:24]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A scratch path that becomes `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    with atomic(path) as partial, partial.open("wb") as file:
        yield file


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


class Fingerprints:
    """Content hashes of input files, recomputed only when a file's size, inode or timestamps change."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "fingerprints.json"
        self._known: dict[str, str] = read_json(self._path) if self._path.exists() else {}
        self._saved = len(self._known)

    def of(self, url: str) -> str:
        """A remote file is not downloaded for this: its store's own version mark (such as an ETag) stands in."""
        if "://" in url:
            filesystem, path = fsspec.url_to_fs(url)
            return digest(path, filesystem.ukey(path))
        if os.path.isdir(url):
            files = sorted(file for file in Path(url).rglob("*") if file.is_file())
            return digest([(str(file.relative_to(url)), self.of(str(file))) for file in files])
        stat = os.stat(url)
        mark = digest(url, stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)
        if mark in self._known:
            return self._known[mark]
        settled = time.time() - stat.st_ctime > SETTLED_SECONDS
        content = xxhash.xxh3_128()
        with open(url, "rb") as file:
            while chunk := file.read(1 << 20):
                content.update(chunk)
        if settled:
            self._known[mark] = content.hexdigest()
        return content.hexdigest()

    def save(self) -> None:
        if len(self._known) > self._saved:
            write_json(self._path, self._known)
            self._saved = len(self._known)
