"""What is logged to MLflow. It is a view of the trials' records, so logging can always be caught up."""

import json
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from keepline.errors import TrialsPending, log, printable, redact
from keepline.files import digest
from keepline.quantities import percent, short
from keepline.sweep.config.loading import as_yaml, public
from keepline.sweep.config.settings import Config
from keepline.sweep.forecasting.decision import Decision
from keepline.sweep.method.budget import effective
from keepline.sweep.method.suite import Evaluation
from keepline.sweep.method.trials import DECIDING_ROLES, Result
from keepline.sweep.planning.plan import Plan
from keepline.sweep.reporting import mlflow_store as store
from keepline.sweep.reporting.charts import Chart, to_png
from keepline.sweep.study.basis import DECISION
from keepline.sweep.study.store import Study
from keepline.sweep.study.tabular import distinct

PARENT = "mlflow.parentRunId"
SETUP, TRIAL, LOGGED = "keepline.setup", "keepline.trial", "keepline.logged"
# All that Markdown could take for markup in a name. A backslash would show, so each is written as an entity.
_MARKUP = re.compile(r"[\\`*\[&~$]|<(?=[A-Za-z/!?])|(?<![^\W_])_|_(?![^\W_])")


def _name(text: str) -> str:
    """MLflow's keys allow few characters. A changed name keeps a mark of the original, so that two stay apart."""
    plain = re.sub(r"[^\w \-]", "_", text)[:200]
    return plain if plain == text else f"{plain}_{digest(text)[:4]}"


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{_name(key)}.")
        elif value not in (None, []):
            yield (
                f"{prefix}{_name(key)}",
                str(value[0] if isinstance(value, list) and len(value) == 1 else value)[:6000],
            )


def _trial_numbers(result: Result, evaluations: Sequence[Evaluation]) -> dict[str, float | None]:
    arm = result.trial.arm
    numbers = {
        "threshold": arm.threshold,
        "share_kept": arm.share,
        "unique_yield": arm.unique_tokens,
        "effective_tokens": arm.effective_tokens,
        "epochs": result.epochs,
        "proxy_unique_tokens": result.unique_tokens,
        "proxy_effective_tokens": float(effective(result.tokens_trained, result.unique_tokens)),
        "params": result.trial.rung.params,
        "tokens_trained": result.tokens_trained,
        "flops": result.trial.rung.flops,
        "seconds": result.seconds,
    }
    for one in () if result.diverged else evaluations:
        for metric, value in result.metrics[one.name].items():
            numbers[_name(one.name) if metric == one.metric else f"{_name(one.name)}/{metric}"] = value
    return numbers


def _decision_numbers(decision: Decision) -> dict[str, float | None]:
    pick, gain = decision.pick, decision.gain
    return {
        "threshold": pick.threshold,
        "share_kept": pick.share,
        "epochs": pick.epochs,
        "repeats": pick.repeats,
        "unique_yield": pick.unique_tokens,
        "effective_tokens": pick.effective_tokens,
        "gain": gain.value,
        "gain_low": gain.low,
        "gain_high": gain.high,
        "proxy_gain": decision.proxy_gain.value,
        "regret_bound": decision.regret_bound,
        "flops_spent": decision.flops_spent,
    }


class Tracker:
    """One parent run for each set-up of a study, and one child for each trial, however often it is logged.

    No filter is logged at `open_threshold`, which would keep everything, so that a plot by threshold has its point.
    """

    def __init__(
        self, config: Config, study: Study, plan: Plan, evaluations: Sequence[Evaluation], open_threshold: float
    ) -> None:
        self._open_threshold = open_threshold
        self._config, self._study, self._plan, self._evaluations = config, study, plan, evaluations
        self._client: Any = None
        self._experiment = self._parent = ""
        self._runs: dict[str, Any] = {}
        self._logged: set[str] = set()
        self._results: Sequence[Result] = ()
        self._behind = False

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if self._parent and kind:
            with self._tolerant():
                self._client.set_terminated(
                    self._parent,
                    "SCHEDULED" if kind is TrialsPending else "FAILED" if issubclass(kind, Exception) else "KILLED",
                )
        if self._behind:
            log.warning("MLflow is behind; run the same command again to catch it up. That trains nothing.")

    @contextmanager
    def _tolerant(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
            self._behind = False
        except Exception as error:  # whatever is wrong with the store, training goes on
            if not self._behind:
                log.warning("Cannot log to MLflow, so the log will be caught up later: %s", redact(str(error))[:300])
            self._behind, self._parent = True, ""

    def _open(self) -> None:
        if self._parent:
            return
        config = self._config
        self._client, self._experiment = store.connect(config)
        client = self._client
        runs = list(store.search(client, self._experiment, f"tags.`{store.STUDY}` = '{self._study.state.id}'"))
        self._runs = {run.data.tags.get(TRIAL) or run.data.tags[SETUP]: run for run in runs}
        for run in runs:
            if run.info.status == "RUNNING":  # left by a command that was killed
                client.set_terminated(run.info.run_id, "KILLED")

        elsewhere = {"out", "storage", "ray", "mlflow", "export", "audit"}
        params = dict(_flattened(public(config.model_dump(mode="json", exclude=elsewhere))))
        parent = self._continued() or self._new_parent()
        self._batch(parent, {}, {key: value for key, value in params.items() if key not in parent.data.params})
        client.update_run(parent.info.run_id, status="RUNNING")
        self._parent = parent.info.run_id

    def _continued(self) -> Any:
        """The parent of the last sweep's trials, if that sweep is only being repeated."""
        answers, keys = self._plan.answers, [one.key for one in self._plan.evaluations]
        if not (sweep := answers.sweep) or answers.change(DECISION) or list(sweep.evaluations) != keys:
            return None
        trials = [self._runs[key] for key in sweep.keys[:1] if key in self._runs]
        return next(
            (run for run in self._runs.values() for one in trials if run.info.run_id == one.data.tags[PARENT]), None
        )

    def _new_parent(self) -> Any:
        budget = self._plan.budget
        setup = digest(repr(self._plan.answers.now), [one.key for one in self._evaluations])
        return self._run(
            setup, f"{self._study.out.name}: {short(budget.params)} on {short(budget.tokens)}", {SETUP: setup}
        )

    def _run(self, key: str, name: str, tags: Mapping[str, str], seconds: float = 0) -> Any:
        if key not in self._runs:
            self._runs[key] = self._client.create_run(
                self._experiment,
                round(1000 * (time.time() - seconds)),
                tags={store.STUDY: self._study.state.id, **tags},
                run_name=printable(name),
            )
        return self._runs[key]

    def _batch(
        self,
        run: Any,
        numbers: Mapping[str, float | None],
        params: Mapping[str, Any],
        curve: Sequence[Sequence[float]] = (),
    ) -> None:
        """Logging twice stores once: unchanged numbers are skipped, and a curve carries its run's start time."""
        old, now = run.data.metrics, int(time.time() * 1000)
        metrics = [
            (key, value, now, 0) for key, value in numbers.items() if value is not None and old.get(key) != value
        ]
        metrics += [("train_loss", loss, run.info.start_time, int(tokens)) for tokens, loss in curve]
        store.log_values(self._client, run.info.run_id, metrics, params)

    def _log_trial(self, result: Result) -> None:
        trial, numbers = result.trial, _trial_numbers(result, self._evaluations)
        numbers |= {} if trial.arm.rule.cut else {"threshold": self._open_threshold}
        # Lists cut names short, so what tells two runs apart comes first.
        purpose = "" if trial.role in DECIDING_ROLES else f"{trial.role} E{result.epochs:.2g} "
        name = f"{purpose}{percent(trial.arm.share)} seed {trial.seed}, {short(trial.rung.params)}, {trial.arm.id}"
        run = self._run(result.key, name, {TRIAL: result.key, PARENT: self._parent}, result.seconds)
        if run.data.tags.get(LOGGED) == (mark := digest(numbers, self._parent)):
            return
        params = {"arm": trial.arm.id, "threshold": trial.arm.threshold, "seed": trial.seed, "role": trial.role}
        params |= {"params": trial.rung.params, "tokens": trial.rung.tokens, "unique_tokens": result.unique_tokens}
        params |= {"hardware": result.hardware, **vars(trial.rung.shape)}
        self._batch(
            run, numbers, {key: value for key, value in params.items() if key not in run.data.params}, result.curve
        )
        ended = run.info.start_time + round(1000 * result.seconds)
        self._client.set_terminated(run.info.run_id, "FAILED" if result.diverged else "FINISHED", ended)
        if run.data.tags.get(PARENT) != self._parent:
            self._client.set_tag(run.info.run_id, PARENT, self._parent)
        self._client.set_tag(run.info.run_id, LOGGED, mark)

    def _catch_up(self) -> None:
        self._open()
        for result in distinct(self._results):
            if result.key not in self._logged:
                self._log_trial(result)
                self._logged.add(result.key)

    def log_trials(self, results: Sequence[Result]) -> None:
        self._results = results
        with self._tolerant():
            self._catch_up()

    def _log_lineage(self) -> None:
        sets = [("corpus", self._plan.scored.corpus.key, tuple(self._config.corpus.locations), "training")]
        sets += [
            (one.name, one.key, self._config.eval[one.name].path or (), "eval")
            for one in self._evaluations
            if one.items
        ]
        store.log_inputs(
            self._client, self._parent, [(name, key, _source(paths), use) for name, key, paths, use in sets]
        )

    def _mark_compared(self, decision: Decision) -> None:
        for one in decision.compared(self._results):
            self._client.set_tag(self._runs[one.key].info.run_id, store.COMPARED, self._parent)

    def log_decision(self, decision: Decision, summary: Sequence[str], charts: Mapping[str, Chart]) -> None:
        with self._tolerant(), tempfile.TemporaryDirectory() as scratch:
            self._catch_up()
            parent = self._client.get_run(self._parent)
            self._batch(parent, _decision_numbers(decision) | {"budget_tokens": self._plan.budget.tokens}, {})
            note = _MARKUP.sub(lambda mark: f"&#{ord(mark[0])};", printable("\n\n".join(summary)))
            for key, value in {
                "verdict": decision.verdict,
                "pick": decision.pick.id,
                "mlflow.note.content": note[:5000],
            }.items():
                self._client.set_tag(self._parent, key, value)
            self._log_lineage()
            self._mark_compared(decision)
            Path(scratch, "config.yaml").write_text(as_yaml(self._config.given), encoding="utf-8")
            Path(scratch, "figures").mkdir()
            for name, chart in charts.items():
                Path(scratch, "figures", f"{name}.png").write_bytes(to_png(chart))
            files = self._study.files
            for file in (files.plan, files.decision, files.trials, files.audit, files.budget_map, files.report):
                if file.exists():
                    shutil.copy(file, scratch)
            store.log_folder(self._client, parent, scratch)
            self._client.set_terminated(self._parent)


def _source(paths: Sequence[str]) -> str:
    return json.dumps({"uri": redact(", ".join(paths))[:2000]})
