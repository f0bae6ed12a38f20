"""An export's folder: resumable, and never a place where someone else's file is overwritten."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from keepline.errors import InputError, redact
from keepline.files import move, read_json, remote, remove, staged_folder, to_path, write_json
from keepline.filtering.tables.shard_table import ShardTable
from keepline.filtering.writers.blend import BLEND, blend_of
from keepline.filtering.writers.tiering import (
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
from keepline.filtering.writers.token_files import TokenFormat
from keepline.workers import Workers

MANIFEST, KEEP_LIST, MARK = "manifest.json", "keep_ids.txt", f"{WORK}/export.json"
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


class Mark(NamedTuple):
    """Whose export a folder holds. `key` changes with anything that changes its files."""

    study: str
    key: str
    arm: str
    ids_only: bool


def _mark_in(folder: Path) -> Mark | None:
    """Format 1 of a study left only the key."""
    if not (file := folder / MARK).exists():
        return None
    return Mark(*stored) if isinstance(stored := read_json(file), list) else Mark("", stored, "", False)


def name_owner(folder: Path, study: str) -> None:
    """Give an export that names no study to this one."""
    if (mark := _mark_in(folder)) and not mark.study:
        manifest: Any = read_json(folder / MANIFEST) if (folder / MANIFEST).exists() else {"arm": "", "files": {}}
        write_json(folder / MARK, Mark(study, mark.key, manifest["arm"], list(manifest["files"]) == [KEEP_LIST]))


def check_folder(folder: Path, study: str, ids_only: bool) -> Mark | None:
    """Refuse a folder unless it is empty or holds an export of this study, whose mark is returned."""
    elsewhere = "set export.path to another folder"
    for parent in (folder if remote(folder) else folder.resolve()).parents:
        if (parent / MARK).exists():
            raise InputError(f"{folder} lies within the export in {parent}; {elsewhere}")
    if not (mark := _mark_in(folder)):
        if folder.exists() and (not folder.is_dir() or any(path.name != WORK for path in folder.iterdir())):
            raise InputError(f"{folder} holds files that keepline did not write; move them, or {elsewhere}")
    elif mark.study != study:
        whose = "another study" if mark.study else "keepline 0.4 or earlier, which may be another study's"
        raise InputError(f"{folder} holds an export of {whose}; delete it, or {elsewhere}")
    elif ids_only and not mark.ids_only:
        raise InputError(f"{folder} holds tiers, which a keep-list alone would replace; delete it, or {elsewhere}")
    return mark


def claim_folder(folder: Path, mark: Mark, workers: Workers) -> str | None:
    """Take an empty folder, go on in one of this same export, or clear an earlier one and return its arm."""
    earlier = check_folder(folder, mark.study, mark.ids_only)
    if earlier and earlier != mark:
        receipts = list((folder / WORK / "receipts").glob("*.json"))
        list(workers.map(partial(_check_unchanged, folder), receipts))
        # The manifest goes first, so that what is left never looks whole.
        for receipt in sorted(receipts, key=lambda receipt: receipt.stem != str(WHOLE)):
            _withdraw(folder, receipt)
        for part in ("receipts", "pending"):
            remove(folder / WORK / part)
    write_json(folder / MARK, mark)
    return earlier.arm if earlier and earlier != mark else None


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


def _tier_and_place(job: Tiering, task: tuple[int, ShardTable]) -> None:
    if not _place(job.folder, task[0]):
        tier_shard(job, task)
        _place(job.folder, task[0])


def _write_blend(job: Tiering, layout: TokenFormat, files: Mapping[str, Entry], folder: Path) -> None:
    if job.blend:
        sizes = {
            name: entry["bytes"] // layout.dtype.itemsize
            for name, entry in files.items()
            if name.endswith(layout.suffix)
        }
        write_json(folder / BLEND, blend := blend_of(job.blend, sizes))
        for name, text in layout.for_trainer(blend, sizes, redact(str(job.folder))).items():
            (folder / name).write_text(text, encoding="utf-8")


def _finish(job: Tiering, about: Mapping[str, Any], shards: int) -> dict[str, Any]:
    tiers: dict[str, dict[str, int]] = {"kept": {"records": 0, "tokens": 0}}
    files: dict[str, Entry] = {}
    remove(pending := pending_folder(job.folder, WHOLE))
    with staged_folder(pending) as scratch:
        with (scratch / KEEP_LIST).open("wb") as keep_list:
            for index in range(shards):
                receipt = read_receipt(job.folder, index) or {}
                for name, counts in receipt["tiers"].items():
                    tiers[name] = {what: tiers.get(name, {}).get(what, 0) + count for what, count in counts.items()}
                files |= {name: entry for name, entry in receipt["files"].items() if not name.startswith(WORK)}
                with (job.folder / ID_PARTS / str(index)).open("rb") as part:
                    shutil.copyfileobj(part, keep_list)
        if job.tokens:
            (scratch / "tokenizer.json").write_bytes(to_path(job.tokens.tokenizer).read_bytes())
            _write_blend(job, job.tokens.layout, files, scratch)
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
    job: Tiering, shard_tables: Sequence[ShardTable], about: Mapping[str, Any], workers: Workers
) -> dict[str, Any]:
    """Export every shard that is not there yet, and return the manifest, which is written last."""
    tasks = sorted(enumerate(shard_tables), key=lambda task: -task[1].shard.size)
    list(workers.scan(partial(_tier_and_place, job), tasks, sum(table.shard.size for table in shard_tables)))
    # The keep-list has a line for each document, so a worker puts it together.
    (manifest,) = workers.map(partial(_finish, job, about), [len(shard_tables)])
    return manifest
