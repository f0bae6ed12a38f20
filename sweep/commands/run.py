"""`keepline run`: plan, train token-matched ablations, decide, and write it all down."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from keepline.errors import InputError, log
from keepline.files import digest
from keepline.quantities import percent
from keepline.sweep.commands.outcome import Outcome, asked, conclude, record
from keepline.sweep.commands.session import Session
from keepline.sweep.config.settings import Config
from keepline.sweep.execution.runner import MORE_TEXT
from keepline.sweep.forecasting.search import Search
from keepline.sweep.method.ladder import Ladder
from keepline.sweep.method.trials import Result
from keepline.sweep.planning.candidates import Candidates
from keepline.sweep.planning.plan import Outline, Plan
from keepline.sweep.planning.rewriting import rewrite
from keepline.sweep.planning.targets import fair_targets
from keepline.sweep.reporting.tracking import Tracker
from keepline.sweep.study.records import SweepRecord
from keepline.sweep.study.tabular import trial_rows, write_csv

# Chosen: so much more is rewritten than the proxies need, and a rewriter that keeps under this share is broken.
SPARE, LEAST_LENGTH = 1.1, 0.02


def _rewrite_more(session: Session, outline: Outline, candidates: Candidates) -> bool:
    """Have the user's rewriter make what the first proxy that is short of rewrites lacks. False if none is."""
    settings, tally = session.config.corpus.rewrites, candidates.tally
    if not settings or settings.path:
        return False
    length = tally.rewrites.length if tally.rewrites else 1.0
    if length < LEAST_LENGTH:
        raise InputError(f"corpus.rewrites gave back only {percent(length)} as much text as it was given; mend it")
    for trial in outline.first_trials:
        for draw in (draw for draw in trial.draws() if draw.portion.rewritten):
            held = (
                sum(part.tokens for part in tally.of(draw.portion).yields([draw.portion])[0]) if tally.rewrites else 0
            )
            originals = replace(draw.portion, rule=trial.arm.rule, rewritten=False)
            lacking = (SPARE * draw.unique_tokens - held) / length
            if held < draw.unique_tokens and rewrite(session.config, session.workspace, tally, originals, lacking):
                return True
    return False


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
    if _rewrite_more(session, plan.outline, candidates):
        return _runnable_plan(session)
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
    runner = session.runner(candidates, evaluations, outline.likely_flops, after_round)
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
