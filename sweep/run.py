"""The whole method: plan, train token-matched ablations, decide, and write it all down."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from keepline.filtering.errors import InputError, redact
from keepline.filtering.store import digest, write_json
from keepline.filtering.workers import LocalWorkers, Workers
from keepline.sweep import custom_trainer
from keepline.sweep.budget_map import BudgetMap, fit_map
from keepline.sweep.config import Config
from keepline.sweep.config_file import Source, load_config
from keepline.sweep.decision import Decision, decide
from keepline.sweep.evidence import Standing
from keepline.sweep.jobs import Launcher
from keepline.sweep.lab import StudyLab
from keepline.sweep.ladder import Ladder
from keepline.sweep.plan import Plan, make_plan
from keepline.sweep.progress import Progress, log
from keepline.sweep.ray_backend import RayBackend
from keepline.sweep.report import origin_of, publish
from keepline.sweep.search import Search, first_trials
from keepline.sweep.sentences import summarise
from keepline.sweep.study import Study, locked_study
from keepline.sweep.suite import Suite, weights_of
from keepline.sweep.tabular import frame, trial_rows, write_csv
from keepline.sweep.targets import Targets, load_targets
from keepline.sweep.tracking import Tracker
from keepline.sweep.trials import DECIDING_ROLES, Result, Trial

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Session:
    """One command's hold on a study, and where its work runs."""

    config: Config
    study: Study
    workers: Workers
    launcher: Launcher


@contextmanager
def open_session(source: Source, overrides: Sequence[str] = ()) -> Iterator[Session]:
    config = load_config(source, overrides)
    with locked_study(config) as study, RayBackend(config.ray, study.storage) as ray:
        yield Session(config, study, ray if config.ray.address else LocalWorkers(), ray)


@dataclass(frozen=True)
class Outcome:
    """`threshold` is None when no filter wins, and for a band or per-source cut, which `decision.pick` describes."""

    plan: Plan
    decision: Decision
    results: Sequence[Result]
    targets: Targets
    budget_map: BudgetMap | None
    summary: list[str]

    @property
    def threshold(self) -> float | None:
        return self.decision.threshold

    @property
    def verdict(self) -> str:
        return self.decision.verdict

    @property
    def arms(self) -> "pd.DataFrame":
        columns = ["id", "threshold", "score", "low", "high", "seeds", "params"]
        return frame([{name: arm.get(name) for name in columns} for arm in self.decision.to_json()["arms"]])

    @property
    def trials(self) -> "pd.DataFrame":
        return frame(trial_rows(self.results, self.targets.evaluations))


def plan_study(session: Session) -> Plan:
    log.info("Scoring the corpus")
    plan = make_plan(session.config, session.study, session.workers)
    # A finished sweep of this same question stays in the plan and the report.
    sweep = session.study.read("sweep.json")
    if sweep and sweep["question"] == plan.question_key:
        trials = map(Trial.from_json, sweep["trials"])
        plan = plan.with_arms([trial.arm for trial in trials if trial.role in DECIDING_ROLES])
    return publish(session.study, plan)[0]


def stored_map(session: Session) -> BudgetMap:
    stored = session.study.read("map.json")
    if not stored:
        raise InputError(f"{session.study.out} holds no budget map; `keepline run` makes one, given enough sweep.flops")
    if stored["pool"] != make_plan(session.config, session.study, session.workers).pool_key:
        raise InputError("the study's budget map is for another corpus or filter; run `keepline run` again")
    return BudgetMap.from_json(stored)


def _search_key(plan: Plan) -> str:
    """All that steers the search besides the evaluations."""
    config, custom = plan.config, custom_trainer.describe(plan.config)
    trainer = config.trainer.model_dump(mode="json", exclude={"function", "tokenizer", "keep_models"})
    sweep = config.sweep.model_dump(mode="json", exclude={"search_again", "backtest_seeds"})
    arms = [arm.id for arm in plan.trainable]
    return digest(
        plan.question_key, arms, trainer, sweep, custom and custom.version, repr(plan.ladder and plan.ladder.top)
    )


def _earlier_trials(session: Session, plan: Plan, targets: Targets) -> list[Trial] | None:
    """The last sweep's trials, if evaluations have only been added or reweighted since: that trains nothing."""
    sweep = session.study.read("sweep.json")
    if not sweep or sweep["search"] != _search_key(plan) or session.config.sweep.search_again:
        return None
    still_there = set(sweep["evaluations"]) <= {evaluation.key for evaluation in targets.evaluations}
    return list(map(Trial.from_json, sweep["trials"])) if still_there else None


def _claim(study: Study, plan: Plan, ladder: Ladder, targets: Targets) -> None:
    """Note what the coming trials rest on, and withdraw the files of an earlier decision."""
    study.set("overlap", study.get("overlap", {}) | {plan.scored.corpus.key: targets.removed})
    rungs = study.get("rungs", {})
    used = {(rung.params, rung.tokens) for rung in (ladder.lower, ladder.top) if rung}
    study.set("rungs", rungs | {plan.question_key: sorted(used | set(map(tuple, rungs.get(plan.question_key, []))))})
    (study.out / "decision.json").unlink(missing_ok=True)


def _record(study: Study, outcome: Outcome, suite: Suite) -> None:
    plan, results = outcome.plan, outcome.results
    top = Standing.of(results, outcome.decision.rung, suite)
    shown: list[dict[str, Any]] = [
        {
            "arm": one.trial.arm.id,
            "seed": one.trial.seed,
            "score": top.score(one),
            "curve": one.curve,
            "unique_tokens": one.unique_tokens,
        }
        for one in top.results
        if not one.diverged
    ]
    sweep = {
        "question": plan.question_key,
        "search": _search_key(plan),
        "evaluations": [evaluation.key for evaluation in suite.evaluations],
        "trials": [result.trial.to_json() for result in results],
        "race": shown,
        "origin": origin_of(plan),
    }
    write_json(study.out / "sweep.json", sweep)
    if outcome.budget_map:
        about = {"pool": plan.pool_key, "target": outcome.decision.decided_by, "unit": outcome.decision.unit}
        write_json(study.out / "map.json", about | outcome.budget_map.to_json())
    else:
        (study.out / "map.json").unlink(missing_ok=True)
    about = {"question": plan.question_key, "budget": plan.to_json()["budget"], "summary": outcome.summary}
    write_json(study.out / "decision.json", outcome.decision.to_json() | about)


def run_study(session: Session) -> Outcome:
    config, study = session.config, session.study
    if not config.eval:
        raise InputError(
            "`run` needs eval: held-out text like what the model is for, as in `eval: {news: data/news.jsonl}`. "
            "There is no default, because the target picks the winner"
        )
    log.info("Scoring the corpus")
    plan = make_plan(config, study, session.workers)
    if not (ladder := plan.ladder):
        publish(study, plan)
        raise InputError(plan.obstacle or "")
    log.info("Removing evaluation overlap and tokenising")
    targets = load_targets(plan.scored, study)
    suite = Suite(targets.evaluations, weights_of(config.eval))
    tracker = Tracker(study, plan, targets.evaluations)

    def after_round(results: Sequence[Result]) -> None:
        write_csv(study.out / "trials.csv", trial_rows(results, targets.evaluations))
        tracker.log_trials(results)

    outline = plan.sweep_outline() or {}
    lab = StudyLab(
        plan, targets.scored, targets.evaluations, session.launcher, Progress(outline["likely_flops"]), after_round
    )
    lab.prepare(first_trials(plan.trainable, ladder, config.sweep))
    earlier = _earlier_trials(session, plan, targets)
    _claim(study, plan, ladder, targets)
    publish(study, plan)

    with tracker:
        objective = config.trainer.objective
        results = (
            lab.train(earlier) if earlier else Search(plan.trainable, ladder, config.sweep, suite, lab, objective).run()
        )
        decision = decide(results, suite, ladder, plan.budget, objective)
        budget_map = fit_map(results, suite, objective)
        unmapped = ["The allowance left nothing for the budget map; raise sweep.flops to get one."]
        decision = replace(
            decision, notes=decision.notes + targets.notes + unmapped * (config.sweep.map and not budget_map)
        )
        files = {name: posixpath.basename(redact(one.path[0])) for name, one in config.eval.items() if one.path}
        plan = plan.with_arms([result.trial.arm for result in results if result.trial.role in DECIDING_ROLES])
        outcome = Outcome(plan, decision, results, targets, budget_map, summarise(decision, plan.budget, files))
        _record(study, outcome, suite)
        plan, charts = publish(study, plan)
        tracker.log_decision(plan, decision, outcome.summary, charts)
    lab.clear_pools()
    return replace(outcome, plan=plan)
