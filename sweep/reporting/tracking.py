"""MLflow, which no other module touches. It is a view of the trials' records, so logging can always be caught up."""

import json
import logging
import os
import re
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from keepline.errors import InputError, log, printable, redact
from keepline.files import digest
from keepline.quantities import short
from keepline.sweep.config.loading import as_yaml, public
from keepline.sweep.config.settings import Config
from keepline.sweep.method.budget import effective
from keepline.sweep.method.decision import Decision
from keepline.sweep.method.suite import Evaluation
from keepline.sweep.method.trials import Result
from keepline.sweep.planning.plan import Plan
from keepline.sweep.reporting.charts import Chart, to_png
from keepline.sweep.study.basis import DECISION
from keepline.sweep.study.store import Files, Study
from keepline.sweep.study.tabular import distinct

ARTIFACTS = "mlflow-artifacts"
PARENT = "mlflow.parentRunId"
STUDY, SETUP, TRIAL, LOGGED = "keepline.study", "keepline.setup", "keepline.trial", "keepline.logged"
# Telemetry starts when MLflow is imported, and a dead server would cost four minutes of retries.
PRIVATE = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
PATIENCE = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


# The server would otherwise fetch a catalogue of models, and start background workers that nothing here uses.
SERVER = {
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}
SQLITE = "sqlite:///"
TRAINING_VIEW = {"mlflow.experimentKind": "custom_model_development"}


def named_server(config: Config) -> str | None:
    return config.mlflow.uri or os.environ.get("MLFLOW_TRACKING_URI") or None


def _connect(config: Config) -> tuple[Any, str]:
    """A client, and the id of the config's experiment, which is made if need be."""
    os.environ.update(PRIVATE | {key: os.environ.get(key, value) for key, value in PATIENCE.items()})
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    client, name = mlflow.MlflowClient(uri := _uri(config)), config.mlflow.experiment
    artifacts = _artifacts_beside(uri, Path(config.out))
    if not (found := client.get_experiment_by_name(name)):
        return client, client.create_experiment(name, artifacts, TRAINING_VIEW)
    if artifacts and not named_server(config) and found.artifact_location != artifacts:
        _follow_move(uri, found.experiment_id, artifacts)
    return client, found.experiment_id


def _follow_move(uri: str, experiment: str, artifacts: str) -> None:
    """MLflow stores absolute paths, and its client cannot change them. Its store's own models can."""
    from mlflow.store.tracking.dbmodels.models import SqlExperiment
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with SqlAlchemyStore(uri, artifacts).ManagedSessionMaker(read_only=False) as session:
        stored = session.get(SqlExperiment, int(experiment))
        stored.artifact_location = artifacts
        for run in stored.runs:
            run.artifact_uri = f"{artifacts}/{run.run_uuid}/artifacts"


def _uri(config: Config) -> str:
    return named_server(config) or f"{SQLITE}{Files.under(config.out).mlflow}"


def _artifacts_beside(uri: str, out: Path) -> str | None:
    """A server places artifacts itself. A database does not, and would leave ./mlruns behind."""
    if uri.startswith(("http", "databricks")):
        return None
    folder = Path(uri.removeprefix(SQLITE)).resolve().parent if uri.startswith(SQLITE) else out
    return (folder / ARTIFACTS).as_uri()


def ui_command(config: Config, port: int) -> tuple[list[str], dict[str, str], str]:
    """The command and environment that serve a study's SQLite store on loopback, and the page of its runs."""
    out, uri = Path(config.out), _uri(config)
    if not uri.startswith(SQLITE):
        raise InputError(f"this study logs to {uri}; open it there")
    if not os.path.exists(uri.removeprefix(SQLITE)):
        raise InputError(f"there is no MLflow store at {uri.removeprefix(SQLITE)} yet; `keepline run` makes it")
    options = ["--backend-store-uri", uri, "--default-artifact-root", str(_artifacts_beside(uri, out))]
    options += ["--no-serve-artifacts", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    # MLflow's front page is its view for language-model apps, which hides training runs.
    page = f"#/experiments/{_connect(config)[1]}/runs?workflowType=machine_learning"
    return [sys.executable, "-P", "-m", "mlflow", "server", *options], PRIVATE | SERVER, page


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
    """One parent run for each set-up of a study, and one child for each trial, however often it is logged."""

    def __init__(self, config: Config, study: Study, plan: Plan, evaluations: Sequence[Evaluation]) -> None:
        self._config, self._study, self._plan, self._evaluations = config, study, plan, evaluations
        self._client: Any = None
        self._experiment = self._parent = ""
        self._runs: dict[str, Any] = {}
        self._logged: set[str] = set()
        self._results: Sequence[Result] = ()
        self._behind = False

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if self._parent and kind:
            with self._tolerant():
                self._client.set_terminated(self._parent, "FAILED" if issubclass(kind, Exception) else "KILLED")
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
        self._client, self._experiment = _connect(config)
        client = self._client
        search = partial(client.search_runs, [self._experiment], f"tags.`{STUDY}` = '{self._study.state.id}'")
        page = search()
        runs = list(page)
        while page.token:
            page = search(page_token=page.token)
            runs += page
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

    def _run(self, key: str, name: str, tags: Mapping[str, str]) -> Any:
        if key not in self._runs:
            self._runs[key] = self._client.create_run(
                self._experiment, tags={STUDY: self._study.state.id, **tags}, run_name=printable(name)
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
        from mlflow.entities import Metric, Param

        old, now = run.data.metrics, int(time.time() * 1000)
        metrics = [
            Metric(key, value, now, 0) for key, value in numbers.items() if value is not None and old.get(key) != value
        ]
        metrics += [Metric("train_loss", loss, run.info.start_time, int(tokens)) for tokens, loss in curve]
        self._client.log_batch(run.info.run_id, metrics, [Param(key, str(value)) for key, value in params.items()])

    def _log_trial(self, result: Result) -> None:
        trial, numbers = result.trial, _trial_numbers(result, self._evaluations)
        purpose = "" if trial.role == "race" else f", {trial.role}"
        name = f"{trial.arm.id}, {short(trial.rung.params)}, E={result.epochs:.2g}, seed {trial.seed}{purpose}"
        run = self._run(result.key, name, {TRIAL: result.key, PARENT: self._parent})
        if run.data.tags.get(LOGGED) == (mark := digest(numbers, self._parent)):
            return
        params = {"arm": trial.arm.id, "threshold": trial.arm.threshold, "seed": trial.seed, "role": trial.role}
        params |= {"params": trial.rung.params, "tokens": trial.rung.tokens, "unique_tokens": result.unique_tokens}
        params |= {"hardware": result.hardware, **vars(trial.rung.shape)}
        self._batch(
            run, numbers, {key: value for key, value in params.items() if key not in run.data.params}, result.curve
        )
        self._client.set_terminated(run.info.run_id, "FAILED" if result.diverged else "FINISHED")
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
        from mlflow.entities import Dataset, DatasetInput, InputTag

        sets = [("corpus", self._plan.scored.corpus.key, self._config.corpus.path, "training")]
        sets += [
            (one.name, one.key, self._config.eval[one.name].path or (), "eval")
            for one in self._evaluations
            if one.items
        ]
        inputs = [
            DatasetInput(Dataset(name, key, "local", _source(paths)), [InputTag("mlflow.data.context", context)])
            for name, key, paths, context in sets
        ]
        self._client.log_inputs(self._parent, inputs)

    def _log_files(self, run: Any, folder: str) -> None:
        """The client's own `log_artifacts` remembers where a run's files went, even after the study has moved."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        get_artifact_repository(run.info.artifact_uri, self._client.tracking_uri).log_artifacts(folder)

    def log_decision(self, decision: Decision, summary: Sequence[str], charts: Mapping[str, Chart]) -> None:
        with self._tolerant(), tempfile.TemporaryDirectory() as scratch:
            self._catch_up()
            parent = self._client.get_run(self._parent)
            self._batch(parent, _decision_numbers(decision) | {"budget_tokens": self._plan.budget.tokens}, {})
            # A description is rendered as Markdown, and these sentences hold the user's names.
            note = re.sub(r"([\\`*_\[\]<>&!#|~])", r"\\\1", printable(" ".join(summary)))
            for key, value in {
                "verdict": decision.verdict,
                "pick": decision.pick.id,
                "mlflow.note.content": note[:5000],
            }.items():
                self._client.set_tag(self._parent, key, value)
            self._log_lineage()
            Path(scratch, "config.yaml").write_text(as_yaml(self._config.given), encoding="utf-8")
            Path(scratch, "figures").mkdir()
            for name, chart in charts.items():
                Path(scratch, "figures", f"{name}.png").write_bytes(to_png(chart))
            files = self._study.files
            for file in (files.plan, files.decision, files.trials, files.audit, files.budget_map, files.report):
                if file.exists():
                    shutil.copy(file, scratch)
            self._log_files(parent, scratch)
            self._client.set_terminated(self._parent)


def _source(paths: Sequence[str]) -> str:
    return json.dumps({"uri": redact(", ".join(paths))[:2000]})
