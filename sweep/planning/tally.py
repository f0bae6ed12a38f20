"""The questions that can be asked of a scored corpus without reading its text again."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from keepline.errors import InputError
from keepline.files import digest, read_json, write_json
from keepline.filtering.corpus import Corpus
from keepline.filtering.dedup.duplicates import Preference, deduplicate
from keepline.filtering.dedup.item_index import Guarded
from keepline.filtering.rewrites import Rewrites
from keepline.filtering.scored import ScoredCorpus
from keepline.filtering.scorers.side_file import SideFile
from keepline.filtering.study_tokenizers import frozen_tokenizer
from keepline.filtering.tables.shard_table import ShardTable
from keepline.filtering.tables.yields import Distribution, Yield, count_records, distributions, yields_by_shard
from keepline.filtering.workspace import Workspace
from keepline.rules import Bounds, Cut, Portion, Rule
from keepline.sweep.config.settings import Config, ScoreSettings
from keepline.sweep.config.thresholds import BySource, Threshold

# The random filter of `sweep.control`, with a seed of its own so that it differs from a swept `random`.
CONTROL = ScoreSettings.model_validate({"score": {"random": 1_000_003}, "name": "control"})


def _open_cut(settings: ScoreSettings) -> Cut:
    return Cut(settings.label, exempt=settings.exempt, keep_missing=settings.missing == "keep")


def check_names(setting: str, names: Iterable[str], known: Sequence[str]) -> None:
    if unknown := sorted(set(names) - set(known)):
        near = difflib.get_close_matches(unknown[0].lower(), known, 1)
        hint = f"did you mean {near[0]}?" if near else f"there are {', '.join(known[:20])}"
        raise InputError(f"{setting}: no source is called {unknown[0]!r}; {hint}")


def _scores(threshold: Threshold, higher_is_better: bool) -> Bounds:
    if threshold.start is not None:
        return threshold.start, threshold.value
    return (threshold.value, None) if higher_is_better else (None, threshold.value)


def _bounds(distribution: Distribution, threshold: Threshold) -> Bounds:
    if not threshold.is_share:
        return _scores(threshold, distribution.sign < 0)
    loose = None if threshold.value == 1 else distribution.threshold(threshold.value)
    strict = None if threshold.start is None else distribution.threshold(threshold.start)
    return (strict, loose) if distribution.sign > 0 else (loose, strict)


class Tally:
    """Adds up a corpus's tables under the rules of one config. Each sum is cached.

    `rewrites` are set once the corpus's own tables can say whose they are.
    """

    def __init__(self, config: Config, workspace: Workspace, scored: ScoredCorpus) -> None:
        self._config, self._workspace, self.scored = config, workspace, scored
        self._distributions: dict[str, dict[str, Distribution]] = {}
        self._deduplicated: set[tuple[Path, str]] = set()
        self.rewrites: Rewrites | None = None

    @cached_property
    def _of_rewrites(self) -> Tally:
        assert self.rewrites
        return Tally(self._config, self._workspace, self.rewrites.scored)

    def of(self, portion: Portion) -> Tally:
        return self._of_rewrites if portion.rewritten else self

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

    @cached_property
    def sources(self) -> list[str]:
        return list(self.distribution(self._config.filter, Rule(dedup="none"), by_source=True))

    def by_source(self, settings: ScoreSettings, base: Rule) -> dict[str, Distribution]:
        """Each source's scores, best first by its own scorer."""
        return {
            name: self.distribution(self._config.filter_of(settings, name), base, by_source=True)[name]
            for name in self.distribution(settings, base, by_source=True)
        }

    def cuts_by_source(self, settings: ScoreSettings) -> bool:
        """Whether no one score can serve all sources."""
        own = (self._config.filter_of(settings, name) for name in self._config.corpus.sources)
        return settings.per_source or any(one is not settings for one in own)

    def cut(self, settings: ScoreSettings, threshold: Threshold, base: Rule) -> Cut:
        """Turn a threshold into bounds. A share is a share of the tokens that `base` keeps."""
        cut, config = _open_cut(settings), self._config
        if isinstance(threshold, BySource):
            check_names("by_source", dict(threshold.sources), list(config.corpus.sources) or self.sources)
            scores, given = self.by_source(settings, base), dict(threshold.sources)
            return replace(
                cut,
                by_source={
                    name: _bounds(one, given[name]) for name, one in scores.items() if name in given and len(one.scores)
                },
            )
        per_source = self.cuts_by_source(settings)
        if per_source and not threshold.is_share:
            raise InputError(
                "with per_source, or a source that has its own scorer, each source gets its own score; "
                "so give thresholds as shares, like 70%, or as {by_source: ...}"
            )
        if not threshold.is_share:
            low, high = _scores(threshold, settings.higher_is_better)
            return replace(cut, low=low, high=high)
        low, high = _bounds(self.distribution(settings, base)[""], threshold)
        sources = self.by_source(settings, base) if per_source else {}
        own = {source: _bounds(one, threshold) for source, one in sources.items() if len(one.scores)}
        return replace(cut, low=low, high=high, by_source=own)

    def key_of(self, question: str, text: Portion | Rule) -> str:
        portion = Portion.of(text)
        return digest(question, self.scored.key, repr(portion), repr(self._preference(portion.rule)))

    def yields(self, texts: Sequence[Portion | Rule]) -> list[list[Yield]]:
        """For each, its yield in each shard. Those that this study has not asked for before take one pass."""
        files = [self._workspace.cache / "yields" / f"{self.key_of('yield', text)}.json" for text in texts]
        if new := {file: Portion.of(text) for file, text in zip(files, texts, strict=True) if not file.exists()}:
            tables = self.tables_under(portion.rule for portion in new.values())
            for file, parts in zip(
                new, yields_by_shard(tables, list(new.values()), self._workspace.workers), strict=True
            ):
                write_json(file, [list(vars(part).values()) for part in parts])
        return [[Yield(*part) for part in read_json(file)] for file in files]

    def counts(self, rule: Rule) -> dict[str, int]:
        """Records by why they were set aside."""
        key, workers = self.key_of("counts", rule), self._workspace.workers
        return dict(self._workspace.cached(key, lambda: count_records(self.tables_under([rule]), rule, workers)))


def _check(config: Config, tally: Tally) -> None:
    corpus, swept = config.corpus, config.filter
    counts = tally.counts(Rule(dedup="none"))
    where = ", ".join(corpus.locations)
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
    for settings in (one for one in (*swept.swept, *swept.before) if one.exempt):
        check_names("filter.exempt", settings.exempt, list(corpus.sources) or tally.sources)
    for name, one in tally.by_source(swept, Rule(dedup="none")).items() if corpus.sources else ():
        if not len(one.scores) and name not in swept.exempt and swept.missing == "drop":
            raise InputError(
                f"no record of the source {name} has a score for {swept.label!r}; "
                f"give it a `score` of its own, or set filter.exempt: [{name}]"
            )


def score_corpus(config: Config, workspace: Workspace, guarded: Sequence[Guarded]) -> Tally:
    pools, main = config.corpus.pools, config.filter
    chosen = {one.label: one.score for one in (*main.swept, *main.before)}
    own = {name: source.score for name, source in config.corpus.sources.items() if source.score}
    sides = any(isinstance(one, SideFile) for one in (*chosen.values(), *own.values()))
    leave_out, downloads = config.evaluation_paths, config.corpus.downloads // len(pools)
    corpus = Corpus.joined(
        {
            name: Corpus.open(pool.reading, workspace, pool.sample or 1.0, pool.seed, leave_out, downloads, sides, name)
            for name, pool in pools.items()
        }
    )
    tokenizer = frozen_tokenizer(workspace, corpus, config.tokenizer)
    if config.sweep.control:
        chosen.setdefault(CONTROL.label, CONTROL.score)
    scorers = {name: one.prepare(workspace, corpus, tokenizer) for name, one in chosen.items()}
    prepared = {
        name: {main.label: one.prepare(workspace, corpus.sources[name], tokenizer)} for name, one in own.items()
    }
    tally = Tally(config, workspace, ScoredCorpus.of(workspace, corpus, tokenizer, scorers, guarded, prepared))
    _check(config, tally)
    return tally
