"""From the paths that a user names to a list of shards, with the files that were passed over."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from glob import glob, has_magic
from pathlib import Path
from typing import NamedTuple

from keepline.errors import InputError, redact
from keepline.filtering.fingerprints import fingerprints
from keepline.filtering.formats import FORMATS, hub, plain
from keepline.filtering.formats.base import Shard, open_bytes, split_name
from keepline.filtering.settings import Reading, is_hub_dataset
from keepline.filtering.store import digest, filesystem_of
from keepline.filtering.workers import Workers

TEXT_FILES_PER_SHARD = 1000
STUDY_MARK = "study.json"
RAW_HTML = (".warc", ".arc", ".html", ".htm")
_NOT_DATA = re.compile(
    r"(^|/)[._]|(^|/)(readme|license|licence|notice)(\.\w+)?$|(^|/)(state|study|dataset_infos?|dataset_dict)\.json$",
    re.I,
)


class File(NamedTuple):
    url: str
    size: int

    @property
    def kind(self) -> str:
        return split_name(self.url)[0]

    @property
    def is_plain(self) -> bool:
        return FORMATS.get(self.kind) is plain.read


@dataclass(frozen=True)
class Listing:
    shards: tuple[Shard, ...]
    strays: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)


def _walk(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    return [os.path.join(folder, name) for folder, _, names in os.walk(path, followlinks=True) for name in names]


def _expand(location: str) -> tuple[list[File], bool]:
    """The files at a location, and whether it names a single one."""
    if "://" not in location:
        matches = [location] if os.path.exists(location) else glob(location, recursive=True)
        paths = {path for match in matches for path in _walk(match)}
        return [File(path, os.path.getsize(path)) for path in paths], os.path.isfile(location)
    filesystem, path = filesystem_of(location)
    filesystem.invalidate_cache()  # a listing from earlier in this process would hide a changed file
    if filesystem.isfile(path):
        return [File(location, filesystem.size(path) or 1)], True
    found = filesystem.glob(path, detail=True) if has_magic(path) else filesystem.find(path, detail=True)
    # Some file systems drop the host from their paths; it has to be put back.
    prefix = location[: location.rfind(path)] if path in location else ""
    files = [(name, info["size"]) for name, info in found.items() if info["type"] == "file"]
    return [File(prefix + name if prefix else filesystem.unstrip_protocol(name), size) for name, size in files], False


def _is_sidecar(file: File, main_kind: str, text_field: str) -> bool:
    """A table of statistics or a manifest, left beside the shards."""
    if file.kind not in (".json", ".csv", ".tsv") or file.kind == main_kind or split_name(file.url)[1]:
        return False
    with open_bytes(file.url) as content:
        start = content.read(1 << 16).lower()
    field = re.escape(text_field.rpartition(".")[2].lower().encode())
    return not re.search(rb'"%s"\s*:' % field if file.kind == ".json" else rb"\b%s\b" % field, start)


def _data_files(files: list[File], location: str, text_field: str) -> list[File]:
    """Leave out what a folder holds besides its documents."""
    root = re.split(r"[^/]*[*?\[]", location)[0] if not os.path.isdir(location) else location
    urls = {file.url for file in files}
    below = {str(folder) for parent in set(map(os.path.dirname, urls)) for folder in Path(parent, "_").parents}
    skipped = [f"{folder}/" for folder in below if len(folder) > len(root) and Path(folder, STUDY_MARK).exists()]
    # Dolma's side files, and the held-out splits of a saved DatasetDict.
    skipped += {url.partition("/documents/")[0] + "/attributes/" for url in urls if "/documents/" in url}
    for url in urls:
        if url.endswith("/dataset_dict.json"):
            skipped += [f"{posixpath.dirname(url)}/{split}/" for split in ("validation", "valid", "dev", "test")]
    prefixes = tuple(skipped)
    data = [
        file
        for file in files
        if file.kind in FORMATS
        and not _NOT_DATA.search(file.url.removeprefix(root))
        and not file.url.startswith(prefixes)
    ]
    if not data:
        return []
    sizes: dict[str, int] = {}
    for file in data:
        sizes[file.kind] = sizes.get(file.kind, 0) + file.size
    main_kind = max(sizes, key=lambda kind: sizes[kind])
    data = [file for file in data if not _is_sidecar(file, main_kind, text_field)]
    return data if FORMATS[main_kind] is plain.read else [file for file in data if not file.is_plain]


def _files_at(location: str, text_field: str) -> tuple[list[File], list[File]]:
    try:
        files, single = _expand(location)
    except Exception as error:  # each fsspec backend has errors of its own
        raise InputError(f"cannot list {location}: {error}") from None
    if not files:
        raise InputError(
            f"no file at {location}. Relative paths start at the config file; a Hugging Face dataset is hf:owner/name"
        )
    data = [file for file in files if file.kind in FORMATS] if single else _data_files(files, location, text_field)
    if not data and any(file.kind in RAW_HTML for file in files):
        raise InputError(f"{location} holds raw HTML. Extract its text first, for example with trafilatura")
    if not data:
        known = ", ".join(kind for kind in FORMATS if kind != hub.KIND)
        raise InputError(f"{location} holds no file of a known format; names must end in one of {known}")
    studies = tuple(file.url.removesuffix(STUDY_MARK) for file in files if file.url.endswith(f"/{STUDY_MARK}"))
    return data, sorted(file for file in set(files) - set(data) if not file.url.startswith(studies))


def _names(urls: Sequence[str]) -> list[str]:
    """Each file's path below the deepest folder that all share."""
    paths = [redact(url).rpartition("://")[2].removesuffix("?***").lstrip("/") for url in urls]
    root = posixpath.commonpath([posixpath.dirname(path) for path in paths])
    return [posixpath.normpath(path).removeprefix(root).lstrip("/") for path in paths]


def list_shards(reading: Reading) -> Listing:
    """Shards in name order, not yet fingerprinted. A file that is named twice is read once."""
    shards: list[Shard] = []
    found: set[File] = set()
    strays: set[File] = set()
    for location in dict.fromkeys(reading.path):
        if is_hub_dataset(location):
            shards += hub.list_shards(location)
        else:
            data, passed_over = _files_at(location, reading.text_field)
            found.update(data)
            strays.update(passed_over)
    files = sorted(found)
    named = list(zip(files, _names([file.url for file in files]), strict=True)) if files else []
    shards += [Shard((file.url,), (name,), file.kind, file.size) for file, name in named if not file.is_plain]
    texts = [(file, name) for file, name in named if file.is_plain]
    for start in range(0, len(texts), TEXT_FILES_PER_SHARD):
        group, names = zip(*texts[start : start + TEXT_FILES_PER_SHARD], strict=True)
        shards.append(Shard(tuple(file.url for file in group), names, ".txt", sum(file.size for file in group)))
    return Listing(tuple(shards), tuple(posixpath.basename(file.url) for file in sorted(strays - found)))


def fingerprinted(listing: Listing, cache: Path, workers: Workers) -> Listing:
    urls = [url for shard in listing.shards if not shard.fingerprint for url in shard.urls]
    try:
        prints = fingerprints(urls, cache, workers)
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"cannot read a file of the corpus: {error}") from None

    def mark(shard: Shard) -> str:
        # A text file's name is part of its record; another file's is not.
        return digest(shard.kind, shard.names if shard.kind == ".txt" else (), [prints[url] for url in shard.urls])

    marked = (shard if shard.fingerprint else replace(shard, fingerprint=mark(shard)) for shard in listing.shards)
    return replace(listing, shards=tuple(marked))
