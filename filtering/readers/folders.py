"""Tell a folder's documents from what else the tools that wrote it left there."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from posixpath import basename, dirname, join

from keepline.filtering.formats import FORMATS, plain
from keepline.filtering.formats.base import CORRUPT, open_bytes, split_name
from keepline.filtering.readers.held_out import held_out
from keepline.filtering.readers.locations import DANGLING, File, Found, is_hidden
from keepline.filtering.readers.settings import ReaderSettings

STUDY_MARK = "study.json"
# What Dolma and RedPajama keep beside `documents`.
SIDE_FOLDERS = ("attributes", "quality_signals", "minhash", "duplicates")
_ABOUT = re.compile(
    r"(readme|license|licence|notice)(\.\w+)?|(state|study|dataset_infos?|dataset_dict)\.json"
    r"|(keep_ids|(md5|sha\d+|check)sums?)\.txt",
    re.I,
)
_CACHE = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")
TABLE_BYTES_SEEN, NOTE_BYTES_SEEN = 1 << 16, 1 << 24

# Files by their path below the folder.
Files = dict[str, File]


def is_plain(file: File) -> bool:
    return FORMATS.get(file.kind) is plain.read


def _start(url: str, size: int) -> bytes:
    with suppress(*CORRUPT), open_bytes(url) as content:
        return content.read(size)
    return b""


def _folders(path: str) -> Iterator[str]:
    """Those on a path, outermost first, each ending in /."""
    return (path[: match.end()] for match in re.finditer("/", path))


def _other_folders(files: Files, holds: Callable[[str], bool]) -> dict[str, str]:
    folders = {folder for path in files for folder in _folders(path)}
    beside = [folder.removesuffix("documents/") for folder in folders if basename(folder[:-1]) == "documents"]
    return (
        {f"{parent}{name}/": "side files of the documents" for parent in beside for name in SIDE_FOLDERS}
        | {folder: "hidden" for folder in folders if is_hidden(basename(folder[:-1]))}
        | {folder: "a keepline study" for folder in folders if holds(folder + STUDY_MARK)}
    )


def _not_data(path: str, file: File) -> str:
    if is_hidden(basename(path)):
        return "hidden"
    if _ABOUT.fullmatch(basename(path)):
        return "describes the data"
    if file.kind not in FORMATS:
        return file.fault or "not a known format"
    # A shard that is missing has to stop the command.
    return "" if file.fault == DANGLING else file.fault


def _caches(data: Files, root: str) -> dict[str, str]:
    """`datasets` leaves the result of each `map` beside the files that its state.json lists."""
    listed = {}
    for folder in {dirname(path) for path, file in data.items() if file.kind == ".arrow"}:
        with suppress(ValueError, KeyError, TypeError):
            state = json.loads(_start(root + join(folder, "state.json"), NOTE_BYTES_SEEN))
            listed[folder] = {entry["filename"] for entry in state["_data_files"]}
    return {
        path: "not among the saved dataset's files"
        for path in data
        if (
            basename(path) not in listed[dirname(path)] if dirname(path) in listed else _CACHE.fullmatch(basename(path))
        )
    }


def _side_tables(data: Files, reading: ReaderSettings) -> dict[str, str]:
    """Statistics and manifests: uncompressed tables of another format than most of the data, without the text."""
    sizes = Counter[str]()
    for file in data.values():
        sizes[file.kind] += file.size
    kinds = {".json", *(() if reading.columns else (".csv", ".tsv"))} - {kind for kind, _ in sizes.most_common(1)}
    field = re.escape(reading.text_field.rpartition(".")[2].lower().encode())

    def lacks_text(file: File) -> bool:
        start = _start(file.url, TABLE_BYTES_SEEN).lower()
        return not re.search(rb'"%s"\s*:' % field if file.kind == ".json" else rb"\b%s\b" % field, start)

    tables = (path for path, file in data.items() if file.kind in kinds and not split_name(path)[1] and not file.fault)
    return {path: f"a table without {reading.text_field!r}" for path in tables if lacks_text(data[path])}


def sort_out(found: Found, reading: ReaderSettings) -> tuple[list[File], dict[str, str]]:
    """The data files, and for each other file or whole folder, by its URL, why it is passed over."""
    if found.named:
        return [file for file in found.files if file.kind in FORMATS], {}
    files = {file.url.removeprefix(found.root): file for file in found.files}

    def holds(path: str) -> bool:
        """A glob does not match the files that say what a folder is."""
        return path in files or os.path.isfile(found.root + path)

    data: Files = {}
    folders, reasons = _other_folders(files, holds), {}
    for path, file in files.items():
        if folder := next((folder for folder in _folders(path) if folder in folders), None):
            reasons[folder] = folders[folder]
        elif reason := _not_data(path, file):
            reasons[path] = reason
        else:
            data[path] = file

    def pass_over(chosen: dict[str, str]) -> None:
        # Where the path leads to nothing else, these are what the user asked for.
        if len(chosen) < len(data):
            reasons.update(chosen)
            for path in chosen:
                del data[path]

    def text_of(path: str) -> str:
        return _start(found.root + path, NOTE_BYTES_SEEN).decode("utf-8-sig", "replace")

    pass_over(_caches(data, found.root))
    pass_over(_side_tables(data, reading))
    documents = {path for path, file in data.items() if is_plain(file) and not reading.lines}
    pass_over(held_out(data, documents, holds, text_of))
    return list(data.values()), {path if "://" in path else found.root + path: why for path, why in reasons.items()}
