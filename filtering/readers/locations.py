"""The files that a path, glob, URL or Hub dataset stands for."""

import os
import re
import stat
from collections import deque
from collections.abc import Hashable, Iterator
from glob import glob, has_magic
from typing import NamedTuple

from keepline.errors import InputError
from keepline.files import filesystem_of
from keepline.filtering.formats.base import split_name
from keepline.filtering.readers import hub
from keepline.filtering.records.partitions import is_partition
from keepline.settings import is_hub_dataset

DANGLING = "a link that leads nowhere"


class File(NamedTuple):
    """Two names of one file have one `identity`. `fault` says why it cannot be read; a folder's `url` ends in /."""

    url: str
    size: int = 0
    identity: Hashable = None
    fault: str = ""

    @property
    def kind(self) -> str:
        return split_name(self.url)[0]


class Found(NamedTuple):
    """`root` is the folder that the location names or starts from, and ends in /. `named` files need no sorting out."""

    files: list[File]
    root: str
    named: bool


def is_hidden(name: str) -> bool:
    """As Hadoop, Spark and Arrow have it."""
    return name.startswith(".") or (name.startswith("_") and not is_partition(name)) or name == "lost+found"


def _local(path: str) -> File:
    try:
        status = os.stat(path)
    except OSError:
        if os.path.islink(path):
            return File(path, fault=DANGLING)
        raise
    # Some mounted stores make inode numbers up.
    identity = (status.st_dev, status.st_ino, status.st_size) if status.st_ino else os.path.realpath(path)
    return File(path, status.st_size, identity, "" if stat.S_ISREG(status.st_mode) else "not an ordinary file")


def _walk(top: str) -> Iterator[File]:
    """Each folder once, and by its own name where it has one: links wait until the rest is done."""
    waiting, seen = deque([top]), set[str]()
    while waiting:
        path = waiting.popleft()
        if not os.path.isdir(path):
            yield _local(path)
            continue
        real = os.path.join(os.path.realpath(path), "")
        above = any(os.path.join(os.path.realpath(one), "").startswith(real) for one in (top, os.path.dirname(path)))
        if path != top and (above or real in seen):
            yield File(f"{path}/", fault="a link that loops" if above else "another name of a folder that is read")
            continue
        seen.add(real)
        with os.scandir(path) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if not os.path.isdir(entry):
                    yield _local(entry.path)
                elif is_hidden(entry.name):
                    yield File(f"{entry.path}/", fault="hidden")
                else:
                    (waiting.append if entry.is_symlink() else waiting.appendleft)(entry.path)


def _matches(pattern: str) -> Iterator[File]:
    """Python's own `**` follows a loop of links without end."""
    from fsspec.utils import glob_translate

    start, deep, rest = f"{pattern}/".partition("/**/")
    # What a match holds is matched too.
    rest = re.sub(r"(?<=[^/*])\*\*+|\*\*+(?=[^/*])", "*", rest)
    wanted = re.compile(glob_translate(f"**/{rest}**"))
    for top in sorted(glob(f"{start}/" if deep else pattern)):
        for file in _walk(top.rstrip("/") or "/"):
            if not deep or wanted.match(f"{file.url.removeprefix(top).lstrip('/')}/"):
                yield file


def _remote(location: str) -> tuple[list[File], bool]:
    filesystem, path = filesystem_of(location)
    filesystem.invalidate_cache()  # a listing from earlier in this process would hide a changed file

    def file(url: str, name: str, size: int) -> File:
        is_local = location.startswith("file://")
        return File(url, size, _local(name).identity if is_local else filesystem.unstrip_protocol(name))

    if filesystem.isfile(path):
        return [file(location, path, filesystem.size(path) or 1)], True
    found = filesystem.glob(path, detail=True) if has_magic(path) else filesystem.find(path, detail=True)
    # Some file systems drop the host from their paths; it has to be put back.
    prefix = location[: location.rfind(path)] if path in location else ""
    return [
        file(prefix + name if prefix else filesystem.unstrip_protocol(name), name, info["size"])
        for name, info in found.items()
        if info["type"] == "file"
    ], False


def _on_hub(location: str) -> Found:
    root = hub.Address.of(location).root
    files = [File(url, url.size, (url.dataset, url.removeprefix(root), url.content)) for url in hub.files_of(location)]
    return Found(files, root, True)


def expand(location: str) -> Found:
    if is_hub_dataset(location):
        return _on_hub(location)
    exact = os.path.lexists(location)
    try:
        if "://" in location:
            files, single = _remote(location)
        else:
            files, single = (
                list(_walk(location) if exact else _matches(location)),
                exact and not os.path.isdir(location),
            )
    except Exception as error:  # each fsspec backend has errors of its own
        raise InputError(f"cannot list {location}: {error}") from None
    if single:
        root = (location if exact else location.partition("?")[0]).rpartition("/")[0]
    else:
        root = location if exact else re.split(r"[^/]*[*?\[]", location)[0]
    return Found(sorted({file.url: file for file in files}.values()), f"{root.rstrip('/')}/", single)
