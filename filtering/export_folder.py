"""An export's folder: resumable, and never a place where someone else's file is overwritten."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from keepline.filtering.errors import InputError
from keepline.filtering.store import filling, move, place, read_json, remote, remove, write_json
from keepline.filtering.tiering import (
    ID_PARTS,
    WORK,
    Tiering,
    checksum,
    entries_in,
    entry_of,
    pending_folder,
    read_receipt,
    receipt_file,
    tier_shard,
)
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


def _files_on(folder: Path, receipt: Path) -> dict[Path, Entry]:
    return {folder / name: entry for name, entry in read_json(receipt)["files"].items() if (folder / name).exists()}


def _check_unchanged(folder: Path, receipt: Path) -> None:
    for path, entry in _files_on(folder, receipt).items():
        if not _is_ours(path, entry):
            raise _refuse(path)


def _withdraw(folder: Path, receipt: Path) -> None:
    for path in _files_on(folder, receipt):
        path.unlink()
        for parent in () if remote(folder) else path.relative_to(folder).parents[:-1]:
            with suppress(OSError):
                (folder / parent).rmdir()


def _claim(folder: Path, key: str, workers: Workers) -> None:
    """Take an empty folder, go on in one of this same export, or clear one of an earlier export of ours."""
    mark = folder / WORK / "export.json"
    if not mark.exists():
        if folder.exists() and (not folder.is_dir() or any(path.name != WORK for path in folder.iterdir())):
            raise InputError(f"{folder} holds files that keepline did not write; move them, or set export.path")
    elif read_json(mark) != key:
        receipts = list((folder / WORK / "receipts").glob("*.json"))
        list(workers.map(partial(_check_unchanged, folder), receipts))
        # The manifest goes first, so that what is left never looks whole.
        for receipt in sorted(receipts, key=lambda receipt: receipt.stem != str(WHOLE)):
            _withdraw(folder, receipt)
        for part in ("receipts", "pending"):
            remove(folder / WORK / part)
    write_json(mark, key)


def _place(folder: Path, index: int) -> bool:
    """Move a shard's pending files into their tiers. False if the shard has yet to be written."""
    receipt, pending = read_receipt(folder, index), pending_folder(folder, index)
    complete = receipt is not None
    for name, entry in (receipt or {}).get("files", {}).items():
        target = folder / name
        if (pending / name).exists():
            if target.exists() and not _is_ours(target, entry):
                raise _refuse(target)
            move(pending / name, target)
        elif not target.exists():
            complete = False
        elif not _is_ours(target, entry):
            raise _refuse(target)
    remove(pending)
    return complete


def _tier_and_place(job: Tiering, task: tuple[int, View]) -> None:
    if not _place(job.folder, task[0]):
        tier_shard(job, task)
        _place(job.folder, task[0])


def _finish(job: Tiering, about: Mapping[str, Any], shards: int) -> dict[str, Any]:
    tiers: dict[str, dict[str, int]] = {"kept": {"records": 0, "tokens": 0}}
    files: dict[str, Entry] = {}
    remove(pending := pending_folder(job.folder, WHOLE))
    with filling(pending) as scratch:
        with (scratch / KEEP_LIST).open("wb") as keep_list:
            for index in range(shards):
                receipt = read_receipt(job.folder, index) or {}
                for name, counts in receipt["tiers"].items():
                    tiers[name] = {what: tiers.get(name, {}).get(what, 0) + count for what, count in counts.items()}
                files |= {name: entry for name, entry in receipt["files"].items() if not name.startswith(WORK)}
                with (job.folder / ID_PARTS / str(index)).open("rb") as part:
                    shutil.copyfileobj(part, keep_list)
        if job.tokens:
            (scratch / "tokenizer.json").write_bytes(place(job.tokens.tokenizer).read_bytes())
        whole = entries_in(scratch)
        manifest = {
            **about,
            "records": sum(tier["records"] for tier in tiers.values()),
            "tiers": {name: tiers[name] for name in job.names if name in tiers},
            "files": files | whole,
        }
        write_json(scratch / MANIFEST, manifest)
        whole[MANIFEST] = entry_of(scratch / MANIFEST)
    write_json(receipt_file(job.folder, WHOLE), {"files": whole})
    _place(job.folder, WHOLE)
    return manifest


def write_export(
    job: Tiering, views: Sequence[View], key: str, about: Mapping[str, Any], workers: Workers
) -> dict[str, Any]:
    """Export every shard that is not there yet, and return the manifest, which is written last."""
    _claim(job.folder, key, workers)
    tasks = sorted(enumerate(views), key=lambda task: -task[1].shard.size)
    list(workers.scan(partial(_tier_and_place, job), tasks, sum(view.shard.size for view in views)))
    # The keep-list has a line for each document, so a worker puts it together.
    (manifest,) = workers.map(partial(_finish, job, about), [len(views)])
    return manifest
