"""Each archive in stored/ is a corpus, config, study and export as a release wrote them. None is ever rewritten."""

import json
import sqlite3
import tarfile
from pathlib import Path

import pytest

import keepline


@pytest.mark.parametrize("archive", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name)
def test_a_released_study_opens_whole_and_trains_nothing(archive, launched, tmp_path):
    with tarfile.open(archive) as stored:
        stored.extractall(tmp_path, filter="data")
    config, study = tmp_path / "study.yaml", tmp_path / "study"
    decision, manifest = (json.loads((study / name).read_text()) for name in ("decision.json", "export/manifest.json"))
    tables, trials = sorted(study.glob("scores/*/*")), (study / "trials.csv").read_text()

    def runs():
        return sorted(sqlite3.connect(study / "mlflow.db").execute("SELECT run_uuid, status FROM runs"))

    logged = runs()
    assert keepline.budget_map(config).at(30_000).pick in [arm["id"] for arm in decision["arms"]]
    assert json.loads((keepline.export(config).folder / "manifest.json").read_text()) == manifest
    assert keepline.run(config).summary == decision["summary"]
    assert not launched and runs() == logged
    assert (sorted(study.glob("scores/*/*")), (study / "trials.csv").read_text()) == (tables, trials)
    assert keepline.export(config, "export.threshold=30%").manifest["records"] == manifest["records"]
