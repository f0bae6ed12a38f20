"""How leads change from the proxy to the real run, from the runs in results/. It trains nothing.

python benchmarks/transfer.py
"""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

from keepline.rules import Cut, Rule
from keepline.sweep.method.arms import Arm
from keepline.sweep.method.statistics import Comparison
from keepline.sweep.method.transfer import spare_lead
from keepline.sweep.method.trials import DECIDING_ROLES

FITTED_POOLS = ("whole", "equal", "third", "mixed")
HELD_OUT_POOLS = ("qa-whole", "qa-equal", "qa-third", "stop-words")
PROSE = ("news", "wikitext", "lambada", "piqa", "stackexchange")


@dataclass(frozen=True)
class Scenario:
    """`arms` are those that both the largest proxy and the real run trained, loosest first."""

    arms: list[Arm]
    proxy: Comparison
    real: Comparison


def comparison(runs: pd.DataFrame, target: str) -> Comparison:
    scores = {arm: dict(zip(own.seed, own[target], strict=True)) for arm, own in runs.groupby("arm")}
    return Comparison(scores, runs.groupby("arm").epochs.first())


def scenarios(pools: tuple[str, ...]) -> list[Scenario]:
    table, found = pd.read_csv(Path(__file__).with_name("results") / "backtest_runs.csv"), []
    for pool, target in itertools.product(pools, PROSE):
        runs = table[(table.pool == pool) & table[target].notna()]
        raced = runs[runs.role.isin(DECIDING_ROLES)]
        top = raced[raced.params == raced.params.max()]
        shares = top.groupby("arm").share.first().sort_values(ascending=False)
        rule = Rule(Cut("score", high=0))
        if arms := [Arm(name, rule, share, 0, 0, round(share * 1e9), 1, 0) for name, share in shares.items()]:
            found.append(Scenario(arms, comparison(top, target), comparison(runs[runs.role == "backtest"], target)))
    return found


def surprise(scenario: Scenario, drift: float, deviation: float) -> float:
    """The negative log-likelihood of how the gains over no filter changed, given both sides' seed noise."""
    names, sides = [arm.id for arm in scenario.arms], (scenario.proxy, scenario.real)
    walked, level = -np.log([arm.share for arm in scenario.arms[1:]]), min(scenario.proxy.means.values())
    change = np.array([scenario.real.means[name] - scenario.proxy.means[name] for name in names])
    noise = np.array([sum(side.noise**2 / len(side.scores[name]) for side in sides) for name in names])
    covariance = noise[0] + np.diag(noise[1:]) + (deviation * level) ** 2 * np.minimum.outer(walked, walked)
    return -multivariate_normal.logpdf(change[1:] - change[0], drift * level * walked, covariance)


def fit(found: list[Scenario]) -> tuple[float, float]:
    best = minimize(
        lambda percent: sum(surprise(one, *percent / 100) for one in found), [0.0, 1.0], method="Nelder-Mead"
    )
    return best.x[0] / 100, math.fabs(best.x[1]) / 100


def leads(found: list[Scenario]) -> pd.DataFrame:
    """Every pair of arms of which one clearly beat the other on the proxy."""
    return pd.DataFrame(
        {"safe": spare_lead(one.proxy, arm, over) >= 0, "reversed": one.real.gain(arm.id, over.id).value < 0}
        for one in found
        for arm, over in itertools.permutations(one.arms, 2)
        if one.proxy.beats(arm.id, over.id)
    )


if __name__ == "__main__":
    for pools in (FITTED_POOLS, HELD_OUT_POOLS):
        found = scenarios(pools)
        drift, deviation = fit(found)
        print(f"{', '.join(pools)}: {len(found)} scenarios, drift {drift:.2%}, deviation {deviation:.2%}")
        print(leads(found).groupby("safe").reversed.agg(leads="size", reversed="sum").to_string())
