"""Makes arms for a scored corpus: each with its unique yield U, its epochs E = D/U and its effective data."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from keepline.filtering.tables.yields import Yield
from keepline.filtering.workspace import Workspace
from keepline.quantities import percent
from keepline.rules import Cut, Portion, Rule
from keepline.sweep.config.settings import Config, ScoreSettings
from keepline.sweep.config.thresholds import BySource, Threshold
from keepline.sweep.method.arms import NO_FILTER, Arm
from keepline.sweep.method.budget import effective
from keepline.sweep.method.sampling import ANNEAL_SHARES, MOST_SEARCHED, SamplingPlan, design
from keepline.sweep.planning.copies import CopyCounter
from keepline.sweep.planning.mixing import Mixer, weights_text
from keepline.sweep.planning.scale import Scale
from keepline.sweep.planning.tally import CONTROL, Tally

# Chosen: shares of tokens to try. The second set reaches further when the pool is over five times the budget.
SHARES = (0.85, 0.7, 0.5, 0.3)
SHARES_WHEN_AMPLE = (0.8, 0.55, 0.3, 0.1)
# Chosen: a search by source also races one score for all, which may fall between the levels that it tries.
SHARES_BY_ONE_SCORE = (0.85, 0.6)
TRAINABLE_EPOCHS = 1000
# Chosen: a curve's bands end at these shares of what is kept.
BAND_EDGES = (0.125, 0.25, 0.5)
# Chosen: each curve rises so many times, over the cut that keeps nearest to this share. OLMo 3's is like the last.
CURVES = ((1.0, 8), (0.6, 3), (0.6, 8))


class Candidate(NamedTuple):
    name: str
    rule: Rule
    plan: SamplingPlan


def _number(value: float) -> str:
    return repr(value).removesuffix(".0")


def _cut_name(cut: Cut, threshold: Threshold, is_only_scorer: bool) -> str:
    if isinstance(threshold, BySource):
        each = [f"{own} of {name}" if own.is_share else f"{name} at {own}" for name, own in threshold.sources]
        return ", ".join(each) + f" by {cut.scorer}" * (not is_only_scorer)
    if cut.by_source:
        start = "" if threshold.start is None else f"{100 * threshold.start:.4g}% to "
        return f"{cut.scorer} {start}{100 * threshold.value:.4g}% per source"
    if cut.low is not None and cut.high is not None:
        return f"{_number(cut.low)}<={cut.scorer}<={_number(cut.high)}"
    if cut.low is not None:
        return f"{cut.scorer}>={_number(cut.low)}"
    return f"{cut.scorer} any" if cut.high is None else f"{cut.scorer}<={_number(cut.high)}"


def _by_shares(shares: Mapping[str, float]) -> BySource:
    return BySource.of({name: Threshold(share, is_share=True) for name, share in shares.items()})


class Candidates:
    def __init__(self, config: Config, workspace: Workspace, tally: Tally, scale: Scale) -> None:
        self._copies = CopyCounter(workspace, tally, scale)
        self._config, self._budget, self.tally, self.scale = config, config.budget.resolve(), tally, scale
        self._mixer = Mixer(config, tally, scale, self._copies)

    def candidate(
        self,
        settings: ScoreSettings,
        threshold: Threshold | None,
        dedup: str,
        weights: Mapping[str, float] | None = None,
    ) -> Candidate:
        """Shares are placed before deduplication is varied, so each kind meets the same cuts."""
        base, weightings = self.tally.base, self._mixer.weightings
        cut = self.tally.cut(settings, threshold, base) if threshold else None
        name = _cut_name(cut, threshold, not self._config.filter.compare) if cut and threshold else NO_FILTER
        name += f" dedup {dedup}" * (dedup != base.dedup)
        rule, plan = Rule(cut, dedup, base.fixed), SamplingPlan(weights or weightings[0])
        if plan.weights == weightings[0]:
            return Candidate(name, rule, plan)
        return Candidate(f"{name}, weights {weights_text(plan.weights)}", rule, replace(plan, parent=name))

    def pool_tokens(self, rule: Rule) -> float:
        return self.scale.tokens(rule, self.tally.yields([rule])[0])

    def _flat(self, candidate: Candidate, by_shard: Sequence[Yield], whole: float) -> Arm:
        """With the figures of its rule alone."""
        (name, rule, plan), kept = candidate, sum(by_shard, Yield())
        unique, tokens = round(self.scale.tokens(rule, by_shard)), self._budget.tokens
        passes = (tokens / unique, round(float(effective(tokens, unique)))) if unique else (math.inf, 0)
        counts = kept.documents, kept.tokens, unique
        return Arm(name, rule, unique / whole, *counts, *passes, self.scale.interval(rule, by_shard), plan=plan)

    def measure(self, candidates: Sequence[Candidate], known: Sequence[Arm] = ()) -> list[Arm]:
        """One that cannot be trained, or draws what another does, says why it is skipped."""
        base, seen, arms = self.tally.base, dict[object, str](), list[Arm]()
        everything = [*(Candidate(arm.id, arm.rule, arm.plan) for arm in known), *candidates]
        unfiltered, *by_shard = self.tally.yields([base, *(one.rule for one in everything)])
        whole = max(1.0, self.scale.tokens(base, unfiltered))
        for candidate, parts in zip(everything, by_shard, strict=True):
            arm = self._flat(candidate, parts, whole)
            drawn = replace(arm.plan, levels={}, parent="")
            twin = seen.setdefault((sum(parts, Yield()).identity, arm.unique_tokens, repr(drawn)), arm.id)
            same = f"keeps the same text as {twin}" if twin != arm.id else None
            arms.append(replace(arm, skipped=same if arm.unique_tokens else "keeps nothing"))
        arms = arms[len(known) :]
        flat = [arm for arm in arms if not self._mixer.has_parts(arm.plan)]
        copies = dict(
            zip((arm.id for arm in flat), self._copies.count([Portion(arm.rule) for arm in flat]), strict=True)
        )
        arms = [
            replace(arm, copies=copies[arm.id])
            if arm.id in copies
            else self._mixer.mixed(arm)
            if arm.unique_tokens
            else arm
            for arm in arms
        ]
        return [self._if_trainable(arm, whole) for arm in arms]

    def _if_trainable(self, arm: Arm, whole: float) -> Arm:
        most = max(TRAINABLE_EPOCHS, 4 * self._budget.tokens / whole)
        if arm.skipped or not arm.rule.cut or max(part.epochs for part in arm.drawn) <= most:
            return arm
        return replace(arm, skipped=f"keeps too little to train on ({percent(arm.share)})")

    def measure_again(self, arms: Sequence[Arm]) -> list[Arm]:
        return self.measure([Candidate(arm.id, arm.rule, arm.plan) for arm in arms])

    def _automatic(self) -> list[Threshold]:
        one_epoch = self._budget.tokens / max(1, round(self.pool_tokens(self.tally.base)))
        shares = list(SHARES_WHEN_AMPLE if one_epoch < 0.2 else SHARES)
        if one_epoch < 0.995:
            shares = [share for share in shares if abs(math.log(share / one_epoch)) > 0.1] + [one_epoch]
        return [Threshold(share, is_share=True) for share in sorted(shares, reverse=True)]

    def _searched(self) -> list[str]:
        """The sources that each get a threshold of their own: the heaviest, in a mixture with no thresholds given."""
        corpus, filters, weights = self._config.corpus, self._config.filter, self._mixer.weightings[0]
        if filters.thresholds is not None or not (corpus.sources or corpus.weights):
            return []
        found = self.tally.by_source(filters, self.tally.base)
        names = [name for name, one in found.items() if len(one.scores) > 1 and weights.get(name, 1)]
        heaviest = sorted(names, key=lambda name: -weights.get(name, found[name].total))[:MOST_SEARCHED]
        return [name for name in corpus.sources or names if name in heaviest and len(heaviest) > 1]

    def _at_levels(self, levels: Mapping[str, float], dedup: str, weights: Mapping[str, float] | None) -> Candidate:
        threshold = _by_shares(levels) if min(levels.values()) < 1 else None
        name, rule, plan = self.candidate(self._config.filter, threshold, dedup, weights)
        return Candidate(name, rule, replace(plan, levels=levels))

    def _flat_cuts(self) -> Iterator[tuple[Candidate, bool]]:
        """Each with whether the user asked for it. Only the first weights meet the plans of a search by source."""
        config, searched = self._config, self._searched()
        for dedup in config.corpus.dedup:
            for weights in self._mixer.weightings:
                yield self.candidate(config.filter, None, dedup, weights), True
                for settings in config.filter.swept[bool(searched) :]:
                    for one in self._automatic() if settings.thresholds is None else settings.thresholds:
                        yield self.candidate(settings, one, dedup, weights), settings.thresholds is not None
        for levels in design(searched) if searched else ():
            yield self._at_levels(levels, config.corpus.dedup[0], None), min(levels.values()) == 1
        for share in SHARES_BY_ONE_SCORE if searched and not self.tally.cuts_by_source(config.filter) else ():
            yield self.candidate(config.filter, Threshold(share, is_share=True), config.corpus.dedup[0]), False

    def _share_like(self, arm: Arm, part: float = 1.0) -> Threshold:
        """`part` of the share that `arm` keeps, in each source that it tells apart."""
        shares = {name: part * min(1.0, one.kept) for name, one in arm.sources.items() if name in self._mixer.sources}
        return _by_shares(shares) if shares else Threshold(part * min(1.0, arm.share), is_share=True)

    def _stricter(self, arm: Arm, part: float) -> Cut:
        """The cut that keeps the best `part` of what `arm` keeps."""
        settings, threshold = self._config.filter.swept_by(arm.rule.cut), self._share_like(arm, part)
        return replace(self.tally.cut(settings, threshold, self.tally.base), keep_missing=False)

    def _extras(self, flat: Sequence[Arm]) -> Iterator[Candidate]:
        """Curves over two of the flat cuts, and rewrites for each that the user listed, or else for a middling one."""
        filters, base = self._config.filter, self.tally.base
        arms = [arm for arm in flat if not (arm.skipped or arm.plan.parent) and arm.rule.dedup == base.dedup]
        arms = [arm for arm in arms if not arm.rule.cut or arm.rule.cut.scorer == filters.label]

        def nearest(share: float, among: Sequence[Arm]) -> Arm:
            return min(among, key=lambda arm: abs(arm.share - share))

        for share, rise in CURVES if filters.upsample and arms else ():
            arm = nearest(share, arms)
            bands = tuple(self._stricter(arm, edge) for edge in BAND_EDGES)
            plan = SamplingPlan(arm.plan.weights, bands, rise, filters.upsample, parent=arm.id)
            yield Candidate(f"{arm.id}, upsampled {rise}x", arm.rule, plan)
        if self._config.corpus.rewrites and (cuts := [arm for arm in arms if arm.rule.cut]):
            for arm in [nearest(0.5, cuts)] if filters.thresholds is None else cuts:
                yield Candidate(
                    f"{arm.id}, with rewrites", arm.rule, SamplingPlan(arm.plan.weights, rewrites=True, parent=arm.id)
                )

    def initial(self) -> list[Arm]:
        """The no-filter arm first, then each scorer's arms from loose to strict, then those that add to them."""
        flat = {candidate.name: (candidate, asked) for candidate, asked in self._flat_cuts()}
        arms = self.measure([candidate for candidate, _ in flat.values()])
        arms = [arm for arm in arms if flat[arm.id][1] or not arm.skipped]
        extras = {candidate.name: candidate for candidate in self._extras(arms)}
        return self.ordered(arms + (self.measure(list(extras.values())) if extras else []))

    def ordered(self, arms: Sequence[Arm]) -> list[Arm]:
        config, weightings = self._config, [*self._mixer.weightings, *(arm.plan.weights for arm in arms)]
        scorers = [None, *(settings.label for settings in config.filter.swept)]

        def place(arm: Arm) -> tuple[int, ...]:
            kind = len(arm.plan.extra) > 0, bool(arm.plan.anneal), config.corpus.dedup.index(arm.rule.dedup)
            scorer = scorers.index(arm.rule.cut.scorer if arm.rule.cut else None)
            return *kind, weightings.index(arm.plan.weights), scorer, -arm.unique_tokens

        return sorted(arms, key=place)

    def joined(self, arms: Sequence[Arm], more: Sequence[Arm]) -> list[Arm]:
        """`arms`, and those of `more` that a search added to them."""
        added = self.measure_again([arm for arm in more if arm.id not in {known.id for known in arms}])
        return self.ordered([*arms, *(replace(arm, refined=True) for arm in added)])

    def _added(self, candidates: Sequence[Candidate], known: Sequence[Arm]) -> list[Arm]:
        new = [one for one in candidates if one.name not in {arm.id for arm in known}]
        return [replace(arm, refined=True) for arm in self.measure(new, known) if not arm.skipped]

    def at_share(self, like: Arm, share: float, known: Sequence[Arm]) -> Arm | None:
        """A new arm of `like`'s family, if refining is allowed there and the scores hold a new one."""
        settings, refine = self._config.filter.swept_by(like.rule.cut), self._config.sweep.refine
        if not like.family or not (settings.thresholds is None if refine is None else refine):
            return None
        threshold = Threshold(float(f"{share:.2g}"), is_share=True)
        return next(
            iter(self._added([self.candidate(settings, threshold, like.rule.dedup, like.plan.weights)], known)), None
        )

    def at_levels(self, like: Arm, levels: Mapping[str, float], known: Sequence[Arm]) -> Arm | None:
        return next(iter(self._added([self._at_levels(levels, like.rule.dedup, like.plan.weights)], known)), None)

    def anneals(self, arm: Arm) -> list[Arm]:
        plans = {
            share: replace(arm.plan, anneal=self._stricter(arm, share), parent=arm.id, levels={})
            for share in ANNEAL_SHARES
        }
        return self._added(
            [
                Candidate(f"{arm.id}, annealed on its best {percent(share)}", arm.rule, plan)
                for share, plan in plans.items()
            ],
            [],
        )

    @property
    def open_threshold(self) -> float:
        """The threshold of the main scorer at which it would keep everything."""
        scores = self.tally.distribution(self._config.filter, self.tally.base)[""]
        return float(scores.sign * scores.scores[-1])

    def control(self, like: Arm) -> Arm:
        _, rule, plan = self.candidate(CONTROL, self._share_like(like), self.tally.base.dedup, like.plan.weights)
        return self.measure([Candidate("random control", rule, plan)])[0]
