"""Apply a decision, or a given threshold, to the whole corpus."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keepline.errors import InputError, log
from keepline.files import digest, to_path
from keepline.filtering.readers.reach import reaches
from keepline.filtering.scored import ScoredCorpus
from keepline.filtering.scorers.base import require
from keepline.filtering.tables.shard_table import ShardTable
from keepline.filtering.workspace import Workspace
from keepline.filtering.writers.blend import BLEND, BlendPart
from keepline.filtering.writers.export_folder import MANIFEST, Mark, check_folder, claim_folder, write_export
from keepline.filtering.writers.tiering import WORK, Tiering
from keepline.filtering.writers.token_files import token_files
from keepline.locks import locked
from keepline.quantities import short
from keepline.rules import Cut, Portion, Rule
from keepline.sweep.commands.session import Session
from keepline.sweep.config.settings import Config
from keepline.sweep.method.arms import Arm
from keepline.sweep.method.sampling import apportion
from keepline.sweep.planning.candidates import Candidate, Candidates
from keepline.sweep.planning.plan import Plan
from keepline.sweep.planning.rewriting import open_rewrites
from keepline.sweep.planning.scale import open_pool
from keepline.sweep.planning.tally import Tally, check_names
from keepline.sweep.reporting import summary
from keepline.sweep.study.basis import DECISION
from keepline.sweep.study.store import Study
from keepline.sweep.study.tabular import frame

if TYPE_CHECKING:
    import pandas as pd

    from keepline.filtering.datatrove_filter import KeeplineFilter

EXPORT_FORMAT = 1
TOKENS = "tokens"


@dataclass(frozen=True)
class Export:
    folder: Path
    manifest: dict[str, Any]
    notes: list[str]

    @property
    def tiers(self) -> pd.DataFrame:
        return frame([{"tier": name, **counts} for name, counts in self.manifest["tiers"].items()])


def _chosen(config: Config, plan: Plan, candidates: Candidates) -> tuple[Arm, list[str]]:
    if config.export.threshold:
        (arm,) = candidates.measure(
            [candidates.candidate(config.filter, config.export.threshold, config.corpus.dedup[0])]
        )
        if not arm.unique_tokens or (arm.plan.weights and not arm.parts):
            raise InputError(f"export.threshold: {arm.id} {arm.skipped}; `keepline plan` shows what the scores are")
        return arm, []
    if not (stored := plan.answers.last_decision):
        raise InputError(f"{config.out} holds no decision; finish `keepline run` first, or give export.threshold=VALUE")
    plan.answers.require(DECISION, ", or give export.threshold=VALUE")
    doubt = [f"The verdict was unresolved: {'; '.join(stored.doubts)}."] if stored.doubts else []
    return candidates.measure([Candidate(stored.id, stored.rule, stored.plan)])[0], doubt + summary.about_recounts(plan)


def _lower_cuts(config: Config, candidates: Candidates, rule: Rule) -> tuple[Cut, ...]:
    settings = config.filter.swept_by(rule.cut)
    tiers = [candidates.candidate(settings, threshold, rule.dedup) for threshold in config.export.tiers]
    kept, *sizes = (candidates.pool_tokens(own) for own in (rule, *(tier.rule for tier in tiers)))
    for tier, size in zip(tiers, sizes, strict=True):
        if size <= kept:
            raise InputError(f"export.tiers: {tier.name} is no looser than what is kept, so its tier would be empty")
    by_size = {size: tier.rule.cut for tier, size in zip(tiers, sizes, strict=True) if tier.rule.cut}
    return tuple(by_size[size] for size in sorted(by_size))


def _whole_corpus(config: Config, workspace: Workspace, plan: Plan) -> ScoredCorpus:
    """The pool, scored by the tokenizer and scorers that the study froze."""
    if not config.corpus.has_larger_pool:
        return plan.scored
    log.info("Scoring the whole pool")
    scored, pool = plan.scored, open_pool(config, workspace)
    return ScoredCorpus.of(workspace, pool, scored.tokenizer, scored.scorers, plan.guarded, scored.own_scorers)


def _folders(arm: Arm) -> dict[str, Portion]:
    """A folder of token files for each portion that the plan draws from."""
    if not arm.parts:
        return {TOKENS: Portion(arm.rule)}
    folders: dict[str, Portion] = {}
    for part in arm.parts:
        if part.portion not in folders.values():
            words = re.findall(r"[A-Za-z0-9]+", f"{part.name[:60]} {'anneal' * part.phase}")
            folders["-".join([f"{TOKENS}/{len(folders)}", *words])] = part.portion
    return folders


def _blend(arm: Arm, folders: Mapping[str, Portion], tokens: int) -> list[BlendPart]:
    counts, places = apportion(tokens, [part.share for part in arm.drawn]), list(folders.values())
    return [
        BlendPart(part.name, part.source, part.phase, list(folders)[places.index(part.portion)], count)
        for part, count in zip(arm.drawn, counts, strict=True)
    ]


def _rewritten(session: Session, tally: Tally, plan: Plan, arm: Arm) -> list[ShardTable]:
    """The tables of the real run's rewrites, if the plan draws any and the user has them."""
    config, settings = session.config, session.config.corpus.rewrites
    if not (arm.plan.rewrites and settings and (path := config.export.rewrites or settings.path)):
        return []
    tally.rewrites = open_rewrites(config, session.workspace, tally, plan.guarded, path)
    portion = next(part.portion for part in arm.parts if part.portion.rewritten)
    return tally.of(portion).tables_under([portion.rule])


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
    for location in _locations([inputs, list(config.export.rewrites or ())]):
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
    own = job.tokens
    tokens = own and {
        "format": layout,
        "dtype": own.layout.dtype.name,
        "start_token": own.start_token,
        "end_token": own.end_token,
    }
    return about | {"tokenizer": Path(tokenizer).name, "token_files": tokens}


def export_study(session: Session) -> Export:
    config, study, workspace, settings = session.config, session.study, session.workspace, session.config.export
    folder = _folder(config, study)
    plan, candidates = session.plan()
    arm, notes = _chosen(config, plan, candidates)
    tokenizer, layout, ends = plan.scored.tokenizer, settings.tokens, (settings.end_token, settings.start_token)
    tokens = token_files(workspace, tokenizer, config.tokenizer, layout, *ends) if layout else None
    tally = Tally(config, workspace, whole := _whole_corpus(config, workspace, plan))
    tables, folders = tally.tables_under([arm.rule]) + _rewritten(session, tally, plan, arm), _folders(arm)
    lacks_rewrites = arm.plan.rewrites and not tables[-1].rewritten
    blend = [] if lacks_rewrites else _blend(arm, folders, plan.budget.tokens)
    job = Tiering(
        arm.rule, _lower_cuts(config, candidates, arm.rule), tokens, settings.ids_only, folder, folders, blend
    )
    about = _about(arm.id, job, tokenizer, layout)
    inputs = whole.key, [path.name for path in tables[0].duplicates.values()], [one.shard.names for one in tables]
    drawn = (
        [repr(folders), repr(blend), tally.rewrites and tally.rewrites.scored.key]
        if tokens or arm.plan.rewrites
        else []
    )

    log.info("Writing tiers")
    with locked(folder / WORK, study.out):
        mark = Mark(study.state.id, digest(about, inputs, job.ids_only, *drawn), arm.id, job.ids_only)
        if replaced := claim_folder(folder, mark, workspace.workers):
            notes.append(f"This replaces the study's earlier export there, at {replaced}.")
        about["passed_over"] = dict(whole.corpus.listing.passed_over)
        manifest = write_export(job, tables, about, workspace.workers)
    if any(pool.total_tokens and not (pool.pool or pool.sample) for pool in config.corpus.pools.values()):
        notes.append("This is the sample alone. Name the pool's files in corpus.pool to export all of it.")
    if lacks_rewrites:
        notes.append(
            f"There is no blend yet: rewrite {short(arm.rewritten_tokens)} tokens of the `lower` tier, "
            "name the result in export.rewrites, and export again."
        )
    elif tokens and not job.ids_only:
        notes.append(f"{BLEND} says how the real run draws from the token files.")
    elif arm.plan.weights or arm.plan.extra:
        notes.append(f"Tiers hold the cut alone. Set export.tokens to get the whole plan, as token files and {BLEND}.")
    return Export(folder, manifest, notes + summary.about_listing(whole.corpus.listing, MANIFEST))


def filter_step(source: str, exclusion_writer: Any, session: Session) -> KeeplineFilter:
    require("datatrove")
    from keepline.filtering.datatrove_filter import KeeplineFilter

    if (names := list(session.config.corpus.pools)) != [""] and not source:
        raise InputError(f"say which source the pipeline reads, as in source={names[0]!r}")
    check_names("source", [source], names)
    plan, candidates = session.plan()
    arm, _ = _chosen(session.config, plan, candidates)
    parts = [(folder, one) for folder, one in _folders(arm).items() if arm.parts and not one.rewritten]
    return KeeplineFilter(plan.scored, arm.rule, parts, source, exclusion_writer)
