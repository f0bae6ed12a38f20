"""Makes arms for a scored corpus: each with its unique yield U, its epochs E = D/U and its effective data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from keepline.filtering.tables.yields import Yield
from keepline.filtering.workspace import Workspace
from keepline.quantities import percent
from keepline.rules import Rule
from keepline.sweep.config.settings import Config, ScoreSettings, SweptFilter
from keepline.sweep.config.thresholds import Threshold
from keepline.sweep.method.arms import NO_FILTER, Arm
from keepline.sweep.method.budget import effective
from keepline.sweep.planning.copies import CopyCounter
from keepline.sweep.planning.scale import Scale
from keepline.sweep.planning.tally import CONTROL, Tally

# Chosen: shares of tokens to try. The second set reaches further when the pool is over five times the budget.
SHARES = (0.85, 0.7, 0.5, 0.3)
SHARES_WHEN_AMPLE = (0.8, 0.55, 0.3, 0.1)
TRAINABLE_EPOCHS = 1000


def _number(value: float) -> str:
    return repr(value).removesuffix(".0")


class Candidates:
    def __init__(self, config: Config, workspace: Workspace, tally: Tally, scale: Scale) -> None:
        self._copies = CopyCounter(workspace, tally, scale)
        self._config, self._budget, self.tally, self.scale = config, config.budget.resolve(), tally, scale

    def rule(self, settings: ScoreSettings, threshold: Threshold, dedup: str) -> tuple[str, Rule]:
        """A rule and its id. Shares are placed before deduplication is varied, so each kind meets the same cuts."""
        cut = self.tally.cut(settings, threshold, self.tally.base)
        if cut.by_source:
            start = "" if threshold.start is None else f"{100 * threshold.start:.4g}% to "
            name = f"{cut.scorer} {start}{100 * threshold.value:.4g}% per source"
        elif cut.low is not None and cut.high is not None:
            name = f"{_number(cut.low)}<={cut.scorer}<={_number(cut.high)}"
        elif cut.low is not None:
            name = f"{cut.scorer}>={_number(cut.low)}"
        else:
            name = f"{cut.scorer} any" if cut.high is None else f"{cut.scorer}<={_number(cut.high)}"
        return self._named(name, Rule(cut, dedup, self.tally.fixed))

    def _named(self, name: str, rule: Rule) -> tuple[str, Rule]:
        return name if rule.dedup == self.tally.base.dedup else f"{name} dedup {rule.dedup}", rule

    def measure(self, rules: Mapping[str, Rule], known: Sequence[Arm] = ()) -> list[Arm]:
        """Arms for `rules`. One that cannot be trained, or keeps what another does, says why it is skipped."""
        everything = [self.tally.base, *(arm.rule for arm in known), *rules.values()]
        by_shard = self.tally.yields(everything)
        totals = [sum(parts, Yield()) for parts in by_shard]
        whole = max(1.0, totals[0].tokens * self.scale.factor(self.tally.base))
        seen = {(total.identity, arm.unique_tokens): arm.id for arm, total in zip(known, totals[1:], strict=False)}
        arms = []
        for index, (name, rule) in enumerate(rules.items(), 1 + len(known)):
            kept = totals[index]
            unique = round(kept.tokens * self.scale.factor(rule))
            epochs = self._budget.tokens / unique if unique else math.inf
            skipped = None
            if not unique:
                skipped = "keeps nothing"
            elif (twin := seen.setdefault((kept.identity, unique), name)) != name:
                skipped = f"keeps the same text as {twin}"
            elif rule.cut and epochs > max(TRAINABLE_EPOCHS, 4 * self._budget.tokens / whole):
                skipped = f"keeps too little to train on ({percent(unique / whole)})"
            worth = round(float(effective(self._budget.tokens, unique))) if unique else 0
            interval = self.scale.interval(rule, by_shard[index])
            arms.append(
                Arm(name, rule, unique / whole, kept.documents, kept.tokens, unique, epochs, worth, interval, skipped)
            )
        return [replace(arm, copies=own) for arm, own in zip(arms, self._copies.count([*rules.values()]), strict=True)]

    def _automatic(self, whole: int) -> list[Threshold]:
        one_epoch = self._budget.tokens / max(1, whole)
        shares = list(SHARES_WHEN_AMPLE if one_epoch < 0.2 else SHARES)
        if one_epoch < 0.995:
            shares = [share for share in shares if abs(math.log(share / one_epoch)) > 0.1] + [one_epoch]
        return [Threshold(share, is_share=True) for share in sorted(shares, reverse=True)]

    def initial(self) -> list[Arm]:
        """The no-filter arm first, then each scorer's arms from loose to strict."""
        config, base = self._config, self.tally.base
        whole = sum(part.tokens for part in self.tally.yields([base])[0]) * self.scale.factor(base)
        rules: dict[str, Rule] = {}
        automatic: set[str] = set()
        for dedup in config.corpus.dedup:
            rules.update([self._named(NO_FILTER, replace(base, dedup=dedup))])
            for settings in config.filter.swept:
                thresholds = self._automatic(round(whole)) if settings.thresholds is None else settings.thresholds
                made = dict(self.rule(settings, threshold, dedup) for threshold in thresholds)
                rules.update(made)
                automatic.update(made if settings.thresholds is None else ())
        return self.ordered([arm for arm in self.measure(rules) if not (arm.skipped and arm.id in automatic)])

    def ordered(self, arms: Sequence[Arm]) -> list[Arm]:
        config = self._config
        scorers = [None, *(settings.label for settings in config.filter.swept)]

        def place(arm: Arm) -> tuple[int, int, int]:
            scorer = arm.rule.cut.scorer if arm.rule.cut else None
            return config.corpus.dedup.index(arm.rule.dedup), scorers.index(scorer), -arm.unique_tokens

        return sorted(arms, key=place)

    def joined(self, arms: Sequence[Arm], more: Sequence[Arm]) -> list[Arm]:
        """`arms`, and those of `more` that a search added to them."""
        added = self.measure({arm.id: arm.rule for arm in more if arm.id not in {known.id for known in arms}})
        return self.ordered([*arms, *(replace(arm, refined=True) for arm in added)])

    def settings_of(self, arm: Arm) -> SweptFilter | None:
        return next((one for one in self._config.filter.swept if arm.family and one.label == arm.family[0]), None)

    def at_share(self, like: Arm, share: float, known: Sequence[Arm]) -> Arm | None:
        """A new arm of `like`'s family, if refining is allowed there and the scores hold a new one."""
        settings, refine = self.settings_of(like), self._config.sweep.refine
        if settings is None or not (settings.thresholds is None if refine is None else refine):
            return None
        name, rule = self.rule(settings, Threshold(float(f"{share:.2g}"), is_share=True), like.rule.dedup)
        if name in {arm.id for arm in known}:
            return None
        arm = self.measure({name: rule}, known)[0]
        return None if arm.skipped else replace(arm, refined=True)

    @property
    def open_threshold(self) -> float:
        """The threshold of the main scorer at which it would keep everything."""
        scores = self.tally.distribution(self._config.filter, self.tally.base)[""]
        return float(scores.sign * scores.scores[-1])

    def control(self, like: Arm) -> Arm:
        """A random filter with the yield of `like`."""
        threshold = Threshold(min(like.share, 1.0), is_share=True)
        return self.measure({"random control": self.rule(CONTROL, threshold, self.tally.base.dedup)[1]})[0]
