"""Apply a decision, or a given threshold, to the whole corpus."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keepline.errors import InputError, log
from keepline.files import digest, to_path
from keepline.filtering.readers.reach import reaches
from keepline.filtering.writers.export_folder import MANIFEST, Mark, check_folder, claim_folder, write_export
from keepline.filtering.writers.tiering import WORK, Tiering
from keepline.filtering.writers.token_files import token_files
from keepline.locks import locked
from keepline.rules import Cut, Rule
from keepline.sweep.commands.run import Session
from keepline.sweep.config.settings import Config
from keepline.sweep.planning.plan import Plan, make_plan
from keepline.sweep.planning.scale import open_pool
from keepline.sweep.planning.tally import ScoredCorpus, tabulate
from keepline.sweep.reporting import summary
from keepline.sweep.study.basis import DECISION
from keepline.sweep.study.store import Study
from keepline.sweep.study.tabular import frame

if TYPE_CHECKING:
    import pandas as pd

EXPORT_FORMAT = 1


@dataclass(frozen=True)
class Export:
    folder: Path
    manifest: dict[str, Any]
    notes: list[str]

    @property
    def tiers(self) -> "pd.DataFrame":
        return frame([{"tier": name, **counts} for name, counts in self.manifest["tiers"].items()])


def _chosen(plan: Plan, study: Study) -> tuple[str, Rule, list[str]]:
    config = plan.config
    if config.export.threshold:
        name, rule = plan.candidates.rule(config.filter, config.export.threshold, plan.scored.base.dedup)
        if not plan.candidates.measure({name: rule})[0].unique_tokens:
            raise InputError(f"export.threshold: {name} keeps nothing; `keepline plan` shows what the scores are")
        return name, rule, []
    if not (stored := plan.answers.last_decision):
        raise InputError(f"{study.out} holds no decision; finish `keepline run` first, or give export.threshold=VALUE")
    if not plan.answers.decision:
        raise InputError(
            f"the decision in {study.out} is for another {plan.answers.change(DECISION)}; "
            "give the settings that `run` had, run it again, or give export.threshold=VALUE"
        )
    doubt = [f"The verdict was unresolved: {'; '.join(stored.doubts)}."] if stored.doubts else []
    return stored.id, stored.rule, doubt + plan.notes


def _lower_cuts(plan: Plan, rule: Rule) -> tuple[Cut, ...]:
    config = plan.config
    settings = next((one for one in config.filter.swept if rule.cut and one.label == rule.cut.scorer), config.filter)
    rules = dict(plan.candidates.rule(settings, threshold, rule.dedup) for threshold in config.export.tiers)
    kept, *arms = plan.candidates.measure({"": rule} | rules)
    for arm in arms:
        if arm.unique_tokens <= kept.unique_tokens:
            raise InputError(f"export.tiers: {arm.id} is no looser than what is kept, so its tier would be empty")
    return tuple(arm.rule.cut for arm in sorted(arms, key=lambda arm: arm.unique_tokens) if arm.rule.cut)


def _whole_corpus(plan: Plan) -> ScoredCorpus:
    """The pool, scored by the tokenizer and scorers that the study froze."""
    scored, settings = plan.scored, plan.config.corpus
    if not (settings.pool or settings.sample):
        return scored
    log.info("Scoring the whole pool")
    return tabulate(plan.config, open_pool(scored), scored.tokenizer, scored.scorers, plan.guarded)


def _locations(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _locations(item)
    elif isinstance(value, str) and (value.startswith("/") or "://" in value):
        yield value


def _folder(config: Config, study: Study) -> Path:
    """Where the export goes, once it is known to lie apart from all that the config reads."""
    folder = to_path(config.export.path) if config.export.path else study.storage / "export"
    inputs = config.model_dump(mode="json", include={"corpus", "tokenizer", "filter", "eval", "audit"})
    for location in _locations(inputs):
        if reaches(location, str(folder)):
            raise InputError(
                f"an export to {folder} could overwrite or add to {location}, which this study reads; "
                "set export.path to a folder outside the corpus"
            )
    check_folder(folder, study.state.id, config.export.ids_only)
    return folder


def export_study(session: Session) -> Export:
    config, study = session.config, session.study
    folder = _folder(config, study)
    plan = make_plan(config, study, session.workers)
    name, rule, notes = _chosen(plan, study)
    layout, corpus = config.export.tokens, plan.scored.corpus
    tokens = token_files(corpus, config.tokenizer, layout, config.export.end_token) if layout else None
    job = Tiering(rule, _lower_cuts(plan, rule), tokens, config.export.ids_only, folder)
    whole = _whole_corpus(plan)
    notes += summary.about_listing(whole.corpus.listing, MANIFEST)
    if config.corpus.total_tokens and not (config.corpus.pool or config.corpus.sample):
        notes.append("This is the sample alone. Name the pool's files in corpus.pool to export all of it.")

    about: dict[str, Any] = {"format": EXPORT_FORMAT, "arm": name, "rule": asdict(rule)}
    about["lower_cuts"] = list(map(asdict, job.lower))
    about["tokenizer"] = Path(whole.tokenizer).name
    about["token_files"] = tokens and {
        "format": layout,
        "dtype": tokens.layout.dtype.name,
        "end_token": tokens.end_token,
    }
    log.info("Writing tiers")
    shard_tables = whole.tables_under([rule])
    tables = (
        whole.key,
        [found.name for found in shard_tables[0].duplicates.values()],
        [shard_table.shard.names for shard_table in shard_tables],
    )
    mark = Mark(study.state.id, digest(about, tables, job.ids_only), name, job.ids_only)
    about["passed_over"] = dict(whole.corpus.listing.passed_over)
    with locked(folder / WORK, study.out):
        if replaced := claim_folder(folder, mark, session.workers):
            notes.append(f"This replaces the study's earlier export there, at {replaced}.")
        return Export(folder, write_export(job, shard_tables, about, session.workers), notes)
