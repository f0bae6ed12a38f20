import re

import nbformat
import pandas as pd
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient
from samples import TESTS

# The same guards as keepline's own: without them Ray would listen on every interface and ask which cloud it is on.
OWN_RAY = """
import os, shutil, tempfile
from unittest import mock

os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
os.environ.update(RAY_enable_metrics_collection="0")
import ray
from ray._private import node, ray_constants

ray_constants.ENABLE_RAY_CLUSTER, scratch = False, tempfile.mkdtemp(dir="/tmp")
with mock.patch.object(node.Node, "start_api_server"):
    ray.init("local", include_dashboard=False, num_cpus=1, object_store_memory=10**8, _temp_dir=scratch)
try:
    mine = ray.put("still here")
    secret = os.urandom(8).hex().encode()

    def doubled(trial):
        stored = Path(trial["folder"]).parents[2].rglob("*")
        assert not any(secret in file.read_bytes() for file in stored if file.suffix in (".pkl", ".json"))
        return {"addresses": 2 * bigram_model(trial)["addresses"]}

    again = keepline.run(config, {"trainer": doubled, "sweep.seeds": 1, "filter.thresholds": [0.2]})
    assert ray.get(mine) == "still here"
finally:
    ray.shutdown()
    shutil.rmtree(scratch, ignore_errors=True)
assert again.trials.addresses[0] == 2 * outcome.trials.addresses[0]
plain = keepline.run(config, {"out": "second", "sweep.seeds": 1, "filter.thresholds": [0.2]})
assert plain.trials.addresses[0] == outcome.trials.addresses[0] and not ray.is_initialized()
"""


@pytest.mark.slow
@pytest.mark.parametrize("afterwards", ["", OWN_RAY], ids=["alone", "own-ray"])
def test_the_notebook_runs_from_top_to_bottom(afterwards, tmp_path, monkeypatch):
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "IPYTHONDIR", "HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    notebook = nbformat.read(TESTS.parent / "examples" / "notebook.ipynb", 4)
    shipped = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in shipped)
    notebook.cells.append(nbformat.v4.new_code_cell(afterwards))

    kernel = AsyncKernelManager(kernel_name="python3", ip="127.0.0.1")
    NotebookClient(notebook, kernel, timeout=400).execute(cwd=tmp_path, cleanup_kc=True)

    outputs = [output for cell in shipped for output in cell.outputs]
    assert not [output for output in outputs if output.output_type == "display_data" or output.get("name") == "stderr"]
    assert re.search(r"\r +\d+ of \d+ ", "".join(output.get("text", "") for output in outputs))
    drawn = [output.data for output in outputs if "<img" in output.get("data", {}).get("text/html", "")]
    assert [data["text/plain"].partition(":")[0] for data in drawn] == ["Plan", "Outcome", "Export"]
    kept, lower = (pd.read_parquet(tmp_path / "runs/notebook/export" / tier).text for tier in ("kept", "lower"))
    assert kept.str.count(" eht ").mean() < lower.str.count(" eht ").mean() / 2
