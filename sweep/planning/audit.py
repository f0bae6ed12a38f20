"""What each threshold removes: by group, by word, at the cut itself, and from the user's probe texts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from keepline.filtering.corpus import Corpus
from keepline.filtering.scored import ScoredCorpus
from keepline.filtering.scorers.side_file import SideFile
from keepline.filtering.tables.profiles import profile
from keepline.filtering.tables.shard_table import ShardTable, TableColumns
from keepline.filtering.tables.yields import round_outward
from keepline.filtering.workspace import Workspace
from keepline.quantities import percent
from keepline.rules import Rule, Tier, as_typed
from keepline.sweep.config.settings import AuditSettings
from keepline.sweep.method.arms import Arm, named
from keepline.sweep.planning.tally import Tally
from keepline.workers import Workers

GROUPS_SHOWN, WORDS_SHOWN, EXAMPLES_SHOWN, ARMS_WITH_EXAMPLES, WARNINGS_PER_GROUPING = 15, 30, 3, 20, 5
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
    """Sources are counted in full, and the rest over `sampled` documents. `words` are those that `focus` depletes.

    `hardest_hit` is the grouping and the largest group that the pick nearly wipes out, or else the one
    that it keeps least of.
    """

    sampled: int
    focus: str
    groups: dict[str, list[Group]]
    warnings: list[str] = field(default_factory=list)
    words: list[tuple[str, float]] = field(default_factory=list)
    examples: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    hardest_hit: tuple[str, Group] | None = None

    @property
    def arms(self) -> set[str]:
        return {arm for groups in self.groups.values() for group in groups for arm in group.kept}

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
    rules: Sequence[Rule], task: tuple[ShardTable, np.ndarray]
) -> tuple[dict[str, np.ndarray], np.ndarray, dict[str, np.ndarray]]:
    """A shard's sums by source, and for its sampled rows the tokens that each rule keeps and the scores."""
    table, rows = task
    columns = TableColumns(table)
    source_ids, sources = columns.sources
    tokens = columns.get("tokens")
    counted = np.array([np.where(columns.trainable(rule), tokens, 0) for rule in rules])
    by_source = _sums(sources, source_ids, counted) if table.reading.source_field or table.shard.source else {}
    largest = dict(sorted(by_source.items(), key=lambda item: -item[1][1])[:2000])
    return largest, counted[:, rows], {name: as_typed(columns.get("score", name)[rows]) for name in table.scores}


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


def _is_telling(group: Group) -> bool:
    return group.documents >= ENOUGH_DOCUMENTS and group.name not in ("(none)", "Unknown")


def _wiping_arm(group: Group, arms: Sequence[Arm]) -> Arm | None:
    """The loosest arm that nearly wipes the group out."""
    wiping = [arm for arm in arms if group.kept[arm.id] < WIPED_OUT * arm.share and _is_telling(group)]
    return max(wiping, key=lambda arm: arm.share, default=None)


def _threshold_that_saves(arm: Arm, scores: np.ndarray, tokens: np.ndarray) -> str:
    cut, known = arm.rule.cut, ~np.isnan(scores) & (tokens > 0)
    if not cut or not known.any():
        return "filter.missing: keep would keep what has no score"
    sign = -1 if cut.high is None else 1
    middle = np.quantile(sign * scores[known], [0.5], weights=tokens[known], method="inverted_cdf")
    return f"a threshold of {sign * round_outward(middle, 3)[0]:g} would keep half of it"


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


def _probes(settings: AuditSettings, workspace: Workspace, scored: ScoredCorpus, arms: Sequence[Arm]) -> list[Group]:
    """The share of each probe's documents that each arm's cut would keep, among those that its scorer can score."""
    scorers = {name: scorer for name, scorer in scored.scorers.items() if not isinstance(scorer, SideFile)}
    groups = []
    for name, reading in settings.probes.items() if scorers else ():
        probe = ScoredCorpus.of(workspace, Corpus.open(reading, workspace), scored.tokenizer, scorers)
        parts = list(map(TableColumns, probe.shard_tables))
        kept: dict[str, float] = {}
        for arm in arms:
            if (cut := arm.rule.cut) and cut.scorer in scorers:
                tiers = np.concatenate([part.apply(cut)[~np.isnan(part.get("score", cut.scorer))] for part in parts])
                kept |= {arm.id: float((tiers == Tier.KEPT).mean())} if len(tiers) else {}
        groups.append(Group(name, sum(int((part.get("status") == 0).sum()) for part in parts), 0.0, kept))
    return groups


@dataclass(frozen=True)
class _Sample:
    """`tokens` has a row for no filter and one for each arm: a document's tokens if it is kept, else zero."""

    table: pa.Table
    tokens: np.ndarray
    scores: dict[str, np.ndarray]
    labels: dict[str, np.ndarray]
    by_source: dict[str, np.ndarray]

    def scores_under(self, arm: Arm) -> np.ndarray:
        assert arm.rule.cut
        return self.scores[arm.rule.cut.scorer]


def _sample(tally: Tally, workers: Workers, arms: Sequence[Arm], table: pa.Table) -> _Sample:
    table = table.sort_by([("shard", "ascending"), ("row", "ascending")])
    starts = np.searchsorted(table["shard"].to_numpy(), np.arange(1, len(tally.scored.shard_tables)))
    rules = [tally.base, *(arm.rule for arm in arms)]
    tasks = list(zip(tally.tables_under(rules), np.split(table["row"].to_numpy(), starts), strict=True))
    facts = list(workers.map(partial(_shard_facts, rules), tasks))
    by_source: dict[str, np.ndarray] = {}
    for sums, *_ in facts:
        by_source.update({name: by_source.get(name, 0) + row for name, row in sums.items()})
    grouping = [name for name in table.column_names if name.startswith("by:")]
    return _Sample(
        table,
        tokens=np.concatenate([kept for _, kept, _ in facts], axis=1),
        scores={name: np.concatenate([found[name] for *_, found in facts]) for name in tally.scored.scorers},
        labels={name[3:]: np.array([value or "" for value in table[name].to_pylist()]) for name in grouping},
        by_source=by_source,
    )


def _warning(settings: AuditSettings, sample: _Sample, by: str, group: Group, arm: Arm) -> str:
    by_source = arm.rule.cut and arm.rule.cut.by_source
    if by == "source":
        remedy = f"filter.exempt: [{group.name}] would keep it" + ", and filter.per_source: true its share" * (
            not by_source
        )
    elif by_source:
        remedy = "a looser threshold for its source would keep more"
    else:
        mine = sample.labels[by] == group.name
        remedy = _threshold_that_saves(arm, sample.scores_under(arm)[mine], sample.tokens[0][mine])
    if by in settings.fields:
        remedy += f", and filter.per_source: true with corpus.source_field: {by} its share"
    return (
        f"The {by} “{group.name}” ({percent(group.share)} of the tokens) is nearly wiped out by {named(arm.id)}, "
        f"which keeps {percent(group.kept[arm.id])} of it; {remedy}."
    )


def audit_arms(
    settings: AuditSettings, workspace: Workspace, tally: Tally, all_arms: Sequence[Arm], pick: str | None
) -> Audit | None:
    scored = tally.scored
    # What a plan removes is what its cut does.
    arms = [arm for arm in all_arms if arm.rule.cut and arm.unique_tokens and (arm.id == pick or not arm.plan.parent)]
    if not arms or not settings.documents:
        return None
    if not len(table := profile(workspace, scored.corpus, scored.shard_tables, settings.documents, settings.fields)):
        return None
    sample = _sample(tally, workspace.workers, arms, table)
    focus = next((arm for arm in arms if arm.id == pick), None) or min(arms, key=lambda arm: abs(arm.share - 0.5))

    groups = {"source": _groups(sample.by_source, arms)} if sample.by_source else {}
    for by, values in sample.labels.items():
        names, ids = np.unique(values, return_inverse=True)
        if any(names) and by not in groups:
            groups[by] = _groups(_sums(names.tolist(), ids, sample.tokens), arms)
    # Once there is a decision, the other cuts no longer matter.
    watched, warnings, hit = [arm for arm in arms if pick in (None, arm.id)], [], []
    for by, found in groups.items():
        wiped = [(group, arm) for group in found if (arm := _wiping_arm(group, watched))][:GROUPS_SHOWN]
        if by not in ("topic", "length"):
            warnings += [_warning(settings, sample, by, group, arm) for group, arm in wiped[:WARNINGS_PER_GROUPING]]
            hit += [(by, group) for group in found if _is_telling(group) and focus.id == pick]
        groups[by] = found[:GROUPS_SHOWN] + [group for group, _ in wiped if group not in found[:GROUPS_SHOWN]]
    if probes := _probes(settings, workspace, scored, arms):
        groups["probe"] = probes
        scorable = [probe for probe in probes if focus.id in probe.kept and watched]
        warnings += [
            f"{named(focus.id)} keeps {percent(one.kept[focus.id])} of the probe “{one.name}”." for one in scorable
        ]

    present, kept = sample.tokens[0] > 0, dict(zip((arm.id for arm in arms), sample.tokens[1:] > 0, strict=True))
    examples = {
        arm.id: _examples(sample.table, arm, sample.scores_under(arm), present, kept[arm.id])
        for arm in (focus, *arms[:ARMS_WITH_EXAMPLES])
        if arm.threshold is not None
    }
    words = _depleted_words(sample.table["words"].to_pylist(), present, kept[focus.id] & present)
    floor = WIPED_OUT * focus.share
    hardest = min(hit, key=lambda pair: (max(floor, pair[1].kept[focus.id]), -pair[1].share), default=None)
    return Audit(len(table), focus.id, groups, warnings, words, examples, hardest)
