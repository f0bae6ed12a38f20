"""Apply a decision, or a given threshold, to the whole corpus."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keepline.errors import InputError, log
from keepline.files import digest, to_path
from keepline.filtering.readers.reach import reaches
from keepline.filtering.scored import ScoredCorpus
from keepline.filtering.workspace import Workspace
from keepline.filtering.writers.export_folder import MANIFEST, Mark, check_folder, claim_folder, write_export
from keepline.filtering.writers.tiering import WORK, Tiering
from keepline.filtering.writers.token_files import token_files
from keepline.locks import locked
from keepline.rules import Cut, Rule
from keepline.sweep.commands.session import Session
from keepline.sweep.config.settings import Config
from keepline.sweep.planning.candidates import Candidates
from keepline.sweep.planning.plan import Plan
from keepline.sweep.planning.scale import open_pool
from keepline.sweep.planning.tally import Tally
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


def _chosen(config: Config, plan: Plan, candidates: Candidates) -> tuple[str, Rule, list[str]]:
    if config.export.threshold:
        name, rule = candidates.rule(config.filter, config.export.threshold, config.corpus.dedup[0])
        if not candidates.measure({name: rule})[0].unique_tokens:
            raise InputError(f"export.threshold: {name} keeps nothing; `keepline plan` shows what the scores are")
        return name, rule, []
    if not (stored := plan.answers.last_decision):
        raise InputError(f"{config.out} holds no decision; finish `keepline run` first, or give export.threshold=VALUE")
    plan.answers.require(DECISION, ", or give export.threshold=VALUE")
    doubt = [f"The verdict was unresolved: {'; '.join(stored.doubts)}."] if stored.doubts else []
    return stored.id, stored.rule, doubt + summary.about_recounts(plan)


def _lower_cuts(config: Config, candidates: Candidates, rule: Rule) -> tuple[Cut, ...]:
    settings = next((one for one in config.filter.swept if rule.cut and one.label == rule.cut.scorer), config.filter)
    rules = dict(candidates.rule(settings, threshold, rule.dedup) for threshold in config.export.tiers)
    kept, *arms = candidates.measure({"": rule} | rules)
    for arm in arms:
        if arm.unique_tokens <= kept.unique_tokens:
            raise InputError(f"export.tiers: {arm.id} is no looser than what is kept, so its tier would be empty")
    return tuple(arm.rule.cut for arm in sorted(arms, key=lambda arm: arm.unique_tokens) if arm.rule.cut)


def _whole_corpus(config: Config, workspace: Workspace, plan: Plan) -> ScoredCorpus:
    """The pool, scored by the tokenizer and scorers that the study froze."""
    if not (config.corpus.pool or config.corpus.sample):
        return plan.scored
    log.info("Scoring the whole pool")
    return ScoredCorpus.of(
        workspace, open_pool(config, workspace), plan.scored.tokenizer, plan.scored.scorers, plan.guarded
    )


def _locations(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _locations(item)
    elif isinstance(value, str) and (value.startswith("/") or "://" in value):
        yield value


def _folder(config: Config, study: Study) -> Path:
    """Where the export goes, once it is known to lie apart from all that the config reads."""
    folder = to_path(config.export.path) if config.export.path else study.export
    inputs = config.model_dump(mode="json", include={"corpus", "tokenizer", "filter", "eval", "audit"})
    for location in _locations(inputs):
        if reaches(location, str(folder)):
            raise InputError(
                f"an export to {folder} could overwrite or add to {location}, which this study reads; "
                "set export.path to a folder outside the corpus"
            )
    check_folder(folder, study.state.id, config.export.ids_only)
    return folder


def _about(name: str, job: Tiering, tokenizer: str, layout: str | None) -> dict[str, Any]:
    """What the manifest says of how the export was made."""
    about = {"format": EXPORT_FORMAT, "arm": name, "rule": asdict(job.rule), "lower_cuts": list(map(asdict, job.lower))}
    tokens = job.tokens and {"format": layout, "dtype": job.tokens.layout.dtype.name, "end_token": job.tokens.end_token}
    return about | {"tokenizer": Path(tokenizer).name, "token_files": tokens}


def export_study(session: Session) -> Export:
    config, study, workspace, settings = session.config, session.study, session.workspace, session.config.export
    folder = _folder(config, study)
    plan, candidates = session.plan()
    name, rule, notes = _chosen(config, plan, candidates)
    tokenizer, layout = plan.scored.tokenizer, settings.tokens
    tokens = token_files(workspace, tokenizer, config.tokenizer, layout, settings.end_token) if layout else None
    job = Tiering(rule, _lower_cuts(config, candidates, rule), tokens, settings.ids_only, folder)
    whole = _whole_corpus(config, workspace, plan)
    tables, about = Tally(config, workspace, whole).tables_under([rule]), _about(name, job, tokenizer, layout)
    inputs = whole.key, [path.name for path in tables[0].duplicates.values()], [one.shard.names for one in tables]

    log.info("Writing tiers")
    with locked(folder / WORK, study.out):
        mark = Mark(study.state.id, digest(about, inputs, job.ids_only), name, job.ids_only)
        if replaced := claim_folder(folder, mark, workspace.workers):
            notes.append(f"This replaces the study's earlier export there, at {replaced}.")
        about["passed_over"] = dict(whole.corpus.listing.passed_over)
        manifest = write_export(job, tables, about, workspace.workers)
    if config.corpus.total_tokens and not (config.corpus.pool or config.corpus.sample):
        notes.append("This is the sample alone. Name the pool's files in corpus.pool to export all of it.")
    return Export(folder, manifest, notes + summary.about_listing(whole.corpus.listing, MANIFEST))
