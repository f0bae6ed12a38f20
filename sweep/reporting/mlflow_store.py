"""MLflow, which no other module imports: reaching a store, serving it, and reading an experiment's runs."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from keepline.errors import InputError
from keepline.sweep.config.settings import Config
from keepline.sweep.study.store import Files, study_id

ARTIFACTS = "mlflow-artifacts"
STUDY = "keepline.study"
# On each run that a decision compared, the id of the parent that holds the decision.
COMPARED = "compared"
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


def _client(uri: str) -> Any:
    os.environ.update(PRIVATE | {key: os.environ.get(key, value) for key, value in PATIENCE.items()})
    import mlflow

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    logging.getLogger("urllib3").setLevel(logging.ERROR)
    return mlflow.MlflowClient(uri)


def connect(config: Config) -> tuple[Any, str]:
    """A client, and the id of the config's experiment, which is made if need be."""
    client, name = _client(uri := _uri(config)), config.mlflow.experiment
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


def ui_command(config: Config, port: int) -> tuple[list[str], dict[str, str], dict[str, str]]:
    """The command and environment that serve a study's SQLite store on loopback, and its pages by what they show."""
    out, uri = Path(config.out), _uri(config)
    if not uri.startswith(SQLITE):
        raise InputError(f"this study logs to {uri}; open it there")
    if not os.path.exists(uri.removeprefix(SQLITE)):
        raise InputError(f"there is no MLflow store at {uri.removeprefix(SQLITE)} yet; `keepline run` makes it")
    options = ["--backend-store-uri", uri, "--default-artifact-root", str(_artifacts_beside(uri, out))]
    options += ["--no-serve-artifacts", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    client, experiment = connect(config)
    # MLflow's front page is its view for language-model apps, which hides training runs.
    pages = {"All runs": f"#/experiments/{experiment}/runs?workflowType=machine_learning"}
    decided = list(search(client, experiment, f"tags.verdict != '' and tags.`{STUDY}` = '{study_id(out)}'"))
    if decided:
        condition = quote(f"tags.{COMPARED} = '{max(decided, key=lambda run: run.info.end_time or 0).info.run_id}'")
        # In any order but by date, runs are not folded under their parent. In this one, each cut's first run leads.
        order = f"orderByKey={quote('params.`seed`')}&orderByAsc=true"
        pages = {"The runs that were compared": f"{pages['All runs']}&{order}&searchFilter={condition}", **pages}
    return [sys.executable, "-P", "-m", "mlflow", "server", *options], PRIVATE | SERVER, pages


def search(client: Any, experiment: str, condition: str = "") -> Iterator[Any]:
    """The runs, newest first."""
    yield from (page := client.search_runs([experiment], condition))
    while page.token:
        yield from (page := client.search_runs([experiment], condition, page_token=page.token))


def experiment_rows(uri: str | None, name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each run's name and values, as MLflow's own data frames have them."""
    if not (uri := uri or os.environ.get("MLFLOW_TRACKING_URI")):
        raise InputError("say where the MLflow store is, as in uri=sqlite:///mlflow.db, or set MLFLOW_TRACKING_URI")
    if uri.startswith(SQLITE) and not os.path.isfile(uri.removeprefix(SQLITE)):
        raise InputError(f"there is no MLflow store at {uri.removeprefix(SQLITE)}")
    try:
        experiment = (client := _client(uri)).get_experiment_by_name(name)
        for run in search(client, experiment.experiment_id) if experiment else ():
            kinds = {"params": run.data.params, "metrics": run.data.metrics, "tags": run.data.tags}
            values = {f"{kind}.{key}": value for kind, own in kinds.items() for key, value in own.items()}
            yield run.info.run_name, values | {"status": run.info.status}
    except Exception as error:  # each kind of store has errors of its own
        raise InputError(f"cannot read the MLflow store at {uri}: {str(error)[:300]}") from None
    if not experiment:
        raise InputError(f"the MLflow store at {uri} has no experiment called {name!r}")


def log_values(
    client: Any, run: str, metrics: Sequence[tuple[str, float, int, int]], params: Mapping[str, Any]
) -> None:
    """A metric is its key, value, time and step."""
    from mlflow.entities import Metric, Param

    client.log_batch(run, [Metric(*one) for one in metrics], [Param(key, str(value)) for key, value in params.items()])


def log_inputs(client: Any, run: str, sets: Sequence[tuple[str, str, str, str]]) -> None:
    """A set is its name, digest, source and use."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    inputs = [
        DatasetInput(Dataset(name, key, "local", source), [InputTag("mlflow.data.context", use)])
        for name, key, source, use in sets
    ]
    client.log_inputs(run, inputs)


def log_folder(client: Any, run: Any, folder: str) -> None:
    """The client's own `log_artifacts` remembers where a run's files went, even after the study has moved."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    get_artifact_repository(run.info.artifact_uri, client.tracking_uri).log_artifacts(folder)
