"""One command's hold on a study, and the steps that several commands share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from keepline.errors import Damaged, log
from keepline.files import discard_damaged, write_json, write_text
from keepline.filtering.workspace import Workspace
from keepline.sweep.config.loading import Override, Source, load_config
from keepline.sweep.config.settings import Config
from keepline.sweep.execution.elsewhere import Elsewhere
from keepline.sweep.execution.jobs import Launcher
from keepline.sweep.execution.progress import Progress
from keepline.sweep.execution.ray_backend import RayBackend
from keepline.sweep.execution.runner import StudyRunner
from keepline.sweep.method.suite import Evaluation
from keepline.sweep.method.trials import Result
from keepline.sweep.planning.allowance import Machine
from keepline.sweep.planning.audit import audit_arms
from keepline.sweep.planning.candidates import Candidates
from keepline.sweep.planning.plan import Plan, make_plan
from keepline.sweep.reporting import report
from keepline.sweep.reporting.charts import Chart
from keepline.sweep.study.store import Study, locked_study
from keepline.sweep.study.tabular import write_csv
from keepline.workers import LocalWorkers


@dataclass(frozen=True)
class Session:
    config: Config
    study: Study
    workspace: Workspace
    launcher: Launcher
    machine: Machine

    def plan(self) -> tuple[Plan, Candidates]:
        log.info("Scoring the corpus")
        return make_plan(self.config, self.study, self.workspace, self.machine)

    def runner(
        self,
        candidates: Candidates,
        evaluations: Sequence[Evaluation],
        likely_flops: float,
        after_round: Callable[[Sequence[Result]], None] = lambda results: None,
    ) -> StudyRunner:
        where = self.launcher, Progress(likely_flops), self.machine.device.kind
        return StudyRunner(self.config, self.workspace, candidates, evaluations, *where, after_round)

    def publish(self, plan: Plan, candidates: Candidates) -> tuple[Plan, dict[str, Chart]]:
        """Audit the arms, and write the plan, the audit and the report. Returns the audited plan and its charts."""
        config, files, tally, decision = self.config, self.study.files, candidates.tally, plan.answers.decision
        arms = candidates.joined(plan.all_arms, plan.answers.arms)
        audit = audit_arms(config.audit, self.workspace, tally, arms, decision.id if decision else None)
        plan = replace(plan, all_arms=arms, audit=audit)
        found = report.Findings.of(plan)
        # Sources with scorers of their own share no scale.
        shared = config.filter.swept[bool(tally.scored.own_scorers) :]
        charts = report.draw(found, {one.label: tally.distribution(one, tally.base)[""] for one in shared})
        origin = (
            plan.answers.last_sweep.origin if plan.answers.last_sweep and decision else report.origin_of(config.given)
        )
        write_json(files.plan, plan.to_json())
        write_csv(files.audit, audit.rows()) if audit else files.audit.unlink(missing_ok=True)
        write_text(files.report, report.page(self.study.out.name, found, charts, origin, config, plan))
        return plan, charts


def in_session[Value](command: Callable[[Session], Value], source: Source, overrides: Sequence[Override] = ()) -> Value:
    """Run a command in its study. Where it meets a damaged cache, that is dropped and the command goes on."""
    config, dropped = load_config(source, overrides), set[Path]()
    with locked_study(config) as study, RayBackend(config, study.storage) as ray:
        for frame in config.frames.values():
            frame.write(study.storage)
        workspace = Workspace(study.storage, ray if config.ray.address else LocalWorkers())
        waits = Elsewhere(study.files.pending, config.trainer.submit, config.base)
        while True:
            try:
                return command(Session(config, study, workspace, waits if config.trainer.is_elsewhere else ray, ray))
            except Damaged as error:
                if error.path in dropped or not study.is_cache(error.path):
                    raise
                log.warning("%s is damaged, and is worked out again", error.path)
                dropped.add(error.path)
                discard_damaged(error.path)
