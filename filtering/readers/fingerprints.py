"""What tells one content of an input file from another: its store's mark, or a hash of its bytes."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any

import xxhash

from keepline.errors import Damaged
from keepline.files import digest, filesystem_of, read_json, write_json
from keepline.filtering.hub.hub_files import HubFile
from keepline.workers import Workers

# A file changed again within one tick of the file system's clock would keep its timestamps.
SETTLED_SECONDS = 2.0
TASKS_PER_SLOT = 8
# As fsspec reports them for Google Cloud Storage; S3, Azure and HTTP; and the Hugging Face Hub.
CONTENT_MARKS = ("md5hash", "etag", "content-md5", "digest", "blob_id")


def _open(url: str) -> IO[bytes]:
    if "://" not in url:
        return open(url, "rb")
    filesystem, path = filesystem_of(url)
    # As one stream, since a web server need not serve ranges.
    return filesystem.open(path, "rb", block_size=0 if url.startswith("http") else None)


def _hash_files(paths: Sequence[str]) -> dict[str, str]:
    hashes = {}
    for path in paths:
        content = xxhash.xxh3_128()
        with _open(path) as file:
            while chunk := file.read(1 << 20):
                content.update(chunk)
        hashes[path] = content.hexdigest()
    return hashes


def _remote_info(url: str) -> tuple[str, dict[str, Any]]:
    filesystem, path = filesystem_of(url)
    return path, {key.lower(): value for key, value in filesystem.info(path).items()}


def fingerprints(urls: Sequence[str], cache: Path, workers: Workers) -> dict[str, str]:
    """A file with no mark is hashed again when its timestamps change, or every time if its store keeps none."""
    found: dict[str, str] = {}
    stamps: dict[str, tuple[str, float]] = {}
    for url in urls:
        if isinstance(url, HubFile):
            found[url] = url.content
            continue
        if "://" not in url:
            one = os.stat(url)
            stamps[url] = digest(url, one.st_size, one.st_ino, one.st_mtime_ns, one.st_ctime_ns), one.st_ctime
            continue
        path, info = _remote_info(url)
        if mark := next(filter(None, map(info.get, CONTENT_MARKS)), None):
            found[url] = digest(path, info["size"], str(mark).strip('"'))
        elif isinstance(changed := info.get("mtime"), int | float | datetime):
            seconds = changed.timestamp() if isinstance(changed, datetime) else changed
            stamps[url] = digest(url, info["size"], seconds, str(info.get("created"))), seconds
    file, known = cache / "fingerprints.json", dict[str, str]()
    with suppress(FileNotFoundError, Damaged):
        known = read_json(file)
    found |= {url: known[stamp] for url, (stamp, _) in stamps.items() if stamp in known}
    if unknown := [url for url in urls if url not in found]:
        settled = [url for url in unknown if url in stamps and time.time() - stamps[url][1] > SETTLED_SECONDS]
        tasks = min(len(unknown), TASKS_PER_SLOT * workers.slots)
        for hashes in workers.map(_hash_files, [unknown[start::tasks] for start in range(tasks)]):
            found |= hashes
        if settled:
            write_json(file, known | {stamps[url][0]: found[url] for url in settled})
    return found
