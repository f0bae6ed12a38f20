"""Look at a corpus and write a commented config to start from."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

import yaml

from keepline.errors import InputError, printable
from keepline.filtering.formats import FORMATS, delimited
from keepline.filtering.formats.base import Shard, Wanted
from keepline.filtering.readers.documents import read_blocks
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shards import list_shards
from keepline.filtering.records.fields import leaves, number
from keepline.filtering.records.pieces import joined
from keepline.quantities import short
from keepline.settings import is_hub_dataset

SHARDS_SEEN, RECORDS_SEEN = 8, 300
NAME_CHARS, NAME_WORDS = 64, 5  # chosen: a longer cell is no column's name
TEXT_NAMES = ("text", "raw_content", "content", "contents", "body", "document", "sentence")
SOURCE_NAMES = ("source", "pile_set_name", "redpajama_set_name", "subset", "dataset", "dump")
_SCORE_NAME = re.compile(r"score|prob|quality|perplexity|ppl|rating", re.I)
# Rough, for a first budget only: bytes on disk for each token.
BYTES_PER_TOKEN = {True: 1.6, False: 4.5}


@dataclass(frozen=True)
class InitResult:
    path: Path
    text_field: str
    source_field: str | None
    score_fields: list[str]
    targets: dict[str, str]


def _is_short(cell: str) -> bool:
    return len(cell) <= NAME_CHARS and len(cell.split()) <= NAME_WORDS


def _is_name(cell: str) -> bool:
    return _is_short(cell) and not re.fullmatch(r"[-+\d.,]+|.*[.!?]", cell)


def _layout(shard: Shard) -> tuple[str, tuple[str, ...] | None]:
    """A column by which a CSV reader can find the header, and names for the columns if there is none."""
    rows = delimited.first_rows(shard) if FORMATS[shard.kind] is delimited.read else []
    parted = [[part.strip(' "') for cell in row for part in re.split("[,;\t|]", cell)] for row in rows]
    likely = (
        cell
        for row, parts in zip(rows, parted, strict=True)
        for cell in parts
        if cell.lower() in TEXT_NAMES and all(map(_is_short, row if cell in row else parts))
    )
    if (column := next(likely, None)) or not rows:
        return column or "text", None
    # The further lines of a quoted cell have no separator.
    width = mode([len(row) for row in rows if len(row) > 1] or [1])
    rows = [[cell.strip(' "') for cell in row] for row in rows if len(row) == width]
    if all(map(_is_name, rows[0])):
        return max(rows[0], key=len), None
    longest = max(range(width), key=lambda index: sum(len(row[index]) for row in rows))
    return "text", tuple("text" if index == longest else f"column_{index + 1}" for index in range(width))


def _records(shards: tuple[Shard, ...]) -> Iterator[dict[str, Any]]:
    for shard in shards[:: max(1, len(shards) // SHARDS_SEEN)]:
        for _, block in islice(read_blocks(shard, Wanted(_layout(shard)[0])), 1):
            yield from (record for record in block.records[:RECORDS_SEEN] if isinstance(record, dict))


def _chars(value: Any) -> int:
    text = joined(value) if isinstance(value, list) else value
    return len(text) if isinstance(text, str) else 0


def _is_numeric(values: list[Any]) -> bool:
    try:
        return len({score for score in map(number, values) if score == score}) > 1
    except (ValueError, OverflowError):
        return False


def _fields(shards: tuple[Shard, ...], where: str) -> tuple[str, str | None, list[str]]:
    values: dict[str, list[Any]] = defaultdict(list)
    for record in _records(shards):
        for name, value in leaves(record):
            values[name].append(value)
    lengths = {name: sum(map(_chars, found)) for name, found in values.items()}
    if not any(lengths.values()):
        raise InputError(f"found no records with text in {where}")
    text = max(lengths, key=lambda name: (lengths[name] > 0 and name.lower() in TEXT_NAMES, lengths[name]))
    sources = [name for name in values if name.rpartition(".")[2].lower() in SOURCE_NAMES and lengths[name]]
    scores = [name for name, found in values.items() if name.lower() not in ("id", "idx") and _is_numeric(found)]
    source = min(sources, key=lambda name: SOURCE_NAMES.index(name.rpartition(".")[2].lower()), default=None)
    return text, source, sorted(scores, key=lambda name: (not _SCORE_NAME.search(name), "lang" in name.lower()))


def _quoted(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z][\w./-]*", text) and yaml.safe_load(text) == text else json.dumps(text)


def _relative(path: str, config: Path) -> str:
    return (
        path if "://" in path or is_hub_dataset(path) or os.path.isabs(path) else os.path.relpath(path, config.parent)
    )


def public_targets() -> dict[str, dict[str, Any]]:
    return dict(yaml.safe_load(resources.files("keepline.conf").joinpath("targets.yml").read_bytes()))


def write_config(corpus: str, config: Path, target: str | None) -> InitResult:
    if config.exists():
        raise InputError(f"{config} exists; name another file with --output")
    reading = ReaderSettings.model_validate({"path": corpus or " "})
    listing = list_shards(reading)
    tables = [shard for shard in listing.shards if FORMATS[shard.kind] is delimited.read]
    if columns := _layout(max(tables, key=lambda shard: shard.size))[1] if tables else None:
        listing = list_shards(reading.model_copy(update={"columns": columns}))
    text, source, scores = _fields(listing.shards, corpus)
    packed = any(shard.kind in (".parquet", "hub") or shard.name.endswith((".gz", ".zst")) for shard in listing.shards)
    tokens = max(200_000, float(f"{listing.size / BYTES_PER_TOKEN[packed] / 2:.1g}"))
    targets = public_targets()
    if target and target not in targets:
        list_shards(ReaderSettings.model_validate({"path": target}))

    lines = [f"out: {_quoted(f'runs/{config.stem}')}", "", "corpus:", f"  path: {_quoted(_relative(corpus, config))}"]
    lines += [f"  text_field: {_quoted(text)}", *([f"  source_field: {_quoted(source)}"] if source else [])]
    if columns:
        lines.append(f"  columns: [{', '.join(columns)}]  # the files have no header")
    if listing.notes:
        lines.append("  # lines: true  # if each line of the text files is a document")
    lines += [
        "  # If this is a sample, give the size of its pool, and the share of the pool that is not duplicates.",
        "  # total_tokens: 15T",
        "  # unique_share: 1.0",
        "",
        "filter:",
        "  score: tokens_per_char",
    ]
    if scores:
        lines.append("  # Or cut on a number in the records: replace `score` above, and say which side to keep.")
        lines += [f"  # score: {{column: {_quoted(name)}}}" for name in scores[:8]] + ["  # keep: above"]
    lines += [
        "  thresholds: auto  # or scores and shares of tokens, such as [0.25, 70%]",
        "",
        "budget:  # a placeholder of about half the corpus: put your real run here",
        f"  params: {short(tokens / 20)}",
        f"  tokens: {short(tokens)}",
        "",
        "eval:  # `run` needs held-out text like what the model is for; the first entry decides",
    ]
    if target and target not in targets:
        lines.append(f"  target: {_quoted(_relative(target, config))}")
    elif not target:
        lines.append("  # target: data/held_out.jsonl")
    lines.append("  # Public sets, downloaded from Hugging Face:")
    for name, entry in sorted(targets.items(), key=lambda item: item[0] != target):
        lines.append(f"  {'' if name == target else '# '}{name}: {json.dumps(entry['eval'])}  # {entry['about']}")
    config.parent.mkdir(parents=True, exist_ok=True)
    with config.open("x", encoding="utf-8") as file:
        file.write(printable("\n".join(lines)) + "\n")
    return InitResult(config, text, source, scores, {name: entry["about"] for name, entry in targets.items()})
