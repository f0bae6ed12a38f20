import numpy as np
import pandas as pd
import pytest

import keepline
from keepline import InputError
from keepline.sweep.forecasting.step import published_cost

SIZES = (1e8, 4e8, 1e9)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(tmp_path, rows):
    pd.DataFrame(rows).to_csv(tmp_path / "runs.csv", index=False)
    return tmp_path / "runs.csv"


def ladder(**values):
    """One seed of each threshold at three sizes. `values` gives each metric from the threshold and the size's rank."""
    return [
        {"threshold": threshold, "params": params, "tokens": 20 * params, "unique_tokens": 1e12 * share}
        | {name: value(threshold, rank) for name, value in values.items()}
        for rank, params in enumerate(SIZES)
        for threshold, share in ((None, 1), (2, 0.5), (3, 0.2))
    ]


def test_a_table_as_people_save_it(tmp_path):
    generator, lines = np.random.default_rng(0), ["Our runs", "Threshold;Params;Tokens;Unique tokens;Seed;Val loss"]
    for threshold, unique, gain in (("", 40e9, 0), ("0,5", 20e9, 0.04), ("0,9", 2e9, 0.06)):
        for tokens in (2e9, 20e9, 60e9):
            mean = (2 + (tokens / 1e9) ** -0.3) * (1 + published_cost(tokens / unique)) - gain
            lines += [
                f"{threshold};1B;{tokens:.0f};{unique:.0f};{n};{generator.normal(mean, 0.002):.4f}" for n in range(3)
            ]
    (tmp_path / "runs.csv").write_text("\n".join(lines))
    fitted = keepline.fit(tmp_path / "runs.csv", "metric=val loss", "budget={params: 1B, tokens: 20B}")
    assert (fitted.decision.threshold, fitted.decision.verdict, fitted.point.pick) == (0.5, "clear", "threshold 0.5")
    assert fitted.decision.gain.low < 0.04 < fitted.decision.gain.high
    assert (
        keepline.fit(tmp_path / "runs.csv", "metric=val loss", "budget={params: 1B, tokens: 900B}").point.pick
        == "no-filter"
    )


def test_one_seed_that_wins_at_every_size_is_picked(tmp_path):
    runs = written(tmp_path, ladder(loss=lambda threshold, rank: 3.2 - 0.3 * rank - 0.05 * (threshold == 3)))
    assert keepline.fit(runs).decision.threshold == 3


def test_a_score_needs_its_direction(tmp_path):
    runs = written(tmp_path, ladder(accuracy=lambda threshold, rank: 0.4 + 0.05 * rank + 0.03 * (threshold == 2)))
    with pytest.raises(InputError, match="higher_is_better=true"):
        keepline.fit(runs, "metric=accuracy")
    assert keepline.fit(runs, "metric=accuracy", "higher_is_better=true").decision.threshold == 2


def test_every_arm_is_shown_at_a_budget_that_no_run_matches(tmp_path):
    runs = written(tmp_path, ladder(loss=lambda threshold, rank: 3.2 - 0.3 * rank - 0.01 * (threshold or 0)))
    fitted = keepline.fit(runs, "budget={params: 8B, tokens: 4.2T}", "tolerance=1%")
    assert len(fitted.decision.arms) == 3 and fitted.point.pick == fitted.decision.pick.id == "no-filter"
    assert fitted.decision.tolerance == 0.01 and all(one.gain.low < one.gain.high for one in fitted.decision.arms[1:])


def winning_three():
    return ladder(loss=lambda threshold, rank: 3.2 - 0.3 * rank - 0.05 * (threshold == 3))


def test_an_export_with_its_own_names_and_a_frame_give_what_a_plain_table_does(tmp_path):
    plain = keepline.fit(written(tmp_path, winning_three()))
    names = {"threshold": "params.Edu Cut", "params": "params.size", "tokens": "params.tokens", "loss": "metrics.loss"}
    crashed = {"threshold": 2, "params": 1e9, "tokens": 2e10, "unique_tokens": 5e11, "loss": 0.1, "State": "crashed"}
    table = pd.DataFrame([*winning_three(), crashed, {"State": "finished"}]).rename(columns=names)
    table.to_csv(tmp_path / "export.csv", index=False)
    for source in (table, tmp_path / "export.csv"):
        with pytest.raises(InputError, match="columns.params=NAME"):
            keepline.fit(source)
        fitted = keepline.fit(source, "columns={threshold: edu cut, params: size}")
        assert fitted.decision == plain.decision
    assert fitted.remarks[-2:] == [
        "1 run left out (line 11): not finished.",
        "1 run left out (line 12): no finite loss.",
    ]
    assert "Keep threshold 3" in fitted.report.read_text()


@pytest.mark.parametrize("only_the_winner", [False, True])
def test_confirming_runs_choose_where_there_are_no_others(only_the_winner, tmp_path):
    rows = [
        row | {"role": "race" if only_the_winner and row["threshold"] != 3 else "confirm"} for row in winning_three()
    ]
    assert keepline.fit(written(tmp_path, rows)).decision.threshold == 3


def test_runs_of_other_hyperparameters_or_families_are_never_compared(tmp_path):
    rows = [row | {"lr": 0.003, "family": "web/edu" if row["threshold"] else "web/none"} for row in winning_three()]
    lucky = rows[-2] | {"lr": 0.01, "loss": 1.5}
    other = [row | {"family": row["family"].replace("web", "code"), "loss": 9 - row["loss"]} for row in rows]
    runs = written(tmp_path, [*rows, lucky, *other])
    with pytest.raises(InputError, match="family= as one of web/edu, code/edu"):
        keepline.fit(runs)
    fitted = keepline.fit(runs, "family=web/edu")
    assert fitted.decision.threshold == 3 and fitted.decision.proxy_gain.value == pytest.approx(0.05)
    assert "(line 11): no other cut has its size and settings" in " ".join(fitted.remarks)
    assert "no other cut" not in " ".join(keepline.fit(runs, "family=web/edu", "same=[]").remarks)


def test_another_report_is_not_overwritten(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        keepline.fit(written(tmp_path, winning_three()), "out=.")
    assert (tmp_path / "report.html").read_text() == "mine"


EDU = ["columns.arm=recipe", "yields={fineweb-100b: 1, fineweb-edu-100b: 8.7%}", "pool_tokens=15T"]
C4 = ["family=c4", "yields={perplexity_top50: 50%, perplexity_top25: 25%}", "pool_tokens=175B"]
DCLM = ["metric=core", "higher_is_better=true", "pool_tokens=2.4T", "budget={params: 6.9B, tokens: 138B}"]
ACCURACY = ["metric=olmes_macro_acc", "higher_is_better=true", "same=[step]"]


@pytest.mark.parametrize(
    ("table", "settings", "picks"),
    [
        ("fineweb_against_edu", [*EDU, "metric=loss_c4"], ["no-filter"]),
        ("fineweb_against_edu", [*EDU, "metric=answer_loss_arc_easy"], ["fineweb-edu-100b"]),
        ("datablations_filtering", [*C4, "metric=c4_val_loss"], ["no-filter"]),
        ("datadecide_loss", ["family=falcon_cc/fasttext", "metric=loss_dolma_reddit"], ["top 10%"]),
        ("datadecide_loss", ["family=dclm/fineweb_edu", "metric=loss_c4_en"], ["no-filter"]),
        ("datadecide_accuracy", [*ACCURACY, "family=falcon_cc/fasttext"], ["top 20%", "top 10%"]),
        ("dclm_ladder", DCLM, ["top 10%", "top 5%"]),
        ("dclm_threshold_runs", DCLM, ["top 15%", "top 10%", "top 5%"]),
    ],
)
def test_published_tables_as_they_are(table, settings, picks, shared):
    assert keepline.fit(shared / "published" / f"{table}.csv", *settings).decision.pick.id in picks


def test_runs_made_elsewhere_join_a_study_as_its_higher_rungs(runnable, launched, untracked, tmp_path):
    real = ["budget={params: 1B, tokens: 1B}", "corpus.total_tokens=1T", "corpus.unique_share=1", "trainer.params=37k"]
    real += ["filter.thresholds=[2]"]
    alone = keepline.run(runnable, *real).decision
    rows = [
        {
            "threshold": cut,
            "params": 9e8,
            "tokens": 9e8,
            "unique_tokens": 1e11,
            "seed": seed,
            "loss": loss + seed / 1000,
        }
        for seed in range(3)
        for cut, loss in ((None, 3.0), (2, 3.06), (7, 2.0))
    ]
    joined = keepline.run(runnable, *real, f"runs={written(tmp_path, rows)}")
    assert (alone.threshold, joined.threshold, joined.verdict) == (2, None, "clear")
    assert joined.decision.arms[1].relative_gain.value == pytest.approx(-0.02, abs=0.005)
    assert "3 runs left out" in " ".join(joined.summary)
    with pytest.raises(InputError, match="table of runs"):
        keepline.export(runnable, *real)


def test_a_row_of_totals_is_no_run(tmp_path):
    table = pd.DataFrame(winning_three())
    table = pd.concat([table, table.sum().to_frame().T.assign(name="Total")])
    assert keepline.fit(table).budget.params == max(SIZES)
    with pytest.raises(InputError, match="holds no runs"):
        keepline.fit(table[:0])
