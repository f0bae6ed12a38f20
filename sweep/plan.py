"""Steps one to three of the method: fix the budget, measure each candidate's yield, and work out its epochs."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keepline.filtering.encoders import load_encoder
from keepline.filtering.errors import InputError
from keepline.filtering.store import digest
from keepline.filtering.workers import Workers
from keepline.sweep.arms import Arm, Candidates
from keepline.sweep.audit import Audit
from keepline.sweep.budget import Budget
from keepline.sweep.budget_map import BudgetMap, Point
from keepline.sweep.config import Config
from keepline.sweep.effective_data import best_split
from keepline.sweep.ladder import DEFAULT_FLOPS, Ladder, choose_ladder, trials_wanted
from keepline.sweep.quantities import short
from keepline.sweep.scale import measure_scale
from keepline.sweep.scored import Scored, score_corpus
from keepline.sweep.search import first_trials
from keepline.sweep.study import Study
from keepline.trainers.shapes import GRID, Shape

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
    """`ladder` is None when the allowance buys no sweep, and `obstacle` then says why `run` would stop."""

    candidates: Candidates
    all_arms: Sequence[Arm]
    shapes: Sequence[Shape]
    ladder: Ladder | None
    obstacle: str | None = None
    from_map: Point | None = None
    audit: Audit | None = None

    @property
    def scored(self) -> Scored:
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

    @cached_property
    def pool_key(self) -> str:
        """Changes with anything that changes what a rule keeps."""
        names = [one.label for one in (*self.config.filter.swept, *self.config.filter.before)]
        tables = sorted(view.scores[name].parts[-2:] for view in self.scored.views for name in names)
        sides = [(one.higher_is_better, one.per_source, one.exempt, one.missing) for one in self.config.filter.swept]
        scale = self.candidates.scale
        return digest(tables, sides, repr(self.scored.base), scale.total_tokens, scale.unique_share)

    @property
    def question_key(self) -> str:
        """A decision answers for one pool and one budget."""
        return digest(self.pool_key, self.budget.params, self.budget.tokens)

    def with_arms(self, arms: Sequence[Arm]) -> "Plan":
        known = {arm.id for arm in self.all_arms}
        added = {arm.id: replace(arm, refined=True) for arm in arms if arm.id not in known}
        return replace(self, all_arms=self.candidates.ordered([*self.all_arms, *added.values()]))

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
            "question": self.question_key,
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
            "from_map": self.from_map and asdict(self.from_map),
        }


def _shapes(scored: Scored) -> Sequence[Shape]:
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


def make_plan(config: Config, study: Study, workers: Workers) -> Plan:
    budget = config.budget.resolve()
    scored = score_corpus(config, workers)
    candidates = Candidates(scored, measure_scale(scored), budget)
    arms = candidates.initial()
    if arms[0].skipped:
        raise InputError("filter.before leaves no text; loosen it")
    plan = Plan(candidates, arms, _shapes(scored), None)
    try:
        _check_runnable(config, arms, budget)
        default = DEFAULT_FLOPS["gpu" if config.ray.gpus_per_trial or gpu_count() else "cpu"]
        trained = [tuple(rung) for rung in study.get("rungs", {}).get(plan.question_key, [])]
        trainer, count = config.trainer, len(plan.trainable)
        ladder = choose_ladder(
            budget, count, config.sweep, trainer.recipe, plan.shapes, default, trainer.params, trained
        )
        plan = replace(plan, ladder=ladder)
    except InputError as error:
        plan = replace(plan, obstacle=str(error))
    stored = study.read("map.json")
    if stored and stored["pool"] == plan.pool_key:
        plan = replace(plan, from_map=BudgetMap.from_json(stored).at(budget.tokens))
    return plan
