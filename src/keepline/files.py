"""Keys and whole-or-absent files, on a disk or in an object store: what makes a cached result safe to trust."""

import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import numpy as np
import xxhash

from keepline.errors import Damaged

if TYPE_CHECKING:
    import pyarrow as pa

PARTIAL = ".*.partial"


def digest(*parts: Any) -> str:
    """A stable key for JSON-like values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())[:24]


def filesystem_of(url: str) -> tuple[Any, str]:
    import fsspec

    return cast(tuple[Any, str], fsspec.url_to_fs(url))


def to_path(location: str) -> Path:
    """A path, or a URL that acts as one. What the two do differently goes through this module."""
    if "://" not in location:
        return Path(location)
    from upath import UPath

    # Other machines write here too, so a remembered listing would hide their files.
    return cast(Path, UPath(location, use_listings_cache=False))


def remote(path: Path) -> tuple[Any, str] | None:
    """The fsspec file system of a URL, and the name within it."""
    url = cast(Any, path)
    return None if isinstance(path, Path) else (url.fs, url.path)


def readable(path: Path) -> Any:
    """What pyarrow and NumPy take for a file. Of a remote one they fetch only the parts that they read."""
    return path.open("rb", block_size=1 << 20) if remote(path) else path  # type: ignore[call-overload]


@contextmanager
def fetched(path: Path) -> Iterator[Path]:
    """A file or folder on this machine: the thing itself, or a copy that lasts for the block."""
    if not (stored := remote(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        stored[0].get(stored[1], str(copy := Path(scratch, path.name)), recursive=True)
        yield copy


@contextmanager
def staged_folder(folder: Path) -> Iterator[Path]:
    """A folder on this machine to write in. If `folder` is remote, it gets the files when the block finishes."""
    if not (stored := remote(folder)):
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        for file in filter(Path.is_file, Path(scratch).rglob("*")):
            stored[0].put_file(str(file), f"{stored[1]}/{file.relative_to(scratch).as_posix()}")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A scratch path on this machine that becomes `path` only if the block finishes."""
    with staged_folder(path.parent) as folder:
        partial = folder / PARTIAL.replace("*", os.urandom(6).hex())
        try:
            yield partial
            partial.replace(folder / path.name)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    with atomic(path) as partial, partial.open("wb") as file:
        yield file


def move(file: Path, target: Path) -> None:
    if (stored := remote(file)) and (moved := remote(target)):
        stored[0].cp_file(stored[1], moved[1])
        file.unlink()
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)


def remove(folder: Path) -> None:
    if stored := remote(folder):
        with suppress(FileNotFoundError):
            stored[0].rm(stored[1], recursive=True)
    else:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def reading_back(path: Path) -> Iterator[None]:
    """Turns a failure to make sense of a file that keepline wrote into `Damaged`."""
    try:
        yield
    except (ValueError, EOFError, zipfile.BadZipFile, OSError) as error:
        # Arrow reports a corrupt page as an OSError without a number. A real one, or a missing file, is no damage.
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError or remote(path)):
            raise
        raise Damaged(path) from None


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    with reading_back(path):
        return json.loads(path.read_bytes())


def write_array(path: Path, array: np.ndarray) -> None:
    with atomic_file(path) as file:
        np.save(file, array)


def read_array(path: Path) -> np.ndarray:
    with reading_back(path):
        return np.asarray(np.load(readable(path)))


def write_arrays(path: Path, **arrays: Any) -> None:
    with atomic_file(path) as file:
        np.savez(file, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with reading_back(path), np.load(readable(path)) as arrays:
        return dict(arrays)


def read_table(path: Path) -> pa.Table:
    import pyarrow.parquet as pq

    with reading_back(path):
        return pq.ParquetFile(readable(path)).read()


def discard_damaged(file: Path) -> None:
    """Remove a damaged file, and those of its kind beside it that are damaged too: what hits one often hits many."""
    file.unlink(missing_ok=True)
    read = {".json": read_json, ".npy": read_array, ".npz": read_arrays, ".parquet": read_table}.get(file.suffix)
    for other in file.parent.glob(f"*{file.suffix}"):
        try:
            read and read(other)
        except Damaged:
            other.unlink()
