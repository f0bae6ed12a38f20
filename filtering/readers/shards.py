"""From the paths that a user names to a list of shards, with the files that were passed over."""

import os
import posixpath
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from keepline.errors import InputError, redact
from keepline.files import digest
from keepline.filtering.formats import FORMATS, delimited, plain
from keepline.filtering.formats.base import Shard
from keepline.filtering.hub.hub_files import HubFile
from keepline.filtering.readers import hub
from keepline.filtering.readers.fingerprints import fingerprints
from keepline.filtering.readers.folders import is_plain, sort_out
from keepline.filtering.readers.locations import File, Found, expand
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.records.partitions import is_partition, partition_of
from keepline.settings import is_hub_dataset
from keepline.workers import Workers

TEXT_FILES_PER_SHARD = 1000
RAW_HTML = (".warc", ".arc", ".html", ".htm")
EVALUATION = "an evaluation set"


@dataclass(frozen=True)
class Listing:
    """`passed_over` has a reason for each path within the corpus that is not read. A folder's path ends in /."""

    shards: tuple[Shard, ...]
    passed_over: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)


def _files_at(location: str, found: Found, reading: ReaderSettings) -> tuple[list[File], dict[str, str]]:
    if not found.files:
        raise InputError(
            f"no file at {location}. Relative paths start at the config file; a Hugging Face dataset is hf:owner/name"
        )
    data, reasons = sort_out(found, reading)
    if not data and any(file.kind in RAW_HTML for file in found.files):
        raise InputError(f"{location} holds raw HTML. Extract its text first, for example with trafilatura")
    if not data:
        known = ", ".join(kind for kind in FORMATS if kind.startswith("."))
        raise InputError(f"{location} holds no file of a known format; names must end in one of {known}")
    if faulty := next((file for file in data if file.fault), None):
        raise InputError(f"{faulty.url} is {faulty.fault}; restore the file, or remove it")
    return data, reasons


def _path(url: str) -> str:
    """Without a URL's scheme, credentials and query."""
    return (redact(url).rpartition("://")[2].removesuffix("?***") if "://" in url else url).lstrip("/")


def _above_partitions(root: str) -> str | None:
    """The folder that holds the partition folders in which `root` ends, if it does."""
    folder = inner = _path(root).rstrip("/")
    while is_partition(posixpath.basename(folder)):
        folder = posixpath.dirname(folder)
    return None if folder == inner else folder


def _relative(urls: Iterable[str], folders: Sequence[str]) -> dict[str, str]:
    """Each URL's path below the deepest folder that all of `folders` share."""
    root = posixpath.commonpath(folders) if folders else ""
    return {
        url: posixpath.normpath(_path(url)).removeprefix(root).lstrip("/") + "/" * url.endswith("/") for url in urls
    }


def _names(roots: Mapping[File, str]) -> dict[str, str]:
    """Paths below the deepest folder that all files share, or higher where that would lose a partition."""
    folders = set()
    for url, root in {posixpath.dirname(_path(file.url)): root for file, root in roots.items()}.items():
        folder = _above_partitions(root)
        if folder is None:
            parts, depth = url.split("/"), _path(root).count("/")
            first = next((at for at in range(depth, len(parts)) if is_partition(parts[at])), len(parts))
            folder = "/".join(parts[:first])
        folders.add(folder)
    return _relative((file.url for file in roots), list(folders))


def _told_apart(names: Sequence[str]) -> list[str]:
    """Two stores, or two queries of one URL, can have one path; an export needs a name for each."""
    folders = {name[:at] for name in names if "/" in name for at, mark in enumerate(name) if mark == "/"}
    given, taken, distinct = set(names), folders, []
    for name in names:
        if name in taken:
            folder, base = posixpath.split(name)
            others = (posixpath.join(folder, f"{number}-{base}") for number in count(2))
            name = next(other for other in others if other not in taken and other not in given)
        taken.add(name)
        distinct.append(name)
    return distinct


def _once(files: Iterable[File]) -> list[File]:
    """Each file under one of its names: its own rather than a link's."""
    names: dict[Hashable, list[File]] = {}
    for file in sorted(files, key=lambda file: file.url):
        names.setdefault(file.identity, []).append(file)
    chosen = (
        min(same, key=lambda file: os.path.realpath(file.url) != file.url) if same[1:] else same[0]
        for same in names.values()
    )
    return sorted(chosen, key=lambda file: file.url)


def _matched(locations: Sequence[str], files: Sequence[File]) -> set[Hashable]:
    """The identities of the files at `locations`. A store that holds none of `files` is not asked."""
    schemes = {"file", *(file.url.partition("://")[0] for file in files if "://" in file.url)}
    datasets = {file.url.dataset for file in files if isinstance(file.url, HubFile)}

    def is_near(location: str) -> bool:
        if is_hub_dataset(location):
            return hub.Address.of(location).name in datasets
        return "://" not in location or location.partition("://")[0] in schemes

    return {file.identity for location in filter(is_near, locations) for file in expand(location).files}


def _by_lines(file: File, reading: ReaderSettings) -> bool:
    """The Hub takes each line of a text file for a record."""
    return reading.lines or isinstance(file.url, HubFile)


def _shards(named: Sequence[tuple[File, str]], reading: ReaderSettings) -> list[Shard]:
    shards, texts = [], []
    for file, name in named:
        shard = Shard((file.url,), (name,), file.kind, file.size)
        if FORMATS[file.kind] is delimited.read:
            shards.append(replace(shard, columns=reading.columns, quoted=reading.quoted))
        elif not is_plain(file):
            shards.append(shard)
        elif _by_lines(file, reading):
            shards.append(replace(shard, kind=plain.LINES_KIND))
        else:
            texts.append((file, name))
    for start in range(0, len(texts), TEXT_FILES_PER_SHARD):
        group, names = zip(*texts[start : start + TEXT_FILES_PER_SHARD], strict=True)
        shards.append(Shard(tuple(file.url for file in group), names, ".txt", sum(file.size for file in group)))
    return shards


def _notes(files: Sequence[File], reading: ReaderSettings) -> tuple[str, ...]:
    texts = [file for file in files if is_plain(file) and file.kind != ".md" and not _by_lines(file, reading)]
    if not plain.look_like_lines([file.url for file in texts], sum(file.size for file in texts)):
        return ()
    return (f"Each text file is read as one document, though it has many lines. {plain.LINES_ADVICE}.",)


def list_shards(reading: ReaderSettings, leave_out: Sequence[str] = ()) -> Listing:
    """Shards in name order, not yet fingerprinted. Files that the locations `leave_out` match are passed over."""
    roots: dict[File, str] = {}
    reasons: dict[str, str] = {}
    for location in dict.fromkeys(reading.path):
        data, passed_over = _files_at(location, found := expand(location), reading)
        roots |= dict.fromkeys(data, found.root)
        reasons |= passed_over
    files = _once(roots)
    # Names come before evaluation sets go, so that adding one renames nothing.
    paths = _names({file: roots[file] for file in files})
    names = _told_apart(list(paths.values()))
    held = _matched(leave_out, files)
    named = [pair for pair in zip(files, names, strict=True) if pair[0].identity not in held]
    if not named:
        raise InputError(f"all of {', '.join(reading.path)} is an evaluation set; name other files under `eval`")
    reasons |= {
        file.url: EVALUATION if file.identity in held else "another name of a file that is read" for file in roots
    }
    for file, _ in named:
        del reasons[file.url]
    within = _relative(reasons, [_path(root) for root in set(roots.values())])
    return Listing(
        tuple(_shards(named, reading)),
        dict(sorted((within[url], reason) for url, reason in reasons.items())),
        _notes([file for file, _ in named], reading),
    )


def fingerprinted(listing: Listing, cache: Path, workers: Workers) -> Listing:
    urls = [url for shard in listing.shards for url in shard.urls]
    try:
        prints = fingerprints(urls, cache, workers)
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"cannot read a file of the corpus: {error}") from None

    def mark(shard: Shard) -> str:
        # A text file's name is part of its record; of another file's name, only the partition is.
        names = shard.names if shard.kind in (".txt", plain.LINES_KIND) else ()
        content = digest(shard.kind, names, [prints[url] for url in shard.urls])
        content = digest(content, shard.row_groups) if shard.row_groups else content
        content = digest(content, shard.source) if shard.source else content
        partitions = list(filter(None, map(partition_of, shard.names)))
        as_it_is = not partitions and shard.columns is None and shard.quoted is None
        return content if as_it_is else digest(content, partitions, shard.columns, shard.quoted)

    return replace(listing, shards=tuple(replace(shard, fingerprint=mark(shard)) for shard in listing.shards))
