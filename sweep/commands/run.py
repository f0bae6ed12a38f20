"""`keepline run`: plan, train token-matched ablations, decide, and write it all down."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from keepline.errors import InputError, log
from keepline.files import digest
from keepline.sweep.commands.outcome import Outcome, asked, conclude, record
from keepline.sweep.commands.session import Session
from keepline.sweep.config.settings import Config
from keepline.sweep.execution.progress import Progress
from keepline.sweep.execution.runner import MORE_TEXT, StudyRunner
from keepline.sweep.forecasting.search import Search
from keepline.sweep.method.ladder import Ladder
from keepline.sweep.method.trials import Result
from keepline.sweep.planning.candidates import Candidates
from keepline.sweep.planning.plan import Outline, Plan
from keepline.sweep.planning.targets import fair_targets
from keepline.sweep.reporting.tracking import Tracker
from keepline.sweep.study.records import SweepRecord
from keepline.sweep.study.tabular import trial_rows, write_csv


def _runnable_plan(session: Session) -> tuple[Plan, Candidates, Outline]:
    if not session.config.eval:
        raise InputError(
            "`run` needs eval: held-out text like what the model is for, as in `eval: {news: data/news.jsonl}`. "
            "There is no default, because the target picks the winner"
        )
    plan, candidates = session.plan()
    if not plan.outline:
        session.publish(plan, candidates)
        raise InputError(plan.obstacle or "")
    return plan, candidates, plan.outline


def _earlier_sweep(config: Config, plan: Plan) -> SweepRecord | None:
    """The last sweep, if evaluations have only been added or reweighted since: judging it again trains nothing.

    One that knew nothing of an arm's near-copies will not do.
    """
    if not (sweep := plan.answers.sweep) or config.sweep.search_again:
        return None
    trained = {arm.id: arm.has_copies for arm in sweep.arms}
    if any(arm.has_copies and not trained.get(arm.id, True) for arm in plan.all_arms):
        return None
    return sweep if set(sweep.evaluations) <= {one.key for one in plan.evaluations} else None


def _begin(session: Session, plan: Plan, ladder: Ladder, unfed: Mapping[str, str]) -> Plan:
    """Skip the arms that there is too little text for, and withdraw the last decision."""
    arms = [replace(arm, skipped=unfed.get(arm.id, arm.skipped)) for arm in plan.all_arms]
    plan = replace(plan, all_arms=arms, answers=replace(plan.answers, last_decision=None))
    if arms[0].skipped or len(plan.trainable) < 2:
        raise InputError("{} {}. {}".format(*next(iter(unfed.items())), MORE_TEXT))
    session.study.begin_sweep(plan.answers.now, plan.guarded, (ladder.top.params, ladder.top.tokens))
    return plan


def run_study(session: Session) -> Outcome:
    config, study, workspace = session.config, session.study, session.workspace
    plan, candidates, outline = _runnable_plan(session)
    earlier = _earlier_sweep(config, plan)
    removed = earlier.removed if earlier else list(map(digest, plan.guarded))
    evaluations, notes = fair_targets(workspace, plan.evaluations, plan.scored, removed)
    question, about_runs = asked(config, plan, evaluations)
    tracker = Tracker(config, study, plan, evaluations, candidates.open_threshold)

    def after_round(results: Sequence[Result]) -> None:
        write_csv(study.files.trials, trial_rows(results, evaluations))
        tracker.log_trials(results)

    log.info("Tokenising")
    progress = Progress(outline.likely_flops)
    runner = StudyRunner(config, workspace, candidates, evaluations, session.launcher, progress, after_round)
    plan = _begin(session, plan, outline.ladder, unfed := runner.unfed(outline.first_trials))
    notes += [f"{name} was not tried: it {reason}." for name, reason in unfed.items()]
    session.publish(plan, candidates)
    with tracker:
        search = Search(plan.trainable, question, config.sweep, runner, few_rounds=config.trainer.is_custom)
        results = runner.train(earlier.trials, earlier.keys) if earlier else search.run()
        outcome = conclude(config, plan, results, question, about_runs + notes)
        plan = replace(
            plan,
            answers=record(config, study, outcome, question.suite, removed),
            recounts=plan.recounts if earlier else {},
        )
        plan, charts = session.publish(plan, candidates)
        tracker.log_decision(outcome.decision, outcome.summary, charts)
    runner.clear_staged()
    return replace(outcome, plan=plan)
