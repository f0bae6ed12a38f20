"""The whole method: plan, train token-matched ablations, decide, and write it all down."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from keepline.errors import Damaged, InputError, log, redact
from keepline.files import digest, discard_damaged
from keepline.sweep.config.loading import Source, load_config
from keepline.sweep.config.settings import Config
from keepline.sweep.evaluations.sets import weights_of
from keepline.sweep.execution.jobs import Launcher
from keepline.sweep.execution.progress import Progress
from keepline.sweep.execution.ray_backend import RayBackend
from keepline.sweep.execution.runner import MORE_TEXT, StudyRunner
from keepline.sweep.method.budget_map import BudgetMap, fit_map
from keepline.sweep.method.decision import Decision, decide
from keepline.sweep.method.ladder import Ladder
from keepline.sweep.method.leaderboard import Leaderboard
from keepline.sweep.method.search import Search, first_trials
from keepline.sweep.method.suite import Evaluation, Suite
from keepline.sweep.method.trials import Result
from keepline.sweep.planning.plan import Plan, make_plan
from keepline.sweep.planning.targets import fair_targets
from keepline.sweep.reporting.report import origin_of, publish
from keepline.sweep.reporting.sentences import summarise
from keepline.sweep.reporting.tracking import Tracker
from keepline.sweep.study.basis import MAP
from keepline.sweep.study.records import Answers, RaceRun, SweepRecord
from keepline.sweep.study.store import Study, locked_study
from keepline.sweep.study.tabular import frame, trial_rows, write_csv
from keepline.workers import LocalWorkers, Workers

if TYPE_CHECKING:
    import pandas as pd

Value = TypeVar("Value")


@dataclass(frozen=True)
class Session:
    """One command's hold on a study, and where its work runs."""

    config: Config
    study: Study
    workers: Workers
    launcher: Launcher


def in_session(command: Callable[[Session], Value], source: Source, overrides: Sequence[str] = ()) -> Value:
    """Run a command in its study. Where it meets a damaged cache, that is dropped and the command goes on."""
    config, dropped = load_config(source, overrides), set[Path]()
    with locked_study(config) as study, RayBackend(config.ray, study.storage) as ray:
        while True:
            try:
                return command(Session(config, study, ray if config.ray.address else LocalWorkers(), ray))
            except Damaged as error:
                if error.path in dropped or not study.is_cache(error.path):
                    raise
                log.warning("%s is damaged, and is worked out again", error.path)
                dropped.add(error.path)
                discard_damaged(error.path)


@dataclass(frozen=True)
class Outcome:
    """`threshold` is None when no filter wins, and for a band or per-source cut, which `decision.pick` describes."""

    plan: Plan
    decision: Decision
    results: Sequence[Result]
    evaluations: Sequence[Evaluation]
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
        return frame(trial_rows(self.results, self.evaluations))


def plan_study(session: Session) -> Plan:
    log.info("Scoring the corpus")
    plan = make_plan(session.config, session.study, session.workers)
    return publish(session.study, plan.with_arms(plan.answers.arms))[0]


def stored_map(session: Session) -> BudgetMap:
    answers, out = make_plan(session.config, session.study, session.workers).answers, session.study.out
    if answers.budget_map:
        return answers.budget_map
    if answers.last_map:
        raise InputError(f"the budget map in {out} is for another {answers.change(MAP)}; run `keepline run` again")
    raise InputError(f"{out} holds no budget map; `keepline run` makes one, given enough sweep.flops")


def earlier_sweep(plan: Plan) -> SweepRecord | None:
    """The last sweep, if evaluations have only been added or reweighted since: judging it again trains nothing."""
    sweep = plan.answers.sweep
    if not sweep or plan.config.sweep.search_again:
        return None
    return sweep if set(sweep.evaluations) <= {one.key for one in plan.evaluations} else None


def _without_unfed(plan: Plan, unfed: Mapping[str, str]) -> Plan:
    plan = replace(plan, all_arms=[replace(arm, skipped=unfed.get(arm.id, arm.skipped)) for arm in plan.all_arms])
    if plan.all_arms[0].skipped or len(plan.trainable) < 2:
        name, reason = next(iter(unfed.items()))
        raise InputError(f"{name} {reason}. {MORE_TEXT}")
    return plan


def conclude(plan: Plan, ladder: Ladder, results: Sequence[Result], suite: Suite, notes: Sequence[str]) -> Outcome:
    config = plan.config
    decision = decide(results, suite, ladder, plan.budget, config.trainer.objective)
    budget_map = fit_map(results, suite, config.trainer.objective)
    notes = [*decision.notes, *notes]
    if count := plan.scored.counts["overlap"]:
        notes.append(f"{count:,} documents overlap an evaluation and are kept out of training.")
    if config.sweep.map and not budget_map:
        notes.append("The allowance left nothing for the budget map; raise sweep.flops to get one.")
    decision = replace(decision, notes=notes)
    files = {name: posixpath.basename(redact(one.path[0])) for name, one in config.eval.items() if one.path}
    plan = plan.with_arms([score.arm for score in decision.arms])
    return Outcome(plan, decision, results, suite.evaluations, budget_map, summarise(decision, plan.budget, files))


def _record(study: Study, outcome: Outcome, suite: Suite, removed: Sequence[str]) -> Answers:
    plan, results, decision = outcome.plan, outcome.results, outcome.decision
    top, basis = Leaderboard.of(results, decision.rung, suite), plan.answers.now
    race = [
        RaceRun(one.trial.arm.id, one.trial.seed, top.score(one), one.curve, one.unique_tokens)
        for one in top.results
        if not one.diverged
    ]
    trials, keys = [one.trial for one in results], [one.key for one in results]
    sweep = SweepRecord(basis, [one.key for one in plan.evaluations], removed, trials, keys, race, origin_of(plan))
    about = {"question": basis.question, "budget": asdict(plan.budget), "summary": outcome.summary}
    fitted = outcome.budget_map
    budget_map = {"target": decision.decided_by, "unit": decision.unit} | fitted.to_json() if fitted else None
    return study.end_sweep(sweep, decision.to_json() | about, budget_map)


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
    log.info("Tokenising")
    earlier = earlier_sweep(plan)
    removed = earlier.removed if earlier else list(map(digest, plan.guarded))
    evaluations, notes = fair_targets(plan.evaluations, plan.scored, removed)
    suite, tracker = Suite(evaluations, weights_of(config.eval)), Tracker(study, plan, evaluations)

    def after_round(results: Sequence[Result]) -> None:
        write_csv(study.out / "trials.csv", trial_rows(results, evaluations))
        tracker.log_trials(results)

    progress = Progress((plan.sweep_outline() or {})["likely_flops"])
    runner = StudyRunner(plan, evaluations, session.launcher, progress, after_round)
    unfed = runner.unfed(first_trials(plan.trainable, ladder, config.sweep))
    notes += [f"{name} was not tried: it {reason}." for name, reason in unfed.items()]
    plan = _without_unfed(replace(plan, answers=replace(plan.answers, last_decision=None)), unfed)
    rungs = [(rung.params, rung.tokens) for rung in (ladder.lower, ladder.top) if rung]
    study.begin_sweep(plan.answers.now, plan.guarded, rungs)
    publish(study, plan)

    with tracker:
        search = Search(plan.trainable, ladder, config.sweep, suite, runner, config.trainer.objective)
        results = runner.train(earlier.trials, earlier.keys) if earlier else search.run()
        outcome = conclude(plan, ladder, results, suite, notes)
        plan, charts = publish(study, replace(outcome.plan, answers=_record(study, outcome, suite, removed)))
        tracker.log_decision(plan, outcome.decision, outcome.summary, charts)
    runner.clear_staged()
    return replace(outcome, plan=plan)
