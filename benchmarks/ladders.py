"""The ladders that the forecast is calibrated and judged on: small runs, and what the real run then did.

DataDecide is by Magnusson et al. 2025, and the FineWeb runs by Brandfonbrener et al. 2024.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from keepline.rules import Cut, Rule
from keepline.sweep.commands.fit import fit_table
from keepline.sweep.config.runs import FitSettings
from keepline.sweep.forecasting.forecast import Question
from keepline.sweep.forecasting.step import NOISE, charged
from keepline.sweep.history.runs import Run, Unused
from keepline.sweep.method.arms import NO_FILTER, Arm
from keepline.sweep.method.budget import Budget
from keepline.sweep.method.copies import Copies
from keepline.sweep.method.ladder import Ladder, Rung
from keepline.sweep.method.suite import Evaluation, Suite
from keepline.sweep.method.trials import FORECAST_ROLES, Result, Trial
from keepline.trainers.shapes import nearest_shape

RESULTS = Path(__file__).with_name("results")
PROSE = ("news", "wikitext", "lambada", "piqa", "stackexchange")
# The allowance that the project's own backtests ran with, and the proxies that it bought.
ALLOWANCE, PROXY_PARAMS = 3.6e13, 114_688
# These pools are reported apart.
HARDER = ("tenth", "copies", "long")
# Cited: FineWeb-Edu holds 1.3T of FineWeb's 15T tokens.
EDU_SHARE = 0.087
# The published runs drew on pools that they did not exhaust, and their files give no yields in tokens.
AMPLE = 1e15


@dataclass(frozen=True)
class Case:
    """One pool, scorer and target. `real` is each arm's mean loss in the real run, and `error` its standard error."""

    family: str
    target: str
    real: dict[str, float]
    error: float

    def gain(self, arm: str) -> float:
        return 1 - self.real[arm] / self.real[NO_FILTER]

    def regret(self, arm: str) -> float:
        return (self.real[arm] - min(self.real.values())) / self.real[NO_FILTER]


@dataclass(frozen=True)
class Published(Case):
    runs: list[Run]
    settings: FitSettings

    def fit(self, step):
        return fit_table(self.runs, self.settings, Unused(), step)

    def forecast(self, step):
        fitted = self.fit(step)
        return fitted.budget_map.forecast(fitted.budget.tokens)


@dataclass(frozen=True)
class Own(Case):
    """`short` is each arm's loss in a one-seed ablation on its whole pool. `charged` adds the cost of its repeats."""

    results: list[Result]
    question: Question
    short: dict[str, float]
    charged: dict[str, float]

    def forecast(self, step):
        return replace(self.question, step=step).forecast(self.results)


def _name(share: float) -> str:
    return NO_FILTER if share == 1 else f"top {100 * share:.4g}%"


def _published(family: str, target: str, rows: pd.DataFrame, largest: float, higher: bool = False) -> Published:
    """`rows` has a share, params, tokens, seed and value for each run. The largest model is the real run."""
    real = rows[rows.params == rows.params.max()]
    budget = {"params": float(real.params.iloc[0]), "tokens": float(real.tokens.iloc[0])}
    runs = [
        Run(None, one.share, one.params, one.tokens, one.share * AMPLE, str(one.seed), one.value)
        for one in rows[rows.params <= largest].itertuples()
    ]
    losses = (1 - real.value if higher else real.value).groupby(real.share)
    error = math.sqrt((losses.var().fillna(0) / losses.size()).mean())
    settings = FitSettings(metric=target, higher_is_better=higher, pool_tokens=AMPLE, budget=budget)
    return Published(family, target, losses.mean().rename(_name).to_dict(), error, runs, settings)


def _families(file: Path) -> dict[str, pd.DataFrame]:
    """Recipes that stack two filters have no share, and are left out."""
    table = pd.read_csv(file).dropna(subset="share_kept").rename(columns={"share_kept": "share"})
    names = sorted(name for name in set(table.family) if not name.endswith("/none"))
    return {name: table[table.family.isin([name, name.split("/")[0] + "/none"])] for name in names}


def _fineweb(data: Path, word: str) -> list[Published]:
    table = pd.read_csv(data / "published" / "fineweb_against_edu.csv")
    table = table.assign(share=np.where(table.recipe.str.contains("edu"), EDU_SHARE, 1.0), seed=0)
    targets = [name for name in table if word in name]
    return [_published("fineweb/edu", one, table.assign(value=table[one]), 135e6, word == "acc_") for one in targets]


def published(data: Path) -> list[Published]:
    """DataDecide gives a mean and a deviation. Three seeds with those are rebuilt, in an order drawn for each cell."""
    cases, generator = [], np.random.default_rng(0)
    for family, table in _families(data / "published" / "datadecide_loss.csv").items():
        for target in (name for name in table if name.startswith("loss_")):
            luck = generator.permuted(np.tile([-1, 0, 1], (len(table), 1)), axis=1)
            deviation = table[target.replace("loss_", "sd_")].fillna(0)
            seeds = [table.assign(seed=n, value=table[target] + luck[:, n] * deviation) for n in range(3)]
            cases.append(_published(family, target, pd.concat(seeds), 10e6))
    return cases + _fineweb(data, "loss_")


def published_accuracies(data: Path) -> list[Published]:
    """These take no part in the fit."""
    families = _families(data / "published" / "datadecide_accuracy.csv").items()
    finished = {name: table[table.step >= 0.95 * table.final_step] for name, table in families}
    return [
        _published(name, "accuracy", table.assign(value=table.olmes_macro_acc), 10e6, higher=True)
        for name, table in finished.items()
    ] + _fineweb(data, "acc_")


def _own(pool: str, target: str, runs: pd.DataFrame) -> Own:
    real, proxies = runs[runs.role == "backtest"], runs[runs.role.isin(FORECAST_ROLES)]
    params, tokens = int(real.params.iloc[0]), int(real.tokens_trained.iloc[0])
    arms = {}
    for name, own in real.groupby("arm"):
        share, epochs = float(own.share.iloc[0]), float(own.epochs.iloc[0])
        copies = float(own.copies.fillna(0).iloc[0])
        rule = Rule(None if name == NO_FILTER else Cut("score", high=share))
        arms[name] = Arm(name, rule, share, 0, 0, round(share * 1e9), epochs, 0, copies=Copies(*[copies] * 4))
    results = []
    for run in proxies.to_dict("records"):
        arm, rung = arms[run["arm"]], Rung(run["params"], run["tokens_trained"], nearest_shape(run["params"]))
        trial = Trial(
            arm, rung, run["seed"], run["role"], arm.epochs if run["role"] in ("race", "confirm") else run["epochs"]
        )
        results.append(Result(trial, {target: {"bits_per_byte": run[target]}}, rung.tokens, run["unique_tokens"]))
    rungs = sorted({result.trial.rung for result in results})
    top = max(rung for rung in rungs if rung.params <= PROXY_PARAMS)
    suite = Suite([Evaluation(target, "text", "bits_per_byte", False)], {target: 1.0})
    ladder = Ladder(top, (top,), ALLOWANCE, next=min((rung for rung in rungs if rung > top), default=None))
    losses, question = real.groupby("arm")[target], Question(suite, ladder, Budget(params, tokens, 6 * params * tokens))
    error = math.sqrt((losses.var().fillna((NOISE * losses.mean()) ** 2) / losses.size()).mean())
    short = runs[runs.role == "whole pool"].set_index("arm")
    fair = {name: charged(run[target], run.epochs, arms[name].epochs) for name, run in short.iterrows()}
    return Own(pool, target, losses.mean().to_dict(), error, results, question, short[target].to_dict(), fair)


def own(harder: bool = False) -> list[Own]:
    """The prose scenarios."""
    table = pd.read_csv(RESULTS / "backtest_runs.csv")
    table = table[table.pool.isin(HARDER) == harder]
    scenarios = ((pool, name, runs.dropna(subset=name)) for pool, runs in table.groupby("pool") for name in PROSE)
    return [_own(*scenario) for scenario in scenarios if {"race", "backtest"} <= set(scenario[2].role)]
