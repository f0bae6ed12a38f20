"""How often the verdicts are right in simulation, and how well the law predicts the published runs.

python benchmarks/calibration.py DATA
"""

import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd

from keepline.sweep.method.law import Runs, fit_law

STUDIES = 1000


def verdicts() -> None:
    simulation = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "simulation.py"))
    study, gain = simulation["study"], 3 * simulation["OWN_NOISE"]
    null = [study(lambda trial: 2.5, seed)[0] for seed in range(STUDIES)]
    real = [study(lambda trial: 2.5 - gain * (trial.arm.share == 0.7), seed)[0] for seed in range(STUDIES)]
    rates = {
        "a filter of pure noise is called clear": [one.verdict == "clear" and bool(one.pick.rule.cut) for one in null],
        "a filter of pure noise is picked at all": [bool(one.pick.rule.cut) for one in null],
        "a gain of three deviations is called clear": [
            one.verdict == "clear" and one.pick.share == 0.7 for one in real
        ],
        "an arm's interval covers": [arm.low <= 2.5 <= arm.high for one in null for arm in one.arms],
        "a picked filter's gain is covered": [
            one.gain.low <= gain * (one.pick.share == 0.7) <= one.gain.high for one in real if one.pick.rule.cut
        ],
    }
    for name, outcomes in rates.items():
        print(f"{name}: {np.mean(outcomes):.1%}")


def law(data: Path) -> None:
    runs = pd.read_csv(data / "published" / "datablations_runs_all.csv")
    runs = runs[runs.tokens <= 64 * runs.unique_tokens]
    rank = np.searchsorted(np.unique(runs.params), runs.params)
    for name, fold in {"interleaved": rank % 5, "in blocks": rank * 5 // (rank.max() + 1)}.items():
        errors = []
        for held in range(5):
            seen, unseen = runs[fold != held], runs[(fold == held) & (runs.tokens > runs.unique_tokens)]
            columns = (seen[column].to_numpy(float) for column in ("params", "tokens", "unique_tokens", "loss"))
            fitted = fit_law(Runs(["c4"] * len(seen), *columns))
            predicted = fitted.loss(unseen.params, unseen.tokens, unseen.unique_tokens, fitted.quality["c4"])
            errors += list(abs(predicted - unseen.loss))
        print(f"model sizes {name}: {np.mean(errors):.3f} nats on {len(errors)} held-out multi-epoch runs;", end=" ")
        print(f"median {np.median(errors):.3f}, and {np.mean(sorted(errors)[:-2]):.3f} without the worst two")


if __name__ == "__main__":
    verdicts()
    law(Path(sys.argv[1]))
