"""Do near-copies that a sample hides explain why strict cuts fall behind at scale?

    python benchmarks/hidden_copies.py DATA WORK

A study sees a quarter of the backtests' `copies` pool, once with its near-copies counted and once without. Both
forecasts are shown beside the full-budget runs on the whole pool, as gains on news in percent of the loss.
"""

import sys
from pathlib import Path

import pandas as pd
from backtest import RUNS, config_of, judged_by

import keepline
from keepline.sweep.method.copies import Copies
from keepline.sweep.planning.copies import CopyCounter


def forecast(config: dict, out: Path) -> pd.DataFrame:
    outcome = keepline.run(config | {"out": out}, "corpus.sample=25%", "corpus.unique_share=1")
    print(*outcome.summary, sep="\n")
    rows = {
        one.arm.id: {"repeats": one.arm.repeats} | {end: 100 * gain for end, gain in vars(one.relative_gain).items()}
        for one in outcome.decision.arms
    }
    return pd.DataFrame(rows).T


def main() -> None:
    data, work = (Path(name).resolve() for name in sys.argv[1:])
    config = judged_by(config_of("copies", data, work), "news")
    tables = {"counted": forecast(config, work / "copies-counted")}
    CopyCounter.count = lambda self, rules: [Copies()] * len(rules)
    tables["not counted"] = forecast(config, work / "copies-not-counted")
    real = pd.read_csv(RUNS).query("pool == 'copies' and role == 'backtest'").groupby("arm")
    copies, losses = real.copies.max(), real.news.mean()
    tables["real"] = pd.DataFrame({"other copies": copies, "gain": 100 * (1 - losses / losses["no-filter"])})
    print(pd.concat(tables, axis=1).round(2).to_string())


if __name__ == "__main__":
    main()
