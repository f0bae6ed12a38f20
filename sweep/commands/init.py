"""Write a commented config to start from, out of what a look at the corpus found."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from keepline.errors import InputError, printable
from keepline.filtering.readers.settings import ReaderSettings
from keepline.filtering.readers.shards import list_shards
from keepline.quantities import short
from keepline.settings import is_hub_dataset
from keepline.sweep.commands.survey import Score, Survey, survey
from keepline.sweep.method.sampling import apportion

CHOICES_SHOWN = 12
# Rough, for a first budget only: bytes on disk for each token.
BYTES_PER_TOKEN = {True: 1.6, False: 4.5}
LARGE_BYTES = 100e9  # chosen: beyond this, a first plan is better made on a sample
# FineWeb's cut on the confidence of its language identifier.
LANGUAGE_CONFIDENCE = 0.65


@dataclass(frozen=True)
class InitResult:
    """`score` is the one of `score_fields` that the config cuts on, if the corpus has one that keepline knows."""

    path: Path
    text_field: str
    source_field: str | None
    score_fields: list[str]
    targets: dict[str, str]
    score: str | None
    language_field: str | None
    partitions: list[str]
    side_files: list[str]


def _quoted(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z][\w./-]*", text) and yaml.safe_load(text) == text else json.dumps(text)


def _relative(path: str, config: Path) -> str:
    return (
        path if "://" in path or is_hub_dataset(path) or os.path.isabs(path) else os.path.relpath(path, config.parent)
    )


def public_targets() -> dict[str, dict[str, Any]]:
    return dict(yaml.safe_load(resources.files("keepline.conf").joinpath("targets.yml").read_bytes()))


def _scorer(score: Score, config: Path) -> str:
    if score.side:
        return f"{{side_file: {{path: {_quoted(_relative(score.side, config))}, name: {_quoted(score.name)}}}}}"
    return f"{{column: {_quoted(score.name)}}}"


def _corpus(found: Survey, path: str) -> Iterator[str]:
    yield from ("corpus:", f"  path: {_quoted(path)}", f"  text_field: {_quoted(found.text)}")
    for name, about in found.groups.items():
        yield f"  {'# ' * (name != found.source)}source_field: {_quoted(name)}  # {about}"
    if found.columns:
        yield f"  columns: [{', '.join(found.columns)}]  # the files have no header"
    if found.listing.notes:
        yield "  # lines: true  # if each line of the text files is a document"
    if found.listing.size > LARGE_BYTES:
        yield f"  # These files hold {found.listing.size / 1e9:,.0f} GB. To read a part, set this and unique_share."
        yield f"  # sample: {float(f'{10 * LARGE_BYTES / found.listing.size:.1g}'):g}%"
    yield "  # If this is a sample, give the size of its pool, and the share of the pool that is not duplicates."
    yield from ("  # total_tokens: 15T", "  # unique_share: 1.0")


def _sources(surveys: Mapping[str, Survey], paths: Mapping[str, str], config: Path) -> Iterator[str]:
    yield from ("corpus:", "  path:  # a source that is a sample also takes total_tokens and unique_share")
    for name, found in surveys.items():
        yield from (f"    {_quoted(name)}:", f"      path: {_quoted(_relative(paths[name], config))}")
        yield f"      text_field: {_quoted(found.text)}"
        if found.columns:
            yield f"      columns: [{', '.join(found.columns)}]  # the files have no header"
        if found.known:
            yield from (f"      score: {_scorer(found.known, config)}  # {found.known.about}", "      keep: above")
    shares = apportion(100, [math.sqrt(found.listing.size) for found in surveys.values()])
    weights = ", ".join(f"{_quoted(name)}: {share}%" for name, share in zip(surveys, shares, strict=True))
    yield "  # Each source's share of the budget. By default, its share of the text. List several to compare them."
    yield f"  # weights: {{{weights}}}"


def _filter_by_source() -> Iterator[str]:
    yield from ("filter:", "  score: tokens_per_char  # for each source that has no score of its own")
    yield from ("  thresholds: auto  # finds one for each source", "  # exempt: [NAME]  # sources to keep whole")


def _filter(found: Survey, config: Path) -> Iterator[str]:
    yield "filter:"
    others = [score for score in found.scores if score is not found.known]
    if found.known:
        yield from (f"  score: {_scorer(found.known, config)}  # {found.known.about}", "  keep: above")
        yield "  # To cut on something else, replace `score` and `keep` above."
        yield "  # score: tokens_per_char  # keep: below"
    else:
        yield "  score: tokens_per_char"
        if others:
            yield "  # Or cut on a number that the corpus has: replace `score` above, and say which side to keep."
            yield "  # keep: above"
    for score in others[:CHOICES_SHOWN]:
        yield f"  # score: {_scorer(score, config)}  # {score.about}"
    if rest := others[CHOICES_SHOWN:]:
        yield f"  # There are also: {', '.join(_quoted(score.name) for score in rest)}"
    yield "  thresholds: auto  # or scores and shares of tokens, such as [0.25, 70%]"
    if confidence := found.language_score:
        yield "  # To leave out text of doubtful language under every cut:"
        yield f"  # before: {{score: {_scorer(confidence, config)}, keep: above, threshold: {LANGUAGE_CONFIDENCE}}}"


def _rough_tokens(found: Survey) -> float:
    packed = any(shard.kind == ".parquet" or shard.name.endswith((".gz", ".zst")) for shard in found.listing.shards)
    return found.listing.size / BYTES_PER_TOKEN[packed]


def _budget(surveys: Iterable[Survey]) -> Iterator[str]:
    tokens = max(200_000, float(f"{sum(map(_rough_tokens, surveys)) / 2:.1g}"))
    yield "budget:  # a placeholder of about half the corpus: put your real run here"
    yield from (f"  params: {short(tokens / 20)}", f"  tokens: {short(tokens)}")
    yield "  # anneal: 10%  # if the rate falls only in this last part, which may then have a stricter cut"


def _audit(found: Survey) -> Iterator[str]:
    if found.audited:
        yield from ("audit:", f"  fields: [{', '.join(map(_quoted, found.audited))}]  # what each cut keeps of these")


def _evaluations(target: str | None, targets: dict[str, dict[str, Any]], config: Path) -> Iterator[str]:
    yield "eval:  # `run` needs held-out text like what the model is for; the first entry decides"
    if target and target not in targets:
        list_shards(ReaderSettings.model_validate({"path": target}))
        yield f"  target: {_quoted(_relative(target, config))}"
    elif not target:
        yield "  # target: data/held_out.jsonl"
    yield "  # Public sets, downloaded from Hugging Face:"
    for name, entry in sorted(targets.items(), key=lambda item: item[0] != target):
        yield f"  {'' if name == target else '# '}{name}: {json.dumps(entry['eval'])}  # {entry['about']}"


def write_config(paths: Mapping[str, str], config: Path, target: str | None) -> InitResult:
    """`paths` are of sources by name, or of one corpus under the name "". The result tells of the first."""
    if config.exists():
        raise InputError(f"{config} exists; name another file with --output")
    surveys, targets = {name: survey(path) for name, path in paths.items()}, public_targets()
    found, is_one = next(iter(surveys.values())), list(paths) == [""]
    sections = (
        [f"out: {_quoted(f'runs/{config.stem}')}"],
        _corpus(found, _relative(paths[""], config)) if is_one else _sources(surveys, paths, config),
        _filter(found, config) if is_one else _filter_by_source(),
        _budget(surveys.values()),
        _audit(found) if is_one else (),
        _evaluations(target, targets, config),
    )
    text = "\n\n".join(filter(None, map("\n".join, sections)))
    config.parent.mkdir(parents=True, exist_ok=True)
    with config.open("x", encoding="utf-8") as file:
        file.write(printable(text) + "\n")
    return InitResult(
        config,
        found.text,
        found.source if is_one else ", ".join(paths),
        [score.name for score in found.scores],
        {name: entry["about"] for name, entry in targets.items()},
        found.known.name if found.known else None,
        found.language,
        found.partitions,
        sorted({score.side for score in found.scores if score.side}),
    )
