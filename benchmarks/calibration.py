"""Fit the step's constants, and judge the forecast on ladders that the fit has not seen. It trains nothing.

    python benchmarks/calibration.py fit DATA      writes results/step.csv: the constants, and those without each family
    python benchmarks/calibration.py published DATA
    python benchmarks/calibration.py own
    python benchmarks/calibration.py harder
    python benchmarks/calibration.py noise

Copy the first row of step.csv into `CALIBRATED` in sweep/forecasting/step.py; a test holds them equal.
"""

import argparse
import math
import runpy
from collections import Counter
from dataclasses import asdict, astuple, replace
from pathlib import Path

import ladders
import numpy as np
import pandas as pd
from scipy.optimize import minimize
from scipy.special import logsumexp

from keepline.sweep.forecasting.decision import Decision, decide
from keepline.sweep.forecasting.posterior import ANY_QUALITY, Posterior
from keepline.sweep.forecasting.search import Search
from keepline.sweep.forecasting.step import REPEAT_MEMORY, REPEAT_SPREAD, Step, published_cost, straying, travel
from keepline.sweep.method.arms import NO_FILTER
from keepline.sweep.method.ladder import TOLERANCE, SweepSettings
from keepline.sweep.method.trials import Result

START = Step(drift=0.003, growth=0.1, tilt=0.0015, stretch=0.25, walk=0.002)
# Chosen: the project's pools share their text and their scorers, so each counts as half a published family.
OWN_WEIGHT = 0.5
STUDIES = 400


def mixture(forecast, step: Step) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The filters' losses in closed form: each component's chance, mean and covariance."""
    design, steps = forecast.posterior.design, forecast.steps
    posterior, memory = Posterior(design, step), math.exp(-steps / REPEAT_MEMORY)
    chances, factors, means, covariances = posterior.components()
    costs = published_cost(forecast.repeats)
    costs, others = design.others.T @ (costs - costs[design.reference]), design.others
    features = np.column_stack([ANY_QUALITY * np.eye(len(costs)), memory * design.unlike * REPEAT_SPREAD * costs])
    means = means @ features.T + costs + travel(steps) * others.T @ posterior.expected_step
    covariances = features @ covariances @ features.T + REPEAT_SPREAD**2 * (1 - memory**2) * np.outer(costs, costs)
    return (
        chances,
        means,
        covariances + (straying(steps) * factors[:, None, None]) ** 2 * (others.T @ posterior.surprises @ others),
    )


def surprise(case: ladders.Case, forecast, step: Step) -> float:
    """The negative log density of the real run's result, with its own seeds' noise allowed for."""
    chances, means, covariances = mixture(forecast, step)
    others = [arm for arm in forecast.arms if arm.id != NO_FILTER]
    covariances = covariances + (case.error / case.real[NO_FILTER]) ** 2 * (1 + np.eye(len(others)))
    misses = -np.array([case.gain(arm.id) for arm in others]) - means
    squares = (misses * np.linalg.solve(covariances, misses[..., None])[..., 0]).sum(axis=1)
    return -logsumexp(-(squares + np.linalg.slogdet(covariances)[1]) / 2, b=chances)


def fit(cases: list[tuple], start: Step) -> Step:
    """By maximum likelihood. A family's targets share their models, so together they count once."""
    sizes, scale = Counter(case.family for case, _ in cases), np.array(astuple(START))
    weights = [(OWN_WEIGHT if isinstance(case, ladders.Own) else 1) / sizes[case.family] for case, _ in cases]

    def total(values: np.ndarray) -> float:
        return np.dot(weights, [surprise(*case, Step(*values * scale)) for case in cases])

    bounds = [(None, None)] * 2 + [(0, None)] * 3
    best = minimize(
        total, astuple(start) / scale, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-5, "eps": 1e-5}
    )
    return Step(*(float(f"{value:.3g}") for value in best.x * scale))


def write_constants(data: Path) -> None:
    cases = [
        (case, case.forecast(START)) for case in (*ladders.published(data), *ladders.own(), *ladders.own(harder=True))
    ]
    steps = {"nothing": fit(cases, START)}
    for family in dict.fromkeys(case.family for case, _ in cases):
        steps[family] = fit([pair for pair in cases if pair[0].family != family], steps["nothing"])
    table = pd.DataFrame([{"left_out": name} | asdict(step) for name, step in steps.items()])
    table.to_csv(ladders.RESULTS / "step.csv", index=False)
    print(table.to_string(index=False))


def without(family: str) -> Step:
    """A family that took no part in the fit gets the constants as they are."""
    steps = pd.read_csv(ladders.RESULTS / "step.csv", index_col="left_out")
    return Step(**steps.loc[family if family in steps.index else "nothing"].to_dict())


def judged(case: ladders.Case, decision: Decision) -> dict:
    """`cover` holds intervals against the real run's measured mean. `cover_with_noise` allows for that mean's error."""

    def within_noise(one) -> bool:
        low, high, error = one.relative_gain.low, one.relative_gain.high, case.error / case.real[NO_FILTER]
        return abs(case.gain(one.arm.id) - (low + high) / 2) <= math.hypot(
            (high - low) / 2, 1.96 * math.sqrt(2) * error
        )

    arms, none = [one for one in decision.arms if one.arm.id != NO_FILTER], case.real[NO_FILTER]
    confident, regret = decision.verdict != "unresolved", case.regret(decision.pick.id)
    return {
        "family": case.family,
        "cases": 1,
        "intervals": len(arms),
        "cover": sum(one.relative_gain.low <= case.gain(one.arm.id) <= one.relative_gain.high for one in arms),
        "cover_in_units": sum(one.gain.low <= none * case.gain(one.arm.id) <= one.gain.high for one in arms),
        "cover_with_noise": sum(map(within_noise, arms)),
        "half_width": sum(one.relative_gain.high - one.relative_gain.low for one in arms) / 2,
        "confident": int(confident),
        "wrong": int(confident and regret > TOLERANCE),
        "bound_holds": int(regret <= decision.regret_bound),
        "regret": regret,
        "best_mean_regret": case.regret(decision.leader),
    }


def summary(rows: list[dict]) -> pd.DataFrame:
    """Counts by family and in all, with the means in percent."""
    table = pd.DataFrame(rows).groupby("family").sum()
    table.loc["all"] = table.sum()
    shares = ["cover", "cover_in_units", "cover_with_noise", "half_width"]
    table[shares] = table[shares].div(table.intervals / 100, axis=0)
    regrets = [name for name in table if name.endswith("regret")]
    table[regrets] = table[regrets].div(table.cases / 100, axis=0)
    return table.assign(runs=table.runs / table.cases) if "runs" in table else table


def judge_published(cases: list[ladders.Published]) -> pd.DataFrame:
    return summary([judged(case, case.fit(without(case.family)).decision) for case in cases])


class Replay:
    """Answers the search from stored runs, and counts every request.

    The stored sweeps did not run every arm on every seed. Where the top rung lacks a run, that arm's ratio to no filter
    on the rung below stands in for it. Failing that there is no answer, and the request is counted all the same.
    """

    def __init__(self, case: ladders.Own) -> None:
        self.stored, self.target, self.asked, self.unanswered = case.results, case.target, 0, 0

    def _loss(self, arm: str, rung, trial) -> float:
        wanted = (arm, rung, trial.seed, trial.role == "probe")
        found = (
            one
            for one in self.stored
            if (one.trial.arm.id, one.trial.rung, one.trial.seed, one.trial.role == "probe") == wanted
        )
        return next((one.metrics[self.target]["bits_per_byte"] for one in found), math.nan)

    def train(self, trials):
        results, lower = [], min(one.trial.rung for one in self.stored)
        for trial in trials:
            loss = self._loss(trial.arm.id, trial.rung, trial)
            self.asked += 1
            if math.isnan(loss):
                self.unanswered += 1
                ratio = self._loss(trial.arm.id, lower, trial) / self._loss(NO_FILTER, lower, trial)
                loss = ratio * self._loss(NO_FILTER, trial.rung, trial)
            if not math.isnan(loss):
                results.append(Result(trial, {self.target: {"bits_per_byte": loss}}, trial.rung.tokens, 1))
        return results

    def available_tokens(self, trial):
        return math.inf

    def at_share(self, like, share, known):
        return None


def replayed(case: ladders.Own) -> dict:
    question, replay = replace(case.question, step=without(case.family)), Replay(case)
    arms = sorted({one.trial.arm.id: one.trial.arm for one in case.results}.values(), key=lambda arm: -arm.share)
    results = Search(arms, question, SweepSettings(map=False), replay).run()
    rivals = {"short_regret": case.short, "charged_regret": case.charged, "no_filter_regret": {NO_FILTER: 0}}
    regrets = {name: case.regret(min(losses, key=losses.get)) for name, losses in rivals.items()}
    return judged(case, decide(results, question)) | regrets | {"runs": replay.asked, "not_stored": replay.unanswered}


def judge_own(cases: list[ladders.Own]) -> dict[str, pd.DataFrame]:
    spent = [
        judged(case, decide(case.results, replace(case.question, step=without(case.family))))
        | {"runs": len(case.results)}
        for case in cases
    ]
    return {"the search, replayed": summary(list(map(replayed, cases))), "every stored run": summary(spent)}


def noise() -> None:
    simulation = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "simulation.py"))
    for deviation in (0.01, 0.03):
        studies = [simulation["study"](lambda trial: 2.5, seed, noise=deviation) for seed in range(STUDIES)]
        picked = [decision for decision, *_ in studies if decision.pick.rule.cut]
        print(
            f"seed noise of {deviation / 2.5:.1%}: a score of pure noise is picked in {len(picked)} of {STUDIES}, "
            f"and called clear in {sum(one.verdict == 'clear' for one in picked)}; "
            f"{np.mean([len(results) for _, results, _ in studies]):.1f} runs a study"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["fit", "published", "own", "harder", "noise"])
    parser.add_argument("data", type=Path, nargs="?")
    arguments, tables = parser.parse_args(), {}
    if arguments.what in ("fit", "published") and not arguments.data:
        parser.error(f"{arguments.what} needs DATA")
    if arguments.what == "fit":
        write_constants(arguments.data)
    elif arguments.what == "published":
        tables["losses"] = judge_published(ladders.published(arguments.data))
        tables["accuracies"] = judge_published(ladders.published_accuracies(arguments.data))
    elif arguments.what in ("own", "harder"):
        tables = judge_own(ladders.own(arguments.what == "harder"))
    else:
        noise()
    for name, table in tables.items():
        print(name, table.to_string(float_format="%.3g"), sep="\n")


if __name__ == "__main__":
    main()
