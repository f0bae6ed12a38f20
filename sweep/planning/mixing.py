"""From a cut and a sampling plan to the parts that a run draws, and how far those lie from no filter's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from keepline.errors import InputError
from keepline.filtering.rewrites import rewrites_rule
from keepline.filtering.tables.yields import Yield
from keepline.quantities import percent
from keepline.rules import Portion, Rule, Tier
from keepline.sweep.config.corpus import MAX_WEIGHTED_SOURCES
from keepline.sweep.config.settings import Config
from keepline.sweep.config.thresholds import BySource
from keepline.sweep.method.arms import Arm
from keepline.sweep.method.budget import effective
from keepline.sweep.method.copies import Copies
from keepline.sweep.method.sampling import WHOLE_CORPUS, Leg, Part, SamplingPlan, SourceDraw, passes
from keepline.sweep.planning.copies import CopyCounter
from keepline.sweep.planning.scale import Scale
from keepline.sweep.planning.tally import Tally, check_names

# Chosen: new text has no finite divergence from the old, so rewrites count as far away as a cut that keeps a third.
REWRITES_DIVERGENCE = 1.0
# Chosen: so does a source that no filter's weights leave out, unless it is taken to have this weight there.
LEAST_WEIGHT = 1e-3

Source = str | None


@dataclass(frozen=True)
class _Cell:
    """Text of one source that is drawn at one `rate`, relative to the rest. An anneal draws only its `last` part."""

    portion: Portion
    name: str
    rate: float
    last: Portion | None


class Mixer:
    """`sources` are those that arms tell apart, or None alone. Without weights, `weightings` has an empty one."""

    def __init__(self, config: Config, tally: Tally, scale: Scale, copies: CopyCounter) -> None:
        self._config, self._tally, self._scale, self._copies = config, tally, scale, copies
        self._tokens, self._anneal = config.budget.resolve().tokens, config.budget.anneal or 0.0
        self.weightings: Sequence[Mapping[str, float]] = config.corpus.weights or [{}]
        self.sources: Sequence[Source] = self._told_apart() or [None]
        self._sizes: dict[str, tuple[int, int]] = {}

    def _told_apart(self) -> list[str]:
        corpus, filters = self._config.corpus, self._config.filter
        given = [*(one for swept in filters.swept for one in swept.thresholds or ()), self._config.export.threshold]
        varied = (filters.exempt or filters.per_source) and (filters.upsample or corpus.rewrites or self._anneal)
        if not (corpus.sources or corpus.weights or varied or any(isinstance(one, BySource) for one in given)):
            return []
        names = list(corpus.sources) or self._tally.sources
        for weights in corpus.weights:
            check_names("corpus.weights", weights, names)
            if missing := [name for name in names if name not in weights]:
                raise InputError(f"corpus.weights has no weight for {missing[0]!r}; give it one, or 0 to leave it out")
        return names if len(names) <= MAX_WEIGHTED_SOURCES else []

    def _cells(self, rule: Rule, plan: SamplingPlan, source: Source) -> list[_Cell]:
        whole, name = Portion(rule, source=source), source or WHOLE_CORPUS
        exempt = source in self._config.filter.exempt
        edges = [None, *(() if exempt else plan.bands), None]
        portions = [
            replace(whole, passes=(inner,) if inner else (), fails=outer)
            for outer, inner in zip(edges, edges[1:], strict=False)
        ]
        cells = []
        for rank, portion in enumerate(portions, 1):
            last = replace(portion, passes=(*portion.passes, plan.anneal)) if plan.anneal else portion
            rate = plan.rise ** ((len(portions) - rank) / max(1, len(portions) - 1))
            cells.append(_Cell(portion, f"{name}, band {rank}" if len(portions) > 1 else name, rate, last))
        if plan.rewrites:
            rewritten = Portion(rewrites_rule(rule), Tier.LOWER, source, rewritten=True)
            cells.append(_Cell(rewritten, f"{name}, rewritten", 1.0, None if plan.anneal else rewritten))
        return cells

    def _measure(self, rule: Rule, portions: Sequence[Portion]) -> None:
        """Rewrites that have yet to be made are taken to be as long as those that have been."""
        settings, made = self._config.corpus.rewrites, self._tally.rewrites
        promised = settings is not None and not settings.path
        for rewritten in (False, True):
            new = [one for one in portions if one.rewritten == rewritten and repr(one) not in self._sizes]
            asked = [replace(one, rule=rule, rewritten=False) if promised else one for one in new]
            length = made.length if made and rewritten and promised else 1.0
            for one, parts in zip(new, self._tally.of(asked[0]).yields(asked) if new else (), strict=True):
                tokens = length * sum(parts, Yield()).tokens
                pool = tokens * self._scale.of(one.source).factor(rule)
                self._sizes[repr(one)] = round(tokens), round(pool)

    def unique(self, portion: Portion | None) -> int:
        return self._sizes[repr(portion)][1] if portion else 0

    def _parts(self, cells: Sequence[_Cell], weight: float, cap: float | None, copies: Copies) -> list[Part]:
        """One source's. The last phase draws its text at the same relative rates as the first."""
        unique, last = (
            np.array([self.unique(one) for one in own], float)
            for own in zip(*((cell.portion, cell.last) for cell in cells), strict=True)
        )
        whole = passes(weight * self._tokens, unique, np.array([cell.rate for cell in cells]), cap)
        first = (1 - self._anneal) * whole
        second = whole * self._anneal * weight * self._tokens / max(1e-9, whole @ last)
        parts = []
        for at, cell in enumerate(cells):
            own = Copies() if cell.portion.rewritten else copies
            phases = (cell.portion, first[at], second[at] * last[at] / unique[at]), (cell.last, second[at], first[at])
            for phase, (portion, epochs, other) in enumerate(phases):
                if portion and epochs and (size := self._sizes[repr(portion)])[1]:
                    share = float(epochs * size[1] / self._tokens)
                    parts.append(Part(portion, cell.name, phase, share, *size, float(epochs), float(other), own))
        return parts

    def _draw(self, rule: Rule, source: Source, parts: Sequence[Part]) -> SourceDraw:
        first, share = [part for part in parts if not part.phase], sum(part.share for part in parts)
        unique, tokens = sum(part.unique_tokens for part in first), share * self._tokens
        worth = sum(
            float(effective(one.unique_tokens * (one.epochs + one.other_epochs), one.unique_tokens)) for one in first
        )
        return SourceDraw(
            rule.cut.threshold(source) if rule.cut else None,
            self.unique(Portion(rule, source=source)) / max(1, self.unique(Portion(self._tally.base, source=source))),
            unique,
            round(tokens),
            tokens / unique,
            sum(part.share * part.repeats(1.0, part.copies.pool) for part in parts) / share,
            round(worth),
        )

    def _legs(self, arm: Arm) -> tuple[Leg, ...]:
        """The terms of the KL divergence of its draws from those of no filter at the first weights."""
        plan, cut, legs = arm.plan, arm.rule.cut, []
        shares = {name: one.tokens / self._tokens for name, one in arm.sources.items()}
        axis = f"{cut.scorer} {arm.rule.dedup}" if cut and None in (cut.low, cut.high) else repr(arm.rule)
        if plan.weights or (cut and cut.by_source):
            legs += [Leg(f"{axis} {name}", -shares[name] * math.log(one.kept)) for name, one in arm.sources.items()]
        else:
            legs.append(Leg(repr((cut.scorer, arm.rule.dedup)) if cut else axis, -math.log(arm.share)))
        if plan.weights:
            moved = sum(
                own * math.log(own / (self.weightings[0][name] or LEAST_WEIGHT)) for name, own in shares.items()
            )
            legs.append(Leg(repr(plan.weights), moved, False))
        for phase, name in enumerate((f"upsample {arm.rule!r}", f"anneal {plan.parent}")):
            own = [(part, arm.sources[part.source]) for part in arm.parts if part.phase == phase]
            portion = arm.last_share if phase else 1 - arm.last_share
            uneven = sum(part.share * math.log(part.epochs / portion / source.epochs) for part, source in own)
            legs.append(Leg(name, uneven, False))
        legs.append(Leg("rewrites", REWRITES_DIVERGENCE * plan.rewrites, False))
        return tuple(leg for leg in legs if leg.length > 1e-6)

    def _with_parts(self, arm: Arm, cells: Mapping[Source, Sequence[_Cell]], weights: Mapping[Source, float]) -> Arm:
        copies = self._copies.count([Portion(arm.rule, source=source) for source in cells])
        by_source = {
            source: self._parts(own, weights[source], arm.plan.cap, counted)
            for (source, own), counted in zip(cells.items(), copies, strict=True)
        }
        sources = {
            WHOLE_CORPUS if name is None else name: self._draw(arm.rule, name, own) for name, own in by_source.items()
        }
        parts = tuple(sorted((part for own in by_source.values() for part in own), key=lambda part: part.phase))
        unique = sum(one.unique_tokens for one in sources.values())
        mean = np.average([list(vars(part.copies).values()) for part in parts], 0, [part.share for part in parts])
        made = self._tally.rewrites
        rewritten = [
            one.unique_tokens * min(1.0, one.epochs + one.other_epochs)
            for one in parts
            if one.portion.rewritten and not one.phase
        ]
        arm = replace(
            arm,
            sample_tokens=sum(part.sample_tokens for part in parts if not part.phase),
            unique_tokens=unique,
            epochs=self._tokens / unique,
            effective_tokens=sum(one.effective_tokens for one in sources.values()),
            interval=arm.interval if abs(unique - arm.unique_tokens) <= len(parts) else None,
            copies=Copies(*mean.tolist()),
            parts=parts,
            sources=sources,
            rewritten_tokens=round(sum(rewritten) / ((made and made.length) or 1.0)),
        )
        return replace(arm, legs=self._legs(arm))

    def has_parts(self, plan: SamplingPlan) -> bool:
        return self.sources != [None] or bool(self._anneal or plan.extra)

    def mixed(self, arm: Arm) -> Arm:
        """`arm`, which has the figures of its rule alone, with those of its plan. One that cannot be drawn says why."""
        plan, rule = arm.plan, arm.rule
        sources = [source for source in self.sources if not plan.weights or plan.weights[source or ""]]
        cells = {source: self._cells(rule, plan, source) for source in sources}
        wholes = [Portion(own, source=source) for own in (rule, self._tally.base) for source in sources]
        self._measure(
            rule,
            [*wholes, *(one for own in cells.values() for cell in own for one in (cell.portion, cell.last) if one)],
        )
        cells = {source: [cell for cell in own if self.unique(cell.portion)] for source, own in cells.items()}
        for source, own in cells.items():
            is_empty = not self.unique(Portion(rule, source=source)) or not any(self.unique(cell.last) for cell in own)
            if is_empty and (plan.weights or own or (not rule.cut and self._config.corpus.sources)):
                return replace(arm, skipped=f"leaves no text of {source or 'the corpus'}")
        sizes = {source: sum(self.unique(cell.portion) for cell in own) for source, own in cells.items() if own}
        weights = {source: plan.weights.get(source or "", size / sum(sizes.values())) for source, size in sizes.items()}
        arm = self._with_parts(arm, {source: cells[source] for source in sizes}, weights)
        if plan.rewrites and not arm.rewritten_tokens:
            return replace(arm, skipped="drops nothing that has a rewrite")
        if plan.extra in ("upsample", "anneal") and not any(leg.axis.startswith(plan.extra) for leg in arm.legs):
            return replace(arm, skipped=f"draws the same as {plan.parent}")
        return arm


def weights_text(weights: Mapping[str, float]) -> str:
    return " ".join(f"{name} {percent(weight)}" for name, weight in weights.items())
