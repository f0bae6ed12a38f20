"""Content hashes of input files, recomputed only when a file's size, inode or timestamps change."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

import xxhash

from keepline.filtering.store import digest, filesystem_of, read_json, write_json
from keepline.filtering.workers import Workers

# A file changed again within one tick of the file system's clock would keep its timestamps.
SETTLED_SECONDS = 2.0
TASKS_PER_SLOT = 8


def _hash_files(paths: Sequence[str]) -> dict[str, str]:
    hashes = {}
    for path in paths:
        content = xxhash.xxh3_128()
        with open(path, "rb") as file:
            while chunk := file.read(1 << 20):
                content.update(chunk)
        hashes[path] = content.hexdigest()
    return hashes


def _version(url: str) -> str:
    """A remote file is not downloaded: its store's own version mark, such as an ETag, stands in."""
    filesystem, path = filesystem_of(url)
    return digest(path, filesystem.ukey(path))


def fingerprints(urls: Sequence[str], cache: Path, workers: Workers) -> dict[str, str]:
    file = cache / "fingerprints.json"
    known: dict[str, str] = read_json(file) if file.exists() else {}
    stats = {url: os.stat(url) for url in urls if "://" not in url}
    marks = {url: digest(url, one.st_size, one.st_ino, one.st_mtime_ns, one.st_ctime_ns) for url, one in stats.items()}
    found = {url: known[mark] for url, mark in marks.items() if mark in known}
    if unknown := [url for url in marks if url not in found]:
        settled = [url for url in unknown if time.time() - stats[url].st_ctime > SETTLED_SECONDS]
        tasks = min(len(unknown), TASKS_PER_SLOT * workers.slots)
        for hashes in workers.map(_hash_files, [unknown[start::tasks] for start in range(tasks)]):
            found |= hashes
        if settled:
            write_json(file, known | {marks[url]: found[url] for url in settled})
    return found | {url: _version(url) for url in urls if url not in stats}
