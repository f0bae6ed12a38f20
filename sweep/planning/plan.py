"""Steps one to three of the method: fix the budget, measure each candidate's yield, and work out its epochs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keepline.errors import InputError
from keepline.files import digest
from keepline.filtering.dedup.item_index import Guarded
from keepline.filtering.scored import ScoredCorpus
from keepline.filtering.study_tokenizers import frozen_tokenizer
from keepline.filtering.text.encoders import load_encoder
from keepline.filtering.workspace import Workspace
from keepline.quantities import short
from keepline.sweep.config.settings import Config
from keepline.sweep.evaluations.sets import load_evaluation, weights_of
from keepline.sweep.forecasting.budget_map import Point
from keepline.sweep.forecasting.forecast import Question
from keepline.sweep.forecasting.outlook import Outlook, outlook
from keepline.sweep.forecasting.search import first_seeds, first_trials
from keepline.sweep.method.arms import Arm
from keepline.sweep.method.budget import Budget, best_split
from keepline.sweep.method.ladder import Ladder, choose_ladder, trials_wanted
from keepline.sweep.method.pace import Pace
from keepline.sweep.method.sampling import ANNEAL_SHARES
from keepline.sweep.method.suite import Evaluation, Suite
from keepline.sweep.method.trials import Trial
from keepline.sweep.planning.allowance import Machine, paced_ladder
from keepline.sweep.planning.audit import Audit
from keepline.sweep.planning.candidates import Candidates
from keepline.sweep.planning.rewriting import open_rewrites, rewriter_version
from keepline.sweep.planning.scale import Scale, measure_scale
from keepline.sweep.planning.tally import Tally, score_corpus
from keepline.sweep.study.basis import Basis
from keepline.sweep.study.migrations import Present
from keepline.sweep.study.records import Answers
from keepline.sweep.study.store import Study
from keepline.sweep.study.tabular import frame
from keepline.trainers.shapes import GRID, Shape

if TYPE_CHECKING:
    import pandas as pd

MAX_TRIALS = 5000


@dataclass(frozen=True)
class Outline:
    """What a sweep on `ladder` starts with, what it is likely to spend in all, and how sure it can become."""

    ladder: Ladder
    first_trials: Sequence[Trial]
    likely_flops: float
    outlook: Outlook
    pace: Pace

    def to_json(self, budget: Budget) -> dict[str, Any]:
        ladder = self.ladder
        return {
            "device": "cpu" if self.pace.kind == "cpu" else "gpu",
            "device_name": self.pace.name,
            "likely_seconds": self.pace.seconds(self.likely_flops),
            "allowance": ladder.allowance,
            "likely_flops": self.likely_flops,
            "at_real_budget": ladder.is_real,
            "beyond": budget.flops / ladder.top.flops,
            "rungs": [asdict(ladder.top) | {"flops": ladder.top.flops}],
            "outlook": asdict(self.outlook),
            "first_trials": [
                {"arm": trial.arm.id, "seed": trial.seed, "params": trial.rung.params, "tokens": trial.rung.tokens}
                | {"unique_tokens": trial.unique_tokens, "flops": trial.rung.flops}
                for trial in self.first_trials
            ],
        }


@dataclass(frozen=True, repr=False)
class Plan:
    """`outline` is None when no sweep can run, and `obstacle` then says why. `counts` are of records, by their fate.

    `guarded` is the evaluation text that is kept out of every arm. `answers` is what the study has found before, and
    `recounts` has the earlier and the present U of each arm whose count has moved since.
    """

    budget: Budget
    compute_only: bool
    scored: ScoredCorpus
    counts: Mapping[str, int]
    scale: Scale
    all_arms: Sequence[Arm]
    shapes: Sequence[Shape]
    evaluations: Sequence[Evaluation]
    guarded: Sequence[Guarded]
    outline: Outline | None
    obstacle: str | None
    answers: Answers
    recounts: Mapping[str, tuple[int, int]]
    audit: Audit | None = None

    @property
    def documents(self) -> int:
        """Records read."""
        return sum(self.counts[status] for status in ("usable", "empty", "no_text", "broken"))

    @property
    def trainable(self) -> list[Arm]:
        return [arm for arm in self.all_arms if not arm.skipped and not arm.refined]

    @property
    def arms(self) -> pd.DataFrame:
        """The yield table."""
        columns = ("id", "threshold", "share", "documents", "unique_tokens", "epochs", "effective_tokens", "skipped")
        return frame([{name: getattr(arm, name) for name in columns} for arm in self.all_arms])

    @property
    def from_map(self) -> Point | None:
        return self.answers.budget_map.at(self.budget.tokens) if self.answers.budget_map else None

    def best_split(self, arm: Arm) -> dict[str, int] | None:
        """Given FLOPs alone, how the published law would spend them on this arm's data."""
        if not self.compute_only or not arm.unique_tokens:
            return None
        params, tokens = best_split(self.budget.flops, arm.unique_tokens)
        return {"params": round(params), "tokens": round(tokens)}

    def to_json(self) -> dict[str, Any]:
        scale, corpus = self.scale, self.scored.corpus
        return {
            "question": self.answers.now.question,
            "documents": self.documents,
            "budget": asdict(self.budget),
            "arms": [
                arm.to_json() | {"best_split": self.best_split(arm), "sources": arm.sources_json(self.budget.tokens)}
                for arm in self.all_arms
            ],
            "records": self.counts,
            "files": len({shard.name for shard in corpus.shards}),
            "files_passed_over": list(corpus.listing.passed_over),
            "pool": scale.total_tokens and {"total_tokens": scale.total_tokens, "unique_share": scale.unique_share},
            "tokenizer": f"tokenizers/{Path(self.scored.tokenizer).name}",
            "sweep": self.outline and self.outline.to_json(self.budget),
            "obstacle": self.obstacle,
            "recounts": self.recounts,
            "from_map": self.from_map and asdict(self.from_map),
        }


def _shapes(tokenizer: str | None) -> Sequence[Shape]:
    """The grid, with the vocabulary of `trainer.tokenizer` if one is set."""
    if not tokenizer:
        return GRID
    vocab = max(load_encoder(tokenizer).reference.get_vocab().values()) + 3
    return sorted({replace(shape, vocab=vocab) for shape in GRID}, key=lambda shape: shape.params)


def _check_runnable(config: Config, arms: Sequence[Arm], budget: Budget) -> None:
    trainable = [arm for arm in arms if not arm.skipped]
    for name, source in arms[0].sources.items():
        if arms[0].plan.weights and source.epochs > config.sweep.max_epochs:
            raise InputError(
                f"its weight means {source.epochs:,.0f} epochs of {name} ({short(source.unique_tokens)} tokens). "
                "Lower the weight, give the source's total_tokens if it is a sample, or raise sweep.max_epochs"
            )
    if arms[0].epochs > config.sweep.max_epochs:
        raise InputError(
            f"the budget of {short(budget.tokens)} tokens means {arms[0].epochs:,.0f} epochs of the unfiltered corpus "
            f"({short(arms[0].unique_tokens)} tokens). If the corpus is a sample, give its pool's size in "
            "corpus.total_tokens; if you do mean that many epochs, raise sweep.max_epochs"
        )
    if len(trainable) < 2:
        reasons = "; ".join(f"{arm.id} {arm.skipped}" for arm in arms if arm.skipped) or "every document has one score"
        raise InputError(f"there is no filter to compare ({reasons}); choose other filter.thresholds, or `auto`")
    if len(trainable) * (config.sweep.seeds + config.sweep.confirm) > MAX_TRIALS:
        raise InputError(
            f"{len(trainable)} cuts by that many seeds is over the limit of {MAX_TRIALS:,} trials; use fewer"
        )


def question_of(config: Config, evaluations: Sequence[Evaluation], ladder: Ladder) -> Question:
    suite = Suite(evaluations, weights_of(config.eval) if config.eval else {})
    return Question(
        suite,
        ladder,
        config.budget.resolve(),
        config.trainer.objective,
        config.sweep.tolerance,
        branches=not config.trainer.is_custom,
    )


def _outline(
    config: Config,
    workspace: Workspace,
    machine: Machine,
    arms: Sequence[Arm],
    shapes: Sequence[Shape],
    evaluations: Sequence[Evaluation],
    trained: Sequence[tuple[int, int]],
) -> Outline:
    budget, sweep, trainer = config.budget.resolve(), config.sweep, config.trainer
    _check_runnable(config, arms, budget)
    arms = [arm for arm in arms if not arm.skipped]
    # A search by source adds one arm. Anneals are cheap on the built-in trainer, but a lead takes more seeds to prove.
    count = len(arms) + bool(arms[0].plan.levels) + bool(config.budget.anneal) * len(ANNEAL_SHARES)
    ladder, pace = paced_ladder(
        config,
        workspace,
        machine,
        lambda flops: choose_ladder(budget, count, sweep, trainer.recipe, shapes, flops, trainer.params, trained),
    )
    likely = ladder.allowance if sweep.hours else min(ladder.allowance, trials_wanted(count, sweep) * ladder.top.flops)
    first = first_trials(arms, ladder, first_seeds(sweep, trainer.is_custom))
    return Outline(ladder, first, likely, outlook(arms, question_of(config, evaluations, ladder), sweep), pace)


def _pool_key(config: Config, tally: Tally, scale: Scale) -> str:
    """Changes with anything that changes what a rule keeps."""
    names = [one.label for one in (*config.filter.swept, *config.filter.before)]
    tables = sorted(table.scores[name].parts[-2:] for table in tally.scored.shard_tables for name in names)
    sides = [(one.higher_is_better, one.per_source, one.exempt, one.missing) for one in config.filter.swept]
    key = digest(tables, sides, repr(tally.base), scale.total_tokens, scale.unique_share)
    corpus, made = config.corpus, tally.rewrites
    sources = {
        name: (one.total_tokens, one.unique_share, corpus.sources[name].keep) for name, one in scale.sources.items()
    }
    rewrites = corpus.rewrites and (
        made.scored.corpus.key if made and corpus.rewrites.path else rewriter_version(config)
    )
    mixture = sources, corpus.weights, rewrites, config.budget.anneal
    return digest(key, mixture) if any(mixture) else key


def make_plan(config: Config, study: Study, workspace: Workspace, machine: Machine) -> tuple[Plan, Candidates]:
    """The plan, and what measures further arms for it."""
    evaluations = [load_evaluation(name, settings) for name, settings in config.eval.items()]
    tally = score_corpus(config, workspace, guarded := study.guarded(evaluations))
    scored, budget = tally.scored, config.budget.resolve()
    tally.rewrites = open_rewrites(config, workspace, tally, guarded)
    candidates = Candidates(config, workspace, tally, scale := measure_scale(config, workspace, scored))
    if not (arms := candidates.initial())[0].unique_tokens:
        raise InputError("filter.before leaves no text; loosen it")
    if arms[0].skipped:
        raise InputError(
            f"even no filter {arms[0].skipped}: all of it is empty, in another source too, evaluation text or "
            "removed by filter.before. Check its path and text_field, or leave it out"
        )
    feeding = frozen_tokenizer(workspace, scored.corpus, config.trainer.tokenizer) if config.trainer.tokenizer else None
    shapes, basis = _shapes(feeding), Basis.of(config, _pool_key(config, tally, scale), evaluations, feeding)
    try:
        outline, obstacle = (
            _outline(config, workspace, machine, arms, shapes, evaluations, study.state.rungs.get(basis.question, ())),
            None,
        )
    except InputError as error:
        outline, obstacle = None, str(error)
    basis = replace(basis, top_rung=(outline.ladder.top.params, outline.ladder.top.tokens) if outline else (0, 0))
    answers = study.answers(Present(basis, config, Tally(config, workspace, scored.with_overlap()).yields))
    counted = zip(answers.arms, candidates.measure_again(answers.arms), strict=True)
    recounts = {
        old.id: (old.unique_tokens, new.unique_tokens) for old, new in counted if old.unique_tokens != new.unique_tokens
    }
    counts, compute_only = tally.counts(tally.base), config.budget.compute_only
    plan = Plan(
        budget,
        compute_only,
        scored,
        counts,
        scale,
        arms,
        shapes,
        evaluations,
        guarded,
        outline,
        obstacle,
        answers,
        recounts,
    )
    return plan, candidates
