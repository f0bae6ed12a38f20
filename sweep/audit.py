"""What each threshold removes: by group, by word, at the cut itself, and from the user's probe texts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from keepline.filtering.corpus import Corpus
from keepline.filtering.profiles import profile
from keepline.filtering.rules import Rule, Tier
from keepline.filtering.scorers import SideFile
from keepline.filtering.tables import score_shards
from keepline.filtering.views import Columns, View
from keepline.filtering.yields import round_outward
from keepline.sweep.arms import Arm
from keepline.sweep.quantities import percent
from keepline.sweep.scored import Scored

GROUPS_SHOWN, WORDS_SHOWN, EXAMPLES_SHOWN = 15, 30, 3
# Chosen: a group is named when it keeps under this much of the share that the arm keeps overall.
WIPED_OUT, ENOUGH_DOCUMENTS = 0.35, 10


@dataclass(frozen=True)
class Group:
    """`share` is of the unfiltered tokens; `kept` is the share of the group's tokens that each arm keeps."""

    name: str
    documents: int
    share: float
    kept: dict[str, float]


@dataclass(frozen=True)
class Audit:
    """Sources are counted in full, and the rest over `sampled` documents. `words` are those that `focus` depletes."""

    sampled: int
    focus: str
    groups: dict[str, list[Group]]
    warnings: list[str] = field(default_factory=list)
    words: list[tuple[str, float]] = field(default_factory=list)
    examples: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def rows(self) -> list[dict[str, Any]]:
        return [
            {
                "by": by,
                "group": group.name,
                "documents": group.documents,
                "share_of_tokens": group.share,
                "arm": arm,
                "kept": kept,
            }
            for by, groups in self.groups.items()
            for group in groups
            for arm, kept in group.kept.items()
        ]


def _sums(names: Sequence[str], ids: np.ndarray, weights: np.ndarray) -> dict[str, np.ndarray]:
    """By group: its documents, then its tokens under each row of `weights`, of which the first is no filter."""
    columns = [np.bincount(ids, row, len(names)) for row in (weights[0] > 0, *weights)]
    return dict(zip(names, np.column_stack(columns), strict=True))


def _shard_facts(
    rules: Sequence[Rule], task: tuple[View, np.ndarray]
) -> tuple[dict[str, np.ndarray], np.ndarray, dict[str, np.ndarray]]:
    """A shard's sums by source, and for its sampled rows the tokens that each rule keeps and the scores."""
    view, rows = task
    columns = Columns(view)
    source_ids, sources = columns.sources
    tokens = columns.get("tokens")
    counted = np.array([np.where(columns.tiers(rule) == Tier.KEPT, tokens, 0) for rule in rules])
    by_source = _sums(sources, source_ids, counted) if view.reading.source_field else {}
    largest = dict(sorted(by_source.items(), key=lambda item: -item[1][1])[:2000])
    return largest, counted[:, rows], {name: columns.get("score", name)[rows] for name in view.scores}


def _groups(sums: Mapping[str, np.ndarray], arms: Sequence[Arm]) -> list[Group]:
    total = sum(row[1] for row in sums.values())
    return [
        Group(
            name or "(none)",
            int(row[0]),
            float(row[1] / total),
            {arm.id: float(kept / row[1]) for arm, kept in zip(arms, row[2:], strict=True)},
        )
        for name, row in sorted(sums.items(), key=lambda item: (-item[1][1], item[0]))
        if row[1]
    ]


def _wiping_arm(group: Group, arms: Sequence[Arm]) -> Arm | None:
    """The loosest arm that nearly wipes the group out."""
    if group.documents < ENOUGH_DOCUMENTS or group.name in ("(none)", "Unknown"):
        return None
    wiping = [arm for arm in arms if group.kept[arm.id] < WIPED_OUT * arm.share]
    return max(wiping, key=lambda arm: arm.share, default=None)


def _remedy(scored: Scored, arm: Arm, by: str, name: str, scores: np.ndarray, tokens: np.ndarray) -> str:
    if by == "source":
        return f"filter.exempt: [{name}] would keep it, and filter.per_source: true its share"
    cut, known = arm.rule.cut, ~np.isnan(scores) & (tokens > 0)
    if not cut or not known.any():
        return "filter.missing: keep would keep what has no score"
    sign = -1 if cut.high is None else 1
    order = np.argsort(sign * scores[known])
    middle = (sign * scores[known])[order][np.searchsorted(np.cumsum(tokens[known][order]), tokens[known].sum() / 2)]
    value = sign * round_outward(np.array([middle]), 3)[0]
    own = (
        f"; so would filter.per_source: true with corpus.source_field: {by}" if by in scored.config.audit.fields else ""
    )
    return f"a threshold of {value:g} would keep half of it{own}"


def _depleted_words(words: list[list[str]], present: np.ndarray, kept: np.ndarray) -> list[tuple[str, float]]:
    """Common words, by how far the share of their documents that is kept falls short of the overall share."""
    before = Counter(word for row in np.flatnonzero(present) for word in words[row])
    after = Counter(word for row in np.flatnonzero(kept) for word in words[row])
    overall = kept.sum() / max(1, present.sum())
    shares = {word: after[word] / count for word, count in before.items() if after[word] < overall * count / 2}
    ranked = sorted(shares, key=lambda word: ((after[word] + 5 * overall) / (before[word] + 5), word))
    return [(word, shares[word]) for word in ranked[:WORDS_SHOWN]]


def _examples(
    table: pa.Table, arm: Arm, scores: np.ndarray, present: np.ndarray, kept: np.ndarray
) -> list[dict[str, Any]]:
    distance = np.abs(scores - (arm.threshold or 0))
    nearest = [
        row for row in np.argsort(distance, kind="stable").tolist() if present[row] and np.isfinite(distance[row])
    ]
    chosen = [row for side in (True, False) for row in [row for row in nearest if kept[row] == side][:EXAMPLES_SHOWN]]
    shown = table.select(["excerpt", "source"]).take(pa.array(chosen, pa.int64())).to_pylist()
    return [
        text | {"score": float(scores[row]), "kept": bool(kept[row])} for row, text in zip(chosen, shown, strict=True)
    ]


def _probes(scored: Scored, arms: Sequence[Arm]) -> list[Group]:
    """The share of each probe's documents that each arm's cut would keep, among those that its scorer can score."""
    scorers = {name: scorer for name, scorer in scored.scorers.items() if not isinstance(scorer, SideFile)}
    groups = []
    for name, reading in scored.config.audit.probes.items() if scorers else ():
        corpus = Corpus.open(reading, scored.corpus.out, scored.corpus.workers)
        tables = score_shards(corpus, scored.tokenizer, scorers)
        parts = [Columns(View(shard, reading, paths)) for shard, paths in zip(corpus.shards, tables, strict=True)]
        kept: dict[str, float] = {}
        for arm in arms:
            if (cut := arm.rule.cut) and cut.scorer in scorers:
                tiers = np.concatenate([part.apply(cut)[~np.isnan(part.get("score", cut.scorer))] for part in parts])
                kept |= {arm.id: float((tiers == Tier.KEPT).mean())} if len(tiers) else {}
        groups.append(Group(name, sum(int((part.get("status") == 0).sum()) for part in parts), 0.0, kept))
    return groups


def audit_arms(scored: Scored, all_arms: Sequence[Arm], pick: str | None) -> Audit | None:
    settings = scored.config.audit
    arms = [arm for arm in all_arms if arm.rule.cut and arm.unique_tokens]
    if not arms or not settings.documents:
        return None
    focus = next((arm for arm in arms if arm.id == pick), None) or min(arms, key=lambda arm: abs(arm.share - 0.5))
    table = profile(scored.corpus, scored.views, settings.documents, settings.fields)
    if not len(table):
        return None
    table = table.sort_by([("shard", "ascending"), ("row", "ascending")])
    per_shard = np.split(
        table["row"].to_numpy(), np.searchsorted(table["shard"].to_numpy(), np.arange(1, len(scored.views)))
    )
    task = partial(_shard_facts, [scored.base, *(arm.rule for arm in arms)])
    facts = list(scored.corpus.workers.map(task, list(zip(scored.views, per_shard, strict=True))))
    tokens = np.concatenate([kept for _, kept, _ in facts], axis=1)
    scores = {name: np.concatenate([found[name] for *_, found in facts]) for name in scored.scorers}

    by_source: dict[str, np.ndarray] = {}
    for sums, *_ in facts:
        by_source.update({name: by_source.get(name, 0) + row for name, row in sums.items()})
    groups, warnings = {"source": _groups(by_source, arms)} if by_source else {}, []
    labels = {
        name[3:]: np.array([value or "" for value in table[name].to_pylist()])
        for name in table.column_names
        if name[:3] == "by:"
    }
    for by, values in labels.items():
        names, ids = np.unique(values, return_inverse=True)
        if any(names):
            groups[by] = _groups(_sums(names.tolist(), ids, tokens), arms)
    for by, found in groups.items():
        wiped = {group.name: arm for group in found if (arm := _wiping_arm(group, arms))}
        for group in [group for group in found if group.name in wiped and by not in ("topic", "length")][:5]:
            arm, mine = wiped[group.name], labels[by] == group.name if by in labels else slice(None)
            remedy = _remedy(
                scored, arm, by, group.name, scores[arm.rule.cut.scorer if arm.rule.cut else ""][mine], tokens[0][mine]
            )
            warnings.append(
                f"The {by} “{group.name}” ({percent(group.share)} of the tokens) is nearly wiped out from {arm.id} on, "
                f"which keeps {percent(group.kept[arm.id])} of it; {remedy}."
            )
        groups[by] = [group for at, group in enumerate(found) if at < GROUPS_SHOWN or group.name in wiped][
            : 4 * GROUPS_SHOWN
        ]
    if probes := _probes(scored, arms):
        groups["probe"] = probes
        warnings += [
            f"{focus.id} keeps {percent(one.kept[focus.id])} of the probe “{one.name}”."
            for one in probes
            if focus.id in one.kept
        ]

    present, kept = tokens[0] > 0, dict(zip((arm.id for arm in arms), tokens[1:] > 0, strict=True))
    examples = {
        arm.id: _examples(table, arm, scores[arm.rule.cut.scorer], present, kept[arm.id])
        for arm in (focus, *arms[:20])
        if arm.rule.cut and arm.threshold is not None
    }
    words = _depleted_words(table["words"].to_pylist(), present, kept[focus.id] & present)
    return Audit(len(table), focus.id, groups, warnings, words, examples)
