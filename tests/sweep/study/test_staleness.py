import shutil
from pathlib import Path

import pytest
from samples import read_jsonl, snapshot, write_jsonl

import keepline
from keepline import InputError, locks
from keepline.files import to_path
from keepline.sweep.config.loading import load_config
from keepline.sweep.study.store import locked_study

pytestmark = pytest.mark.usefixtures("untracked")


def test_every_command_holds_an_answer_to_what_it_rests_on(runnable, launched, held_out, tmp_path):
    runnable["sweep"] = {"seeds": 2, "confirm": 1}
    pick = keepline.run(runnable).decision.pick.id
    other = write_jsonl(tmp_path / "other.jsonl", read_jsonl(held_out)[:9])
    for change, part in (
        (f"eval.speeches.path={other}", "evaluation"),
        (f"eval.more={{path: {other}, weight: 1}}", "evaluation"),
        ("trainer.objective=mlm", "trainer"),
        ("trainer.function=null", "trainer"),
        ("filter.keep=below", "corpus or filter"),
    ):
        for command in (keepline.export, keepline.budget_map, keepline.backtest):
            with pytest.raises(InputError, match=f"is for another .*{part}"):
                command(runnable, change)
        assert keepline.plan(runnable, change).from_map is None
        assert "no decision yet" in Path(runnable["out"], "report.html").read_text()
    for harmless in (f"eval.watched={other}", "sweep.seeds=9", "eval=null"):
        assert keepline.export(runnable, harmless).manifest["arm"] == pick
        assert keepline.budget_map(runnable, harmless, "budget.tokens=9k").arms


def test_a_backtest_tests_the_studys_own_pick_and_leaves_it_as_it_is(runnable, launched):
    runnable |= {"sweep": {"seeds": 2, "confirm": 1}}
    decision, out = keepline.run(runnable).decision, Path(runnable["out"])
    files = [out / name for name in ("decision.json", "map.json", "sweep.json", "trials.csv", "report.html")]
    before = [file.read_bytes() for file in files]
    assert keepline.backtest(runnable, "sweep.backtest_seeds=1").outcome.decision == decision
    assert [file.read_bytes() for file in files] == before


@pytest.mark.parametrize("left", [0, 0.5])
def test_every_damaged_cache_is_worked_out_again(config, held_out, tmp_path, left):
    config |= {"tokenizer": {"vocab_size": 400}, "eval": {"a": str(held_out)}, "audit": {"documents": 20}}
    config["corpus"]["dedup"] = "near"
    expected, out = keepline.export(config, "export.threshold=50%").manifest, Path(config["out"])
    audit = keepline.plan(config).audit
    for file in snapshot(out / "cache", out / "scores", out / "tokenizers"):
        file.write_bytes(file.read_bytes()[: int(left * file.stat().st_size)])
    shutil.rmtree(out / "export")
    assert keepline.export(config, "export.threshold=50%").manifest == expected
    assert keepline.plan(config).audit == audit


@pytest.mark.parametrize("remote", [False, True])
def test_two_studies_take_turns_at_one_storage(config, tmp_path, remote, request):
    config["storage"] = request.getfixturevalue("s3") and "s3://bucket/turns" if remote else str(tmp_path / "storage")
    second = config | {"out": str(tmp_path / "second")}
    with locked_study(load_config(config)), pytest.raises(InputError, match="another keepline command"):
        keepline.plan(second)
    with locked_study(load_config(second)):
        pass


def test_the_remote_lock_of_a_killed_command_lapses(s3, tmp_path, monkeypatch):
    folder = to_path("s3://bucket/lapses")
    with locks.locked(folder, tmp_path):
        left = (folder / locks.LOCK).read_bytes()
    for home, lapses in ((tmp_path, 120), (tmp_path / "other", 0)):
        (folder / locks.LOCK).write_bytes(left)
        monkeypatch.setattr(locks, "LAPSES_SECONDS", lapses)
        with locks.locked(folder, home):
            assert (folder / locks.LOCK).read_bytes() != left
    assert not (folder / locks.LOCK).exists()


def test_a_remote_lock_holds_on_a_store_that_overwrites_regardless(s3, tmp_path, monkeypatch):
    folder = to_path("s3://bucket/overwrites")
    opener = type(folder).open
    monkeypatch.setattr(type(folder), "open", lambda file, mode, **rest: opener(file, mode.replace("x", "w"), **rest))
    with (
        locks.locked(folder, tmp_path),
        pytest.raises(InputError, match="another keepline command"),
        locks.locked(folder, tmp_path / "other"),
    ):
        pass
