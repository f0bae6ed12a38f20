"""Tell the real trainer how to draw from an export's token files: `blend.json`, and what people paste."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

BLEND = "blend.json"
PHASES = ("main", "anneal")


@dataclass(frozen=True)
class BlendPart:
    """The token files in `folder`, from which the real run draws `tokens` in one phase."""

    name: str
    source: str
    phase: int
    folder: str
    tokens: int


def _entry(part: BlendPart, sizes: Mapping[str, int], phase_tokens: int) -> dict[str, Any]:
    files = {name: size for name, size in sizes.items() if name.startswith(f"{part.folder}/")}
    unique = sum(files.values())
    about = {"name": part.name, "source": part.source, "phase": PHASES[part.phase], "folder": part.folder}
    drawn = {"weight": part.tokens / phase_tokens, "tokens": part.tokens, "epochs": part.tokens / max(1, unique)}
    return about | {"files": list(files), "unique_tokens": unique} | drawn


def blend_of(parts: Sequence[BlendPart], sizes: Mapping[str, int]) -> dict[str, Any]:
    """`sizes` are the tokens of each token file. Those count the tokens that start and end documents."""
    phases, entries, start = [], [], 0
    for phase in sorted({part.phase for part in parts}):
        tokens = sum(part.tokens for part in parts if part.phase == phase)
        entries += [_entry(part, sizes, tokens) for part in parts if part.phase == phase]
        phases.append({"name": PHASES[phase], "start_token": start, "tokens": tokens})
        start += tokens
    return {"tokens": start, "phases": phases, "parts": entries}


def _parts_of(blend: Mapping[str, Any], phase: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [part for part in blend["parts"] if part["phase"] == phase["name"]]


def _heading(phase: Mapping[str, Any]) -> str:
    return f"# {phase['name']}: {phase['tokens']:,} tokens, from token {phase['start_token']:,}"


def megatron_arguments(blend: Mapping[str, Any], sizes: Mapping[str, int], root: str) -> str:
    """Megatron weighs single files, so each gets its share of its part's weight."""
    lines = []
    for phase in blend["phases"]:
        pairs = [
            f"{part['weight'] * sizes[file] / part['unique_tokens']:.9g} "
            + shlex.quote(f"{root}/{file}".removesuffix(".bin"))
            for part in _parts_of(blend, phase)
            for file in part["files"]
        ]
        lines += [_heading(phase), " \\\n  ".join(["--data-path", *pairs])]
    return "\n".join(lines) + "\n"


def nanotron_stages(blend: Mapping[str, Any], sizes: Mapping[str, int], root: str) -> str:
    """nanotron starts a stage at a step, and only its user knows how many tokens a step has."""
    lines = ["data_stages:"]
    for phase in blend["phases"]:
        parts, start = _parts_of(blend, phase), phase["start_token"]
        lines += [
            _heading(phase),
            f"- name: {phase['name']}",
            f"  start_training_step: {f'FILL_IN  # 1 + {start} / your tokens per step' if start else 1}",
            "  data:",
            "    seed: 42",
            "    dataset:",
            "      dataset_folder: " + json.dumps([f"{root}/{part['folder']}" for part in parts]),
            "      dataset_weights: [" + ", ".join(f"{part['weight']:.12f}" for part in parts) + "]",
        ]
    return "\n".join(lines) + "\n"
