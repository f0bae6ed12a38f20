"""Apply a decision, or a given threshold, to the whole corpus."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keepline.filtering import overlap
from keepline.filtering.corpus import Corpus
from keepline.filtering.errors import InputError
from keepline.filtering.export_folder import write_export
from keepline.filtering.rules import Cut, Rule
from keepline.filtering.store import digest, place
from keepline.filtering.tiering import Tiering
from keepline.filtering.token_files import token_files
from keepline.sweep.evaluations import load_evaluation
from keepline.sweep.plan import Plan, make_plan
from keepline.sweep.progress import log
from keepline.sweep.quantities import short
from keepline.sweep.run import Session
from keepline.sweep.scale import pool_reading
from keepline.sweep.scored import Scored, tabulate
from keepline.sweep.study import Study
from keepline.sweep.tabular import frame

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
    decision = study.read("decision.json")
    if not decision:
        raise InputError(f"{study.out} holds no decision; finish `keepline run` first, or give export.threshold=VALUE")
    if decision["question"] != plan.question_key:
        budget = decision["budget"]
        raise InputError(
            f"the decision in {study.out} is for another corpus, filter or budget "
            f"({short(budget['params'])} parameters on {short(budget['tokens'])} tokens); "
            "give the settings that `run` had, run it again, or give export.threshold=VALUE"
        )
    doubt = [f"The verdict was unresolved: {'; '.join(decision['doubts'])}."] if decision["doubts"] else []
    return decision["id"], Rule.from_json(decision["rule"]), doubt


def _lower_cuts(plan: Plan, rule: Rule) -> tuple[Cut, ...]:
    config = plan.config
    settings = next((one for one in config.filter.swept if rule.cut and one.label == rule.cut.scorer), config.filter)
    rules = dict(plan.candidates.rule(settings, threshold, rule.dedup) for threshold in config.export.tiers)
    kept, *arms = plan.candidates.measure({"": rule} | rules)
    for arm in arms:
        if arm.unique_tokens <= kept.unique_tokens:
            raise InputError(f"export.tiers: {arm.id} is no looser than what is kept, so its tier would be empty")
    return tuple(arm.rule.cut for arm in sorted(arms, key=lambda arm: arm.unique_tokens) if arm.rule.cut)


def _whole_corpus(scored: Scored) -> Scored:
    """The pool, scored by the tokenizer and scorers that the study froze."""
    settings = scored.config.corpus
    if not (settings.pool or settings.sample):
        return scored
    log.info("Scoring the whole pool")
    pool = Corpus.open(pool_reading(scored), scored.corpus.storage, scored.corpus.workers)
    return tabulate(scored.config, pool, scored.tokenizer, scored.scorers)


def export_study(session: Session) -> Export:
    config, study = session.config, session.study
    folder = place(config.export.path) if config.export.path else study.storage / "export"
    for location in (*config.corpus.path, *(config.corpus.pool or ())):
        if f"{config.export.path}/".startswith(f"{location.rstrip('/')}/"):
            raise InputError("export.path must be a folder outside the corpus")
    plan = make_plan(config, study, session.workers)
    name, rule, notes = _chosen(plan, study)
    layout, corpus = config.export.tokens, plan.scored.corpus
    tokens = token_files(corpus, config.tokenizer, layout, config.export.end_token) if layout else None
    job = Tiering(rule, _lower_cuts(plan, rule), tokens, config.export.ids_only, folder)

    evaluations = [load_evaluation(name, settings) for name, settings in config.eval.items()]
    sets = sorted({overlap.save_ngrams(one.documents, study.storage) for one in evaluations if one.documents})
    whole = _whole_corpus(plan.scored)
    whole = whole.without_overlap(sets)
    if config.corpus.total_tokens and not (config.corpus.pool or config.corpus.sample):
        notes.append("This is the sample alone. Name the pool's files in corpus.pool to export all of it.")

    about: dict[str, Any] = {"format": EXPORT_FORMAT, "arm": name, "rule": asdict(rule)}
    about["lower_cuts"] = list(map(asdict, job.lower))
    about["tokenizer"] = Path(whole.tokenizer).name
    about["token_files"] = job.tokens and {
        "format": config.export.tokens,
        "dtype": job.tokens.layout.dtype.name,
        "end_token": job.tokens.end_token,
    }
    log.info("Writing tiers")
    key = digest(about, whole.key, [shard.names for shard in whole.corpus.shards], sets, job.ids_only)
    return Export(folder, write_export(job, whole.views, key, about, session.workers), notes)
