"""Sort one shard's records into tiers. Every record goes to exactly one, and none is deleted."""

import hashlib
import json
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from keepline.filtering.documents import Batch, read_documents
from keepline.filtering.encoders import load_encoder
from keepline.filtering.fields import ABSENT, lookup
from keepline.filtering.rules import Cut, Rule, Tier
from keepline.filtering.staging import texts_after_dedup
from keepline.filtering.store import read_json, write_json
from keepline.filtering.tier_files import TierFiles
from keepline.filtering.token_files import TokenFormat
from keepline.filtering.views import Columns, View

# Receipts and half-written files live here. Loaders skip a folder whose name starts with a dot.
WORK = ".keepline"
ID_PARTS = f"{WORK}/ids"


@dataclass(frozen=True)
class Tokens:
    layout: TokenFormat
    tokenizer: str
    end_token: int


@dataclass(frozen=True)
class Tiering:
    """`lower` are looser cuts, strictest first, that split what `rule` drops into tiers of their own."""

    rule: Rule
    lower: tuple[Cut, ...]
    tokens: Tokens | None
    ids_only: bool
    folder: Path

    @property
    def names(self) -> list[str]:
        return [
            *(tier.name.lower() for tier in Tier),
            "overlap_lower",
            *(f"lower_{n}" for n in range(1, len(self.lower) + 1)),
        ]

    def assign(self, columns: Columns) -> np.ndarray:
        """An index into `names` for each record. `overlap` holds just what would have been kept."""
        base = columns.tiers(self.rule)
        tiers = base.astype(np.int16)
        for rank, cut in reversed(list(enumerate(self.lower, 1))):
            tiers[(base == Tier.LOWER) & (columns.apply(cut) == Tier.KEPT)] = len(Tier) + rank
        tiers[columns.overlapping & (base <= Tier.PREFILTERED)] = len(Tier)
        tiers[columns.overlapping & (base == Tier.KEPT)] = Tier.OVERLAP
        return tiers


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_entry(path: Path) -> dict[str, Any]:
    """What a receipt and the manifest say of a file."""
    return {"bytes": path.stat().st_size, "sha256": checksum(path)}


def _id_line(batch: Batch, at: int) -> bytes:
    """One id a line: bare where that is unambiguous, otherwise as JSON. A record without one is named by its place."""
    value = lookup(batch.records[at], batch.reading.id_field)
    text = f"{batch.shard.name}:{batch.block.places[at]}" if value is ABSENT or value is None else str(value)
    bare = text.isprintable() and text == text.strip() and not text.startswith('"') and text
    return f"{bare or json.dumps(text)}\n".encode()


def _cut_lines(batch: Batch, columns: Columns, indices: list[int]) -> bytes:
    lines = []
    for at in indices:
        encoded, place = batch.encoded[at], batch.block.places[at]
        cuts = [
            {"start": start, "end": end, "text": encoded[start:end].decode()}
            for start, end in columns.cuts_in(batch.start + at)
        ]
        lines.append(json.dumps({"file": batch.shard.name, batch.block.unit: place, "cuts": cuts}) + "\n")
    return "".join(lines).encode()


def _write(job: Tiering, index: int, view: View, columns: Columns, tiers: np.ndarray, files: TierFiles) -> None:
    names, stem, lengths = job.names, view.shard.name, []
    edits = np.zeros(len(tiers), bool)
    if job.rule.dedup == "substring":
        edits[columns.cuts["row"]] = True
        edits &= (tiers != Tier.DUPLICATES) & (tiers != Tier.UNUSABLE)
    ids = files.file(f"{ID_PARTS}/{index}")
    for batch in read_documents(view.shard, view.reading):
        groups = defaultdict(list)
        for at, tier in enumerate(tiers[batch.rows].tolist()):
            groups[tier].append(at)
        kept = groups.get(Tier.KEPT, [])
        ids.write(b"".join(_id_line(batch, at) for at in kept))
        if job.ids_only:
            continue
        cut = np.flatnonzero(edits[batch.rows]).tolist()
        edited = dict(zip(cut, texts_after_dedup(batch, cut, columns, job.rule.dedup), strict=True))
        if cut:
            files.file(f"cuts/{stem}.jsonl").write(_cut_lines(batch, columns, cut))
        for tier, indices in groups.items():
            files.write(names[tier], batch, indices, edited)
        if job.tokens and kept:
            tokens, counts = load_encoder(job.tokens.tokenizer).encode([edited.get(at, batch.texts[at]) for at in kept])
            ended = np.insert(tokens, np.cumsum(counts), job.tokens.end_token).astype(job.tokens.layout.dtype)
            files.file(f"tokens/{stem}.bin").write(ended.tobytes())
            lengths.append(counts + 1)
    if job.tokens and job.tokens.layout.has_index and lengths:
        job.tokens.layout.write_index(files.file(f"tokens/{stem}.idx"), np.concatenate(lengths))


def receipt_file(folder: Path, index: int) -> Path:
    return folder / WORK / "receipts" / f"{index}.json"


def tier_shard(job: Tiering, task: tuple[int, View]) -> None:
    """Write a shard's files aside, then its receipt. `place_files` moves them to their tiers."""
    index, view = task
    scratch = job.folder / WORK / "pending" / str(index)
    shutil.rmtree(scratch, ignore_errors=True)
    columns = Columns(view)
    tiers = job.assign(columns)
    with TierFiles(scratch) as files:
        _write(job, index, view, columns, tiers, files)
    tokens = columns.tokens(job.rule.dedup)
    counts: dict[str, Any] = {
        job.names[tier]: {
            "records": int((tiers == tier).sum()),
            "tokens": int(tokens[tiers == tier].sum(dtype=np.int64)),
        }
        for tier in np.unique(tiers).tolist()
    }
    written = {
        path.relative_to(scratch).as_posix(): file_entry(path) for path in sorted(scratch.rglob("*")) if path.is_file()
    }
    write_json(receipt_file(job.folder, index), {"tiers": counts, "files": written})


def read_receipt(folder: Path, index: int) -> dict[str, Any] | None:
    path = receipt_file(folder, index)
    return dict(read_json(path)) if path.exists() else None
