"""Each archive in stored/ is a corpus, config, study and export as a release wrote them. None is ever rewritten."""

import json
import sqlite3
import tarfile

import pandas as pd
import pytest
from samples import TESTS, ids_by_tier, scores_of, snapshot

import keepline
from keepline import InputError

STORED = TESTS / "stored"


def unpacked(name, folder):
    with tarfile.open(STORED / name) as stored:
        stored.extractall(folder, filter="data")
    config = folder / "study.yaml"
    config.write_text(config.read_text().replace(", whole_documents: true", ""))  # the changelog's upgrade step
    return folder / "study.yaml", folder / "study"


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("format-1*.tar.xz")))
def test_a_released_study_opens_whole_and_trains_nothing(name, launched, tmp_path):
    config, study = unpacked(name, tmp_path)
    decision, manifest = (json.loads((study / name).read_text()) for name in ("decision.json", "export/manifest.json"))
    records, trials = snapshot(study / "trials"), pd.read_csv(study / "trials.csv")

    def runs():
        return sorted(sqlite3.connect(study / "mlflow.db").execute("SELECT run_uuid, status FROM runs"))

    logged, old_map = runs(), json.loads((study / "map.json").read_text())
    assert keepline.budget_map(config).at(30_000).pick in [arm["id"] for arm in decision["arms"]]
    upgraded = json.loads((study / "decision.json").read_text())
    for new, old in zip([upgraded, *upgraded["arms"]], [decision, *decision["arms"]], strict=True):
        assert new | {"arms": 0} == old | {"gain": None, "proxy_gain": old["gain"], "arms": 0}
    assert json.loads((study / "map-format-1.json").read_text()) == old_map
    keepline.plan(config)
    exported = keepline.export(config).manifest
    assert [exported[key] for key in ("arm", "records")] == [manifest[key] for key in ("arm", "records")]
    for change in ("trainer.objective=mlm", "budget.tokens=31k", "eval.addresses.limit=5", "corpus.dedup=none"):
        with pytest.raises(InputError, match="is for another"):
            keepline.export(config, change)
    for _ in range(2):
        keepline.run(config)
        again = json.loads((study / "decision.json").read_text())
        assert all(again[key] == decision[key] for key in ("id", "rule", "flops_spent")) and set(decision) < set(again)
        assert again["proxy_gain"]["value"] == pytest.approx(decision["gain"]["value"]) and again["gain"]
    assert not launched and runs() == logged and snapshot(study / "trials") == records
    pd.testing.assert_frame_equal(pd.read_csv(study / "trials.csv"), trials)


def test_a_study_of_format_2_keeps_its_plan_decision_and_export(launched, untracked, tmp_path):
    """It has rewrites and an anneal."""
    config, study = unpacked("format-2.tar.xz", tmp_path)

    def stored():
        plan, decision = (json.loads((study / name).read_text()) for name in ("plan.json", "decision.json"))
        counts = {arm["id"]: arm["unique_tokens"] for arm in plan["arms"]}
        return counts, decision["id"], snapshot(study / "trials"), snapshot(study / "export" / "kept")

    before, bound = stored(), json.loads((study / "decision.json").read_text())["regret_bound"]
    assert keepline.budget_map(config).at(30_000).pick == keepline.export(config).manifest["arm"] == before[1]
    assert keepline.run(config).decision.regret_bound == pytest.approx(bound)
    assert stored() == before and not launched


def test_a_study_whose_counts_were_wrong_is_recounted_and_says_so(launched, untracked, tmp_path, caplog):
    config, study = unpacked("format-1-recounted.tar.xz", tmp_path)
    old = {arm["id"]: arm for arm in json.loads((study / "plan.json").read_text())["arms"]}

    export = keepline.export(config, "eval=null")

    tiers, plan = ids_by_tier(export), keepline.plan(config)
    assert tiers["overlap"] == {"leak"} and "d2" in tiers["kept"] and "spoiled" in tiers["duplicates"]
    scores = pd.read_parquet(tmp_path / "data").query("ok == 1 and id != 'leak'").quality.astype(str).astype(float)
    assert plan.arms.documents.tolist() == [len(scores), sum(scores >= 0.5), sum(scores >= 0.7)]
    assert "column" in caplog.text
    assert plan.recounts == {arm.id: (old[arm.id]["unique_tokens"], arm.unique_tokens) for arm in plan.all_arms}
    assert all(f"{count:,}" in " ".join(export.notes) for counts in plan.recounts.values() for count in counts)
    assert not any(b"made-up-secret" in (study / name).read_bytes() for name in ("sweep.json", "report.html"))

    (tmp_path / "train.py").write_text((tmp_path / "train.py").read_text() + "\n")
    with pytest.raises(InputError, match="another trainer"):
        keepline.export(config)


def test_a_classifier_that_read_documents_whole_goes_on_doing_so(tmp_path):
    config, study = unpacked("format-1-whole-documents.tar.xz", tmp_path)
    (table,) = study.glob("scores/classifier-*/*")
    stored = pd.read_parquet(table).score.tolist()
    table.unlink()
    assert scores_of(keepline.plan(config)).tolist() == pytest.approx(stored)
    assert scores_of(keepline.plan(config, "out=new")).tolist() != pytest.approx(stored, rel=0.01)
