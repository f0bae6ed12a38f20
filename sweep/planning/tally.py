"""The questions that can be asked of a scored corpus without reading its text again."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from keepline.errors import InputError
from keepline.files import digest, read_json, write_json
from keepline.filtering.corpus import Corpus
from keepline.filtering.dedup.duplicates import Preference, deduplicate
from keepline.filtering.dedup.item_index import Guarded
from keepline.filtering.scored import ScoredCorpus
from keepline.filtering.scorers.side_file import SideFile
from keepline.filtering.study_tokenizers import frozen_tokenizer
from keepline.filtering.tables.shard_table import ShardTable
from keepline.filtering.tables.yields import Distribution, Yield, count_records, distributions, yields_by_shard
from keepline.filtering.workspace import Workspace
from keepline.rules import Bounds, Cut, Rule, Tier
from keepline.sweep.config.settings import Config, ScoreSettings
from keepline.sweep.config.thresholds import Threshold

# The random filter of `sweep.control`, with a seed of its own so that it differs from a swept `random`.
CONTROL = ScoreSettings.model_validate({"score": {"random": 1_000_003}, "name": "control"})


def _open_cut(settings: ScoreSettings) -> Cut:
    return Cut(settings.label, exempt=settings.exempt, keep_missing=settings.missing == "keep")


def _bounds(distribution: Distribution, threshold: Threshold) -> Bounds:
    loose = None if threshold.value == 1 else distribution.threshold(threshold.value)
    strict = None if threshold.start is None else distribution.threshold(threshold.start)
    return (strict, loose) if distribution.sign > 0 else (loose, strict)


class Tally:
    """Adds up a corpus's tables under the rules of one config. Each sum is cached."""

    def __init__(self, config: Config, workspace: Workspace, scored: ScoredCorpus) -> None:
        self._config, self._workspace, self.scored = config, workspace, scored
        self._distributions: dict[str, dict[str, Distribution]] = {}
        self._deduplicated: set[tuple[Path, str]] = set()

    def _preference(self, rule: Rule) -> Preference:
        """Without a filter, the copies that stay are those of the main scorer's thresholds."""
        filters = self._config.filter
        cut = rule.cut or _open_cut(filters)
        settings = next(one for one in (*filters.swept, *filters.before, CONTROL) if one.label == cut.scorer)
        return Preference.of(cut, settings.higher_is_better, rule.fixed)

    def tables_under(self, rules: Iterable[Rule]) -> list[ShardTable]:
        """The shards' tables, with the duplicates under each of `rules` marked."""
        folders = {}
        for rule in (rule for rule in rules if rule.dedup != "none"):
            preference = self._preference(rule)
            folders[repr(rule)] = folder = (
                self._workspace.cache / "duplicates" / digest(self.scored.key, repr(preference))
            )
            if (folder, rule.dedup) not in self._deduplicated:
                deduplicate(
                    self._workspace, self.scored.shard_tables, rule.dedup, preference, self.scored.tokenizer, folder
                )
                self._deduplicated.add((folder, rule.dedup))
        return [replace(table, duplicates=folders) for table in self.scored.shard_tables]

    @cached_property
    def fixed(self) -> tuple[Cut, ...]:
        cuts: tuple[Cut, ...] = ()
        for settings in self._config.filter.before:
            cuts += (self.cut(settings, settings.threshold, Rule(None, self._config.corpus.dedup[0], cuts)),)
        return cuts

    @property
    def base(self) -> Rule:
        """The no-filter arm's rule."""
        return Rule(None, self._config.corpus.dedup[0], self.fixed)

    def distribution(self, settings: ScoreSettings, base: Rule, by_source: bool = False) -> dict[str, Distribution]:
        rule = replace(base, cut=_open_cut(settings))
        question = (rule, settings.higher_is_better, by_source)
        key = digest(self.scored.key, repr(question))
        if key not in self._distributions:
            cache = self._workspace.cache / "histograms" / f"{key}.parquet"
            self._distributions[key] = distributions(
                self.tables_under([rule]), *question, self._workspace.workers, cache
            )
        found = self._distributions[key]
        if not any(len(one.scores) for one in found.values()):
            raise InputError(f"no document is left for {settings.label} to cut; loosen filter.before or filter.exempt")
        return found

    def cut(self, settings: ScoreSettings, threshold: Threshold, base: Rule) -> Cut:
        """Turn a threshold into bounds. A share is a share of the tokens that `base` keeps."""
        cut = _open_cut(settings)
        if not threshold.is_share:
            if settings.per_source:
                raise InputError(
                    "with per_source each source gets its own score, so give thresholds as shares, like 70%"
                )
            if threshold.start is not None:
                return replace(cut, low=threshold.start, high=threshold.value)
            return (
                replace(cut, low=threshold.value) if settings.higher_is_better else replace(cut, high=threshold.value)
            )
        low, high = _bounds(self.distribution(settings, base)[""], threshold)
        sources = self.distribution(settings, base, by_source=True) if settings.per_source else {}
        own = {source: _bounds(one, threshold) for source, one in sources.items() if len(one.scores)}
        return replace(cut, low=low, high=high, by_source=own)

    def key_of(self, question: str, rule: Rule) -> str:
        return digest(question, self.scored.key, repr(rule), repr(self._preference(rule)))

    def yields(self, rules: Sequence[Rule], tier: Tier = Tier.KEPT) -> list[list[Yield]]:
        """For each rule, its yield in each shard. Those that this study has not asked for before take one pass."""
        files = [self._workspace.cache / "yields" / f"{self.key_of(tier.name, rule)}.json" for rule in rules]
        if new := {file: rule for file, rule in zip(files, rules, strict=True) if not file.exists()}:
            found = yields_by_shard(self.tables_under(new.values()), list(new.values()), self._workspace.workers, tier)
            for file, parts in zip(new, found, strict=True):
                write_json(file, [list(vars(part).values()) for part in parts])
        return [[Yield(*part) for part in read_json(file)] for file in files]

    def counts(self, rule: Rule) -> dict[str, int]:
        """Records by why they were set aside."""
        key, workers = self.key_of("counts", rule), self._workspace.workers
        return dict(self._workspace.cached(key, lambda: count_records(self.tables_under([rule]), rule, workers)))


def _check(config: Config, tally: Tally) -> None:
    corpus, swept = config.corpus, config.filter
    counts = tally.counts(Rule(dedup="none"))
    where = ", ".join(corpus.path)
    if not counts["usable"]:
        mend = "raise corpus.sample" if counts["unsampled"] else "check corpus.text_field"
        raise InputError(f"{where} gave no document with text in {corpus.text_field!r}; {mend}")
    if counts["overlap"] == counts["usable"]:
        raise InputError(f"every document in {where} overlaps an evaluation; judge on text that is not in the corpus")
    if corpus.source_field and not counts["with_source"]:
        raise InputError(f"no record in {where} has the field {corpus.source_field!r}; mend corpus.source_field")
    for name in tally.scored.scorers:
        if counts[f"unscored:{name}"] == counts["usable"]:
            raise InputError(
                f"no record in {where} has a score for {name!r}; `keepline init` lists the fields that hold numbers"
            )
    for settings in (*swept.swept, *swept.before):
        if settings.exempt:
            sources = tally.distribution(settings, Rule(dedup="none"), by_source=True)
            if unknown := set(settings.exempt) - set(sources):
                raise InputError(
                    f"filter.exempt: no source is called {min(unknown)!r}; there are {', '.join(list(sources)[:20])}"
                )


def score_corpus(config: Config, workspace: Workspace, guarded: Sequence[Guarded]) -> Tally:
    settings = config.corpus
    chosen = {one.label: one.score for one in (*config.filter.swept, *config.filter.before)}
    sides = any(isinstance(one, SideFile) for one in chosen.values())
    sample, leave_out = settings.sample or 1.0, config.evaluation_paths
    corpus = Corpus.open(settings.reading, workspace, sample, settings.seed, leave_out, settings.downloads, sides)
    tokenizer = frozen_tokenizer(workspace, corpus, config.tokenizer)
    if config.sweep.control:
        chosen.setdefault(CONTROL.label, CONTROL.score)
    scorers = {name: one.prepare(workspace, corpus, tokenizer) for name, one in chosen.items()}
    _check(config, tally := Tally(config, workspace, ScoredCorpus.of(workspace, corpus, tokenizer, scorers, guarded)))
    return tally
