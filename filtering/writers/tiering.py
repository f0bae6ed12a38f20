"""Sort one shard's records into tiers. Every record goes to exactly one, and none is deleted."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from keepline.errors import InputError
from keepline.files import read_json, remove, staged_folder, write_json
from keepline.filtering.formats.base import Block, Wanted
from keepline.filtering.readers.documents import Batch, batch_of, read_blocks
from keepline.filtering.tables.shard_table import ShardTable, TableColumns
from keepline.filtering.writers.blend import BlendPart
from keepline.filtering.writers.keep_list import id_lines
from keepline.filtering.writers.staging import texts_after_dedup
from keepline.filtering.writers.tier_files import TierFiles
from keepline.filtering.writers.token_files import Tokens
from keepline.rules import Cut, Portion, Rule, Tier

# Receipts and half-written files live here. Loaders skip a folder whose name starts with a dot.
WORK = ".keepline"
ID_PARTS = f"{WORK}/ids"


@dataclass(frozen=True)
class Tiering:
    """`lower` are looser cuts, strictest first, that split what `rule` drops into tiers of their own.

    `tokenised` has a folder of token files for each portion of the plan, and `blend` says how to draw from them.
    """

    rule: Rule
    lower: tuple[Cut, ...]
    tokens: Tokens | None
    ids_only: bool
    folder: Path
    tokenised: Mapping[str, Portion]
    blend: Sequence[BlendPart]

    @property
    def names(self) -> list[str]:
        return [
            *(tier.name.lower() for tier in Tier),
            "overlap_lower",
            *(f"lower_{n}" for n in range(1, len(self.lower) + 1)),
            "rewrites_unused",
            "rewrites_used",
        ]

    def of(self, table: ShardTable) -> Tiering:
        """Rewrites are sorted by a rule of their own."""
        rules = (one.rule for one in self.tokenised.values() if one.rewritten and table.rewritten)
        return replace(self, rule=next(rules, self.rule))

    def assign(self, columns: TableColumns) -> np.ndarray:
        """An index into `names` for each record. `overlap` holds just what would have been kept."""
        if columns.table.rewritten:
            return len(self.names) - 2 + np.any([columns.holds(one) for one in self.tokenised.values()], axis=0)
        base = columns.tiers(self.rule)
        tiers = base.astype(np.int16)
        for rank, cut in reversed(list(enumerate(self.lower, 1))):
            tiers[(base == Tier.LOWER) & (columns.apply(cut) == Tier.KEPT)] = len(Tier) + rank
        tiers[columns.overlapping & (base <= Tier.DUPLICATES)] = len(Tier)
        tiers[columns.overlapping & (base == Tier.KEPT)] = Tier.OVERLAP
        return tiers


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _excision_lines(batch: Batch, columns: TableColumns, rule: Rule, indices: list[int]) -> bytes:
    lines = []
    for at, ranges in zip(indices, columns.excisions_in(rule, [batch.start + at for at in indices]), strict=True):
        encoded, place = batch.encoded[at], batch.block.places[at]
        excisions = [{"start": start, "end": end, "text": encoded[start:end].decode()} for start, end in ranges]
        lines.append(json.dumps({"file": batch.shard.name, batch.block.unit: place, "cuts": excisions}) + "\n")
    return "".join(lines).encode()


def _blocks(table: ShardTable, rows: int, copied: bool) -> Iterator[tuple[int, Block]]:
    """A table with another number of rows than its shard would put records in the wrong tier, or in none."""
    read = 0
    for start, block in read_blocks(table.shard, Wanted(table.reading.text_field, (table.reading.id_field,), copied)):
        if (read := start + len(block)) <= rows:
            yield start, block
    if read != rows:
        raise InputError(
            f"{table.shard.name} has {read:,} records, but had {rows:,} when it was scored; use a new `out`"
        )


def _write(
    job: Tiering, index: int, table: ShardTable, columns: TableColumns, tiers: np.ndarray, files: TierFiles
) -> None:
    names, stem, tokens = job.names, table.shard.name, job.tokens
    masks = {folder: columns.holds(portion) for folder, portion in job.tokenised.items() if tokens}
    lengths: dict[str, list[np.ndarray]] = {}
    edits = np.zeros(len(tiers), bool)
    edits[columns.excisions(job.rule)["row"]] = True
    edits &= columns.tiers(job.rule) < Tier.DUPLICATES
    ids = files.file(f"{ID_PARTS}/{index}")
    for start, block in _blocks(table, len(tiers), not job.ids_only):
        here = tiers[start : start + len(block)]
        kept = np.flatnonzero(here == Tier.KEPT).tolist()
        ids.write(id_lines(table.shard, block, kept, table.reading.id_field))
        if job.ids_only:
            continue
        edited: dict[int, str] = {}
        if (excised := np.flatnonzero(edits[start : start + len(block)]).tolist()) or job.tokens:
            batch = batch_of(table.shard, start, block, table.reading)
            edited = dict(zip(excised, texts_after_dedup(batch, excised, columns, job.rule), strict=True))
        if excised:
            files.file(f"cuts/{stem}.jsonl").write(_excision_lines(batch, columns, job.rule, excised))
        ranges = dict(zip(excised, columns.excisions_in(job.rule, [start + at for at in excised]), strict=True))
        files.write(block, {names[tier]: np.flatnonzero(here == tier).tolist() for tier in np.unique(here)}, ranges)
        here_masks = {folder: mask[start : start + len(block)] for folder, mask in masks.items()}
        if tokens and len(drawn := np.flatnonzero(np.any(list(here_masks.values()), axis=0))):
            encoded, counts = tokens.encode([edited.get(at, batch.texts[at]) for at in drawn.tolist()])
            for folder, own in ((folder, mask[drawn]) for folder, mask in here_masks.items() if mask.any()):
                name = f"{folder}/{tokens.layout.stem(index, stem)}"
                files.file(name + tokens.layout.suffix).write(encoded[np.repeat(own, counts)].tobytes())
                lengths.setdefault(name, []).append(counts[own])
    for name, parts in lengths.items():
        assert tokens
        for suffix, content in tokens.layout.beside(np.concatenate(parts), tokens.hub_name or str(job.folder)).items():
            files.file(name + suffix).write(content)


def receipt_file(folder: Path, index: int) -> Path:
    return folder / WORK / "receipts" / f"{index}.json"


def pending_folder(folder: Path, index: int) -> Path:
    return folder / WORK / "pending" / str(index)


def entry_of(file: Path) -> dict[str, Any]:
    """What a receipt and the manifest say of a file."""
    return {"bytes": file.stat().st_size, "sha256": checksum(file)}


def entries_in(folder: Path) -> dict[str, dict[str, Any]]:
    return {file.relative_to(folder).as_posix(): entry_of(file) for file in sorted(folder.rglob("*")) if file.is_file()}


def tier_shard(job: Tiering, task: tuple[int, ShardTable]) -> None:
    """Write a shard's files aside, then the receipt by which they are moved to their tiers."""
    index, table = task
    job = job.of(table)
    remove(pending := pending_folder(job.folder, index))
    columns = TableColumns(table)
    tiers = job.assign(columns)
    with staged_folder(pending) as scratch:
        with TierFiles(scratch, table.shard, table.reading.text_field) as files:
            _write(job, index, table, columns, tiers, files)
        written = entries_in(scratch)
    tokens = columns.tokens(job.rule)
    counts: dict[str, Any] = {
        job.names[tier]: {
            "records": int((tiers == tier).sum()),
            "tokens": int(tokens[tiers == tier].sum(dtype=np.int64)),
        }
        for tier in np.unique(tiers).tolist()
    }
    write_json(receipt_file(job.folder, index), {"tiers": counts, "files": written})


def read_receipt(folder: Path, index: int) -> dict[str, Any] | None:
    path = receipt_file(folder, index)
    return dict(read_json(path)) if path.exists() else None
