"""Steps one to three of the method: fix the budget, measure each candidate's yield, and work out its epochs."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keepline.errors import InputError
from keepline.files import digest
from keepline.filtering.dedup.item_index import Guarded
from keepline.filtering.tables.yields import Yield
from keepline.filtering.text.encoders import load_encoder
from keepline.quantities import short
from keepline.rules import Rule
from keepline.sweep.config.settings import Config
from keepline.sweep.evaluations.sets import load_evaluation, target_of
from keepline.sweep.execution import custom_trainer
from keepline.sweep.method.arms import Arm
from keepline.sweep.method.budget import Budget, best_split
from keepline.sweep.method.budget_map import Point
from keepline.sweep.method.ladder import DEFAULT_FLOPS, Ladder, choose_ladder, trials_wanted
from keepline.sweep.method.search import first_trials
from keepline.sweep.method.suite import Evaluation
from keepline.sweep.planning.audit import Audit
from keepline.sweep.planning.candidates import Candidates
from keepline.sweep.planning.scale import measure_scale
from keepline.sweep.planning.tally import ScoredCorpus, score_corpus
from keepline.sweep.study.basis import Basis
from keepline.sweep.study.migrations import Present
from keepline.sweep.study.records import Answers
from keepline.sweep.study.store import Study
from keepline.trainers.recipe import TRAINER_VERSION
from keepline.trainers.shapes import GRID, Shape
from keepline.workers import Workers

if TYPE_CHECKING:
    import pandas as pd

MAX_TRIALS = 5000


def gpu_count() -> int:
    """torch is slow to import, so it is asked only on a machine with NVIDIA's driver."""
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):
        return 0
    import torch

    return torch.cuda.device_count()


@dataclass(frozen=True)
class Plan:
    """`ladder` is None when the allowance buys no sweep, and `obstacle` then says why `run` would stop.

    `guarded` is the evaluation text that is kept out of every arm, and `answers` what the study has found before.
    """

    candidates: Candidates
    all_arms: Sequence[Arm]
    shapes: Sequence[Shape]
    evaluations: Sequence[Evaluation]
    guarded: Sequence[Guarded]
    ladder: Ladder | None
    obstacle: str | None
    answers: Answers
    audit: Audit | None = None

    @property
    def scored(self) -> ScoredCorpus:
        return self.candidates.scored

    @property
    def config(self) -> Config:
        return self.scored.config

    @property
    def budget(self) -> Budget:
        return self.candidates.budget

    @property
    def documents(self) -> int:
        """Records read."""
        return sum(self.scored.counts[status] for status in ("usable", "empty", "no_text", "broken"))

    @property
    def trainable(self) -> list[Arm]:
        return [arm for arm in self.all_arms if not arm.skipped and not arm.refined]

    @property
    def arms(self) -> "pd.DataFrame":
        """The yield table."""
        import pandas as pd

        columns = ("id", "threshold", "share", "documents", "unique_tokens", "epochs", "effective_tokens", "skipped")
        return pd.DataFrame([{name: getattr(arm, name) for name in columns} for arm in self.all_arms])

    @property
    def from_map(self) -> Point | None:
        return self.answers.budget_map.at(self.budget.tokens) if self.answers.budget_map else None

    def _recounted(self, arms: Sequence[Arm]) -> list[Arm]:
        return self.candidates.measure({arm.id: arm.rule for arm in arms})

    @cached_property
    def notes(self) -> list[str]:
        """What has moved under a decision that still stands."""
        arms = self.answers.arms
        moved = [
            f"{old.id} from {old.unique_tokens:,} to {new.unique_tokens:,}"
            for old, new in zip(arms, self._recounted(arms) if arms else (), strict=True)
            if old.unique_tokens != new.unique_tokens
        ]
        return [
            "An added evaluation or a newer keepline has changed the unique tokens since the trials ran: "
            f"{', '.join(moved)}. The decision rests on the earlier counts; "
            "`keepline run` with sweep.search_again=true trains on the new ones."
        ] * bool(moved)

    def with_arms(self, arms: Sequence[Arm]) -> "Plan":
        known = {arm.id for arm in self.all_arms}
        added = [replace(arm, refined=True) for arm in self._recounted([arm for arm in arms if arm.id not in known])]
        return replace(self, all_arms=self.candidates.ordered([*self.all_arms, *added]))

    def split(self, arm: Arm) -> dict[str, int] | None:
        """Given FLOPs alone, how the published law would spend them on this arm's data."""
        if not self.config.budget.compute_only or not arm.unique_tokens:
            return None
        params, tokens = best_split(self.budget.flops, arm.unique_tokens)
        return {"params": round(params), "tokens": round(tokens)}

    def sweep_outline(self) -> dict[str, Any] | None:
        if not (ladder := self.ladder):
            return None
        first = first_trials(self.trainable, ladder, self.config.sweep)
        likely = trials_wanted(len(self.trainable), self.config.sweep) * ladder.top.flops
        return {
            "allowance": ladder.allowance,
            "likely_flops": min(ladder.allowance, likely),
            "at_real_budget": ladder.is_real,
            "beyond": self.budget.flops / ladder.top.flops,
            "rungs": [asdict(rung) | {"flops": rung.flops} for rung in (ladder.lower, ladder.top) if rung],
            "first_trials": [
                {"arm": trial.arm.id, "seed": trial.seed, "params": trial.rung.params, "tokens": trial.rung.tokens}
                | {"unique_tokens": trial.unique_tokens, "flops": trial.rung.flops}
                for trial in first
            ],
        }

    def to_json(self) -> dict[str, Any]:
        scale = self.candidates.scale
        return {
            "question": self.answers.now.question,
            "documents": self.documents,
            "budget": asdict(self.budget),
            "arms": [arm.to_json() | {"best_split": self.split(arm)} for arm in self.all_arms],
            "records": self.scored.counts,
            "files": len(self.scored.corpus.shards),
            "files_passed_over": list(self.scored.corpus.listing.passed_over),
            "pool": scale.total_tokens and {"total_tokens": scale.total_tokens, "unique_share": scale.unique_share},
            "tokenizer": f"tokenizers/{Path(self.scored.tokenizer).name}",
            "sweep": self.sweep_outline(),
            "obstacle": self.obstacle,
            "notes": self.notes,
            "from_map": self.from_map and asdict(self.from_map),
        }


def _shapes(scored: ScoredCorpus) -> Sequence[Shape]:
    """The grid, with the vocabulary of `trainer.tokenizer` if one is set."""
    if not (settings := scored.config.trainer.tokenizer):
        return GRID
    vocab = max(load_encoder(scored.corpus.tokenizer(settings)).reference.get_vocab().values()) + 3
    if vocab > 2**16:
        raise InputError(f"trainer.tokenizer has {vocab:,} entries; proxies take up to 65,000, so leave it out")
    return sorted({replace(shape, vocab=vocab) for shape in GRID}, key=lambda shape: shape.params)


def _check_runnable(config: Config, arms: Sequence[Arm], budget: Budget) -> None:
    trainable = [arm for arm in arms if not arm.skipped]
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
            f"{len(trainable)} arms by that many seeds is over the limit of {MAX_TRIALS:,} trials; use fewer"
        )


def _basis(candidates: Candidates, evaluations: Sequence[Evaluation]) -> Basis:
    """All but `search`, which takes the ladder."""
    scored, scale, budget = candidates.scored, candidates.scale, candidates.budget
    config, custom = scored.config, None
    with suppress(InputError):  # a plan needs no trainer, and `run` says that it is missing
        custom = custom_trainer.describe(config)
    names = [one.label for one in (*config.filter.swept, *config.filter.before)]
    tables = sorted(shard_table.scores[name].parts[-2:] for shard_table in scored.shard_tables for name in names)
    sides = [(one.higher_is_better, one.per_source, one.exempt, one.missing) for one in config.filter.swept]
    tokenizer = config.trainer.tokenizer and Path(scored.corpus.tokenizer(config.trainer.tokenizer)).name
    return Basis(
        pool=digest(tables, sides, repr(scored.base), scale.total_tokens, scale.unique_share),
        budget=(budget.params, budget.tokens),
        target=target_of(config.eval, [one.key for one in evaluations]) if evaluations else None,
        trainer=digest(asdict(config.trainer.recipe), tokenizer, custom and custom.version),
        search="",
    )


def _search(config: Config, ladder: Ladder | None) -> str:
    thresholds = [repr(one.thresholds) for one in config.filter.swept]
    sweep = config.sweep.model_dump(mode="json", exclude={"search_again", "backtest_seeds"})
    return digest(
        thresholds, config.corpus.dedup, sweep, config.trainer.params, TRAINER_VERSION, repr(ladder and ladder.top)
    )


def make_plan(config: Config, study: Study, workers: Workers) -> Plan:
    budget, trainer = config.budget.resolve(), config.trainer
    evaluations = [load_evaluation(name, settings) for name, settings in config.eval.items()]
    scored = score_corpus(config, guarded := study.guarded(evaluations), workers)
    candidates = Candidates(scored, measure_scale(scored), budget)
    arms, shapes, basis = candidates.initial(), _shapes(scored), _basis(candidates, evaluations)
    if arms[0].skipped:
        raise InputError("filter.before leaves no text; loosen it")
    ladder = obstacle = None
    try:
        _check_runnable(config, arms, budget)
        default = DEFAULT_FLOPS["gpu" if config.ray.gpus_per_trial or gpu_count() else "cpu"]
        count, trained = sum(not arm.skipped for arm in arms), study.state.rungs.get(basis.question, ())
        ladder = choose_ladder(budget, count, config.sweep, trainer.recipe, shapes, default, trainer.params, trained)
    except InputError as error:
        obstacle = str(error)

    def count_with_overlap(rules: Sequence[Rule]) -> list[Yield]:
        return [sum(parts, Yield()) for parts in scored.with_overlap().yields(rules)]

    answers = study.answers(Present(replace(basis, search=_search(config, ladder)), config, ladder, count_with_overlap))
    return Plan(candidates, arms, shapes, evaluations, guarded, ladder, obstacle, answers)
