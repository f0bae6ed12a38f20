"""An export's folder: resumable, and never a place where someone else's file is overwritten."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from keepline.filtering.errors import InputError
from keepline.filtering.store import atomic_file, read_json, write_json
from keepline.filtering.tiering import ID_PARTS, WORK, Tiering, checksum, file_entry, read_receipt, tier_shard
from keepline.filtering.views import View
from keepline.filtering.workers import Workers

MANIFEST, KEEP_LIST = "manifest.json", "keep_ids.txt"
# Files of the whole export, such as the manifest, are on the receipt with this number.
WHOLE = -1

Entry = Mapping[str, Any]


def _is_ours(path: Path, entry: Entry) -> bool:
    return path.is_file() and path.stat().st_size == entry["bytes"] and checksum(path) == entry["sha256"]


def _refuse(path: Path) -> InputError:
    return InputError(f"{path} is not as keepline wrote it, and would be overwritten; move it, or set export.path")


def _receipted(folder: Path) -> Iterator[tuple[Path, Entry]]:
    for receipt in (folder / WORK / "receipts").glob("*.json"):
        for name, entry in read_json(receipt)["files"].items():
            if (folder / name).exists():
                yield folder / name, entry


def _claim(folder: Path, key: str) -> None:
    """Take an empty folder, go on in one of this same export, or clear one of an earlier export of ours."""
    mark = folder / WORK / "export.json"
    if not mark.exists():
        if folder.exists() and (not folder.is_dir() or any(path.name != WORK for path in folder.iterdir())):
            raise InputError(f"{folder} holds files that keepline did not write; move them, or set export.path")
    elif read_json(mark) != key:
        earlier = list(_receipted(folder))
        for path, entry in earlier:
            if not _is_ours(path, entry):
                raise _refuse(path)
        for path, _ in earlier:
            path.unlink()
            for parent in path.relative_to(folder).parents[:-1]:
                with suppress(OSError):
                    (folder / parent).rmdir()
        for part in ("receipts", "pending"):
            shutil.rmtree(folder / WORK / part, ignore_errors=True)
    write_json(mark, key)


def _place(folder: Path, index: int) -> bool:
    """Move a shard's pending files into their tiers. False if the shard has yet to be written."""
    receipt, pending = read_receipt(folder, index), folder / WORK / "pending" / str(index)
    complete = receipt is not None
    for name, entry in (receipt or {}).get("files", {}).items():
        target = folder / name
        if (pending / name).exists():
            if target.exists() and not _is_ours(target, entry):
                raise _refuse(target)
            target.parent.mkdir(parents=True, exist_ok=True)
            (pending / name).replace(target)
        elif not target.exists():
            complete = False
        elif not _is_ours(target, entry):
            raise _refuse(target)
    shutil.rmtree(pending, ignore_errors=True)
    return complete


def _tier_and_place(job: Tiering, task: tuple[int, View]) -> None:
    if not _place(job.folder, task[0]):
        tier_shard(job, task)
        _place(job.folder, task[0])


def write_export(
    job: Tiering, views: Sequence[View], key: str, about: Mapping[str, Any], workers: Workers
) -> dict[str, Any]:
    """Export every shard that is not there yet, and return the manifest, which is written last."""
    folder = job.folder
    _claim(folder, key)
    tasks = sorted(enumerate(views), key=lambda task: -task[1].shard.size)
    list(workers.map(partial(_tier_and_place, job), tasks, sum(view.shard.size for view in views) + 1))

    tiers: dict[str, dict[str, int]] = {"kept": {"records": 0, "tokens": 0}}
    files: dict[str, Entry] = {}
    pending = folder / WORK / "pending" / str(WHOLE)
    with atomic_file(pending / KEEP_LIST) as keep_list:
        for index in range(len(views)):
            receipt = read_receipt(folder, index) or {}
            for name, counts in receipt["tiers"].items():
                tiers[name] = {what: tiers.get(name, {}).get(what, 0) + count for what, count in counts.items()}
            files |= {name: entry for name, entry in receipt["files"].items() if not name.startswith(WORK)}
            with (folder / ID_PARTS / str(index)).open("rb") as part:
                shutil.copyfileobj(part, keep_list)
    if job.tokens:
        shutil.copyfile(job.tokens.tokenizer, pending / "tokenizer.json")
    whole = {path.name: file_entry(path) for path in pending.iterdir() if path.name in (KEEP_LIST, "tokenizer.json")}
    ordered = {name: tiers[name] for name in job.names if name in tiers}
    manifest = {
        **about,
        "records": sum(tier["records"] for tier in tiers.values()),
        "tiers": ordered,
        "files": files | whole,
    }
    write_json(pending / MANIFEST, manifest)
    write_json(
        folder / WORK / "receipts" / f"{WHOLE}.json", {"files": whole | {MANIFEST: file_entry(pending / MANIFEST)}}
    )
    _place(folder, WHOLE)
    return manifest
