import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest
import yaml

import keepline


def runs_in(uri):
    import mlflow

    client = mlflow.MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("keepline").experiment_id])
    parents = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    return client, parents, [run for run in runs if run not in parents]


def test_the_store_mirrors_the_records_and_a_server_that_was_down_is_caught_up(
    runnable, launched, tmp_path, monkeypatch, caplog, browser
):
    monkeypatch.chdir(tmp_path)
    runnable |= {
        "trainer": {},
        "sweep": {"seeds": 2, "confirm": 1, "map": False},
        "budget": {"params": "37k", "tokens": "8k"},
    }
    outcome = keepline.run(runnable)
    runnable["out"] = str(shutil.move(runnable["out"], tmp_path / "moved"))
    keepline.run(runnable)

    client, (parent,), children = runs_in(f"sqlite:///{runnable['out']}/mlflow.db")
    assert {run.info.status for run in (parent, *children)} == {"FINISHED"}
    assert (parent.data.tags["verdict"], parent.data.params["sweep.seeds"]) == (outcome.verdict, "2")
    assert {one.dataset.name for one in parent.inputs.dataset_inputs} == {"corpus", "speeches"}
    assert {"report.html", "plan.json", "decision.json", "config.yaml", "figures"} <= {
        one.path for one in client.list_artifacts(parent.info.run_id)
    }
    assert sorted(run.data.metrics["speeches"] for run in children) == sorted(outcome.trials.speeches)
    assert {"unique_yield", "epochs", "effective_tokens"} <= set(children[0].data.metrics)
    assert len(client.get_metric_history(children[0].info.run_id, "train_loss")) == 40
    seconds = [(run.info.end_time - run.info.start_time) / 1000 for run in children]
    assert sorted(seconds) == pytest.approx(sorted(outcome.trials.seconds), abs=0.06)
    assert len({run.info.run_name[:16] for run in children}) == len(children)
    assert all("threshold" in run.data.metrics and run.data.tags["compared"] == parent.info.run_id for run in children)
    assert outcome.answer[0] in parent.data.tags["mlflow.note.content"]
    again = keepline.fit("mlflow:keepline", "metric=speeches", f"uri=sqlite:///{runnable['out']}/mlflow.db").decision
    gains = [{one.arm.id: one.proxy_gain.value for one in decision.arms} for decision in (again, outcome.decision)]
    assert gains[0] == pytest.approx(gains[1]) and again.pick.id == outcome.decision.pick.id
    assert not (tmp_path / "mlruns").exists() and not (tmp_path / "study").exists()

    # A second study logs to the first one's store, which `keepline ui` serves as a real MLflow server.
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    second = [f"out={tmp_path / 'second'}", f"mlflow.uri=http://me:hunter2@127.0.0.1:{port}"]
    count = len(keepline.run(runnable, *second).trials)
    assert "caught up later" in caplog.text
    Path("first.yaml").write_text(yaml.safe_dump(runnable))
    with subprocess.Popen(
        [sys.executable, "-m", "keepline", "ui", "first.yaml", "--port", str(port)], stdout=subprocess.PIPE, text=True
    ) as ui:
        try:
            for _ in range(240):
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    time.sleep(0.5)
            link = ui.stdout.readline().split()[-1]
            assert link.endswith(f"searchFilter=tags.compared%20%3D%20%27{parent.info.run_id}%27")
            if browser:
                (page := browser.new_page(viewport={"width": 1400, "height": 1000})).goto(link)
                for run in children:
                    page.get_by_text(run.info.run_name, exact=True).wait_for(timeout=60_000)
                page.close()
            servers = psutil.Process(ui.pid).children(recursive=True)
            assert {one.laddr.ip for server in servers for one in server.net_connections()} == {"127.0.0.1"}
            launched.clear()
            for _ in range(2):
                keepline.run(runnable, *second)
            _, parents, everything = runs_in(f"http://127.0.0.1:{port}")
        finally:
            ui.terminate()
    assert (len(parents), len(everything), launched) == (2, len(children) + count, [])
    assert {run.info.status for run in parents} == {"FINISHED"}
    assert not psutil.wait_procs(servers, timeout=20)[1]
    files = [Path(folder, name) for out in ("moved", "second") for folder, _, names in os.walk(out) for name in names]
    assert "hunter2" not in caplog.text and not any(b"hunter2" in file.read_bytes() for file in files)
