import numpy as np
import pandas as pd
import pytest

import keepline
from keepline import InputError
from keepline.sweep.method.step import published_cost

SIZES = (1e8, 4e8, 1e9)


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
