import shutil
from pathlib import Path

import pytest
from samples import snapshot

import keepline
from keepline import InputError

HALF = "export.threshold=50%"


def test_an_export_stays_clear_of_all_that_the_config_reads(config, tmp_path):
    (tmp_path / "shelf").mkdir()
    (tmp_path / "data" / "more").symlink_to(tmp_path / "shelf")
    (tmp_path / "alias").symlink_to(tmp_path / "data")
    kept = keepline.export(config, HALF).folder / "kept"
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a.jsonl").symlink_to(kept / "a.jsonl")
    before = snapshot(tmp_path / "data", kept.parent, tmp_path / "shelf")
    for corpus, folder in (
        ("study/export/kept", None),
        ("study/export/kept/a.jsonl", None),
        ("study/*/kept/*.jsonl", None),
        ("links", None),
        ("links/*.jsonl", None),
        ("data", "data/clean"),
        ("data", "alias/clean"),
        ("alias", "data/clean"),
        ("data", "shelf/clean"),
        ("data/**/*.jsonl", "data/clean"),
        ("dat*", "data-clean"),
    ):
        changes = [f"corpus.path={tmp_path / corpus}", f"export.path={tmp_path / folder if folder else 'null'}"]
        with pytest.raises(InputError, match="which this study reads"):
            keepline.export(config, "export.threshold=70%", *changes)
    for change in (f"eval.a={kept}", f"corpus.path=file://{kept}"):
        with pytest.raises(InputError, match="which this study reads"):
            keepline.export(config, "export.threshold=70%", change)
    assert snapshot(tmp_path / "data", kept.parent, tmp_path / "shelf") == before


def test_a_tier_that_was_moved_and_linked_back_is_a_corpus_like_any(config, tmp_path):
    kept = keepline.export(config, HALF).folder / "kept"
    kept.symlink_to(moved := shutil.move(kept, tmp_path / "moved"))
    with pytest.raises(InputError, match="which this study reads"):
        keepline.export(config, "export.threshold=70%", f"corpus.path={moved}")


@pytest.mark.parametrize(("corpus", "out"), [("data", "data/study"), ("data/**/*.jsonl*", "data/runs/a")])
def test_a_study_within_its_corpus_never_reads_its_own_export(config, tmp_path, corpus, out):
    changes = [f"corpus.path={tmp_path / corpus}", f"out={tmp_path / out}"]
    for share in ("50%", "70%"):
        assert keepline.export(config, f"export.threshold={share}", *changes).manifest["records"] == 300


def test_an_export_replaces_only_its_own_and_says_so(config, tmp_path):
    config["export"] = {"path": str(tmp_path / "clean")}
    first = keepline.export(config, HALF)
    before, other = snapshot(first.folder), f"out={tmp_path / 'other'}"
    for changes, message in (
        ([other], "another study"),
        ([other, "export.ids_only=true"], "another study"),
        (["export.ids_only=true"], "a keep-list alone would replace"),
        ([other, f"export.path={first.folder / 'kept' / 'inner'}"], "within the export"),
    ):
        with pytest.raises(InputError, match=message):
            keepline.export(config, HALF, *changes)
    assert snapshot(first.folder) == before and not first.notes and not keepline.export(config, HALF).notes
    (note,) = keepline.export(config, "export.threshold=70%").notes
    assert "replaces" in note and first.manifest["arm"] in note


def test_the_mark_of_a_study_can_be_damaged_or_deleted(config):
    keepline.export(config, HALF)
    mark = Path(config["out"], "study.json")
    whole = mark.read_text()
    for damage in (lambda: mark.write_text(whole[:20]), lambda: mark.write_text("[]"), mark.unlink):
        damage()
        keepline.export(config, HALF)
        assert mark.read_text() == whole
