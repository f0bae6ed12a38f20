import math
import runpy
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from simulation import BUDGET, arm_of, study

from keepline.rules import Cut, Rule
from keepline.sweep.forecasting.budget_map import map_of
from keepline.sweep.forecasting.decision import decide
from keepline.sweep.forecasting.forecast import Evidence, Forecast
from keepline.sweep.forecasting.outlook import outlook
from keepline.sweep.forecasting.posterior import Reading
from keepline.sweep.forecasting.step import CALIBRATED, PUBLISHED_COST
from keepline.sweep.method.budget import Budget
from keepline.sweep.method.copies import Copies
from keepline.sweep.method.ladder import Rung, SweepSettings
from keepline.sweep.method.sampling import SamplingPlan, design
from keepline.sweep.method.suite import Evaluation, Suite
from keepline.sweep.method.trials import Result, trials_of
from keepline.sweep.reporting.sentences import answer

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"
QUESTION = study(lambda trial: 2.5)[2]
TOP = QUESTION.ladder.top
WHOLE, HALF, TENTH = (arm_of(share) for share in (1, 0.5, 0.1))


def ran(means, rung=TOP, seeds=range(3), role="race", noise=0.002, metric="bits_per_byte", level=2.5, name="news"):
    """`means` holds each arm with its loss less `level`."""
    generator = np.random.default_rng([rung.params, *seeds])
    return [
        Result(trial, {name: {metric: level + mean + generator.normal(0, noise)}}, rung.tokens, rung.tokens)
        for arm, mean in means
        for trial in trials_of([arm], rung, seeds, role)
    ]


def times(factor):
    """A rung of this many times the proxies' compute."""
    return Rung(round(TOP.params * factor**0.5), round(TOP.tokens * factor**0.5), TOP.shape)


def asked(factor, **changes):
    rung = times(factor)
    return replace(QUESTION, budget=Budget(rung.params, rung.tokens, rung.flops), **changes)


def width(gain):
    return gain.high - gain.low


ACCURACY = {"suite": Suite([Evaluation("news", "reported", "accuracy", True)], {"news": 1.0})}


@pytest.mark.parametrize("kind", [{}, {"objective": "mlm"}, ACCURACY], ids=["loss", "mlm", "accuracy"])
@pytest.mark.parametrize("seed", range(6))
def test_a_further_target_never_gives_a_surer_answer(kind, seed):
    gaps = np.random.default_rng(seed).normal(0, 0.03, 2) * (seed > 0)
    scale = {"metric": "accuracy", "level": 0.5} if kind is ACCURACY else {}
    results = ran([(WHOLE, 0), (HALF, gaps[0]), (TENTH, gaps[1])], **scale)
    decisions = [decide(results, asked(factor, **kind)) for factor in (1, 16, 1e3, 1e6, 1e13)]
    series = [[one.regret_bound for one in decisions], [one.verdict == "unresolved" for one in decisions]]
    series += [[width(getattr(one.arms[1], gain)) for one in decisions] for gain in ("gain", "relative_gain")]
    assert all(np.diff(np.array(values, float)).min() >= -1e-12 for values in series)
    assert ["longer than any" in " ".join(one.notes) for one in decisions] == [False, False, False, True, True]


def test_a_small_lead_is_clear_nearby_and_unresolved_far_away():
    results = ran([(WHOLE, 0), (HALF, -0.026)])
    near, far = decide(results, asked(1)), decide(results, asked(1e13))
    assert (near.verdict, far.verdict, far.limited_by) == ("clear", "unresolved", "scale")
    assert near.proxy_gain == far.arms[1].proxy_gain and near.proxy_gain.value == pytest.approx(0.026, abs=0.004)
    assert near.gain.value == pytest.approx(near.proxy_gain.value, rel=0.01) and far.gain.low < 0


def test_what_nothing_calibrates_gets_the_widest_interval():
    results = ran([(WHOLE, 0), (HALF, -0.02)])
    shortened = {"ladder": replace(QUESTION.ladder, shortened=True)}
    usual, *others = (decide(results, asked(1e3, **kind)).arms[1] for kind in ({}, {"objective": "mlm"}, shortened))
    assert all(width(one.relative_gain) > 2 * width(usual.relative_gain) for one in others)


def test_two_scorers_of_one_yield_are_further_apart_than_two_cuts():
    twin, other = replace(HALF, id="twin"), replace(HALF, id="other", rule=Rule(Cut("other", high=0.5)))
    bounds = [decide(ran([(WHOLE, 0.2), (HALF, 0), (arm, 0)]), asked(1e3)).regret_bound for arm in (twin, other)]
    assert bounds[1] > 2 * bounds[0]


def test_one_larger_run_narrows_the_forecast_and_a_ladder_that_disagrees_widens_it():
    means = [(WHOLE, 0), (TENTH, -0.03)]
    below = Rung(TOP.params // 2, TOP.tokens // 2, TOP.shape)
    extras = [], ran(means, times(400), [0]), ran([(WHOLE, 0), (TENTH, 0.2)], below), ran(means, below)
    alone, larger, moving, steady = (width(decide(ran(means) + extra, asked(1e3)).arms[1].gain) for extra in extras)
    assert larger < 0.7 * alone and steady < alone < moving


def test_confirming_seeds_judge_the_pick_and_do_not_choose_it():
    race = ran([(WHOLE, 0), (HALF, -0.03)])
    held, failed = (
        decide(race + ran([(WHOLE, 0), (HALF, gap)], seeds=[100, 101], role="confirm"), asked(16))
        for gap in (-0.03, 0.1)
    )
    assert held.pick == failed.pick == HALF
    assert (held.verdict, failed.verdict) == ("clear", "unresolved")


def test_an_arm_that_loses_too_much_of_an_evaluation_is_not_picked():
    news, code = (
        ran([(WHOLE, 0), (HALF, -0.05), (TENTH, -0.2)]),
        ran([(WHOLE, 0), (HALF, 0.01), (TENTH, 0.2)], name="code"),
    )
    results = [replace(one, metrics={**one.metrics, **other.metrics}) for one, other in zip(news, code, strict=True)]

    def pick(max_loss):
        evaluations = [
            *QUESTION.suite.evaluations,
            Evaluation("code", "text", "bits_per_byte", False, max_loss=max_loss),
        ]
        return decide(results, asked(16, suite=Suite(evaluations, {"news": 1.0, "code": 0.0}))).pick

    assert [pick(share) for share in (None, 0.02, 0.001)] == [TENTH, HALF, WHOLE]


@pytest.mark.parametrize("seed", range(10))
def test_every_answer_comes_from_the_one_forecast(seed):
    generator = np.random.default_rng(seed)
    arms = [arm_of(share, 10 ** generator.uniform(7.5, 7.6) if seed % 2 else 1e13) for share in (1, 0.7, 0.4, 0.2)]
    results = ran([(arm, generator.normal(0, 0.02)) for arm in arms], noise=0.01)
    question = asked(10 ** generator.uniform(1, 5))
    decision, fitted = decide(results, question), map_of(results, question)
    assert fitted.at(question.budget.tokens).pick == decision.pick.id == decision.evaluations[0].winner
    assert (decision.verdict == "unresolved") == (decision.regret_bound > 0.005) == bool(decision.limited_by)
    best = max(one.relative_gain.value for one in decision.arms)
    safe = [one.arm.share for one in decision.arms if one.relative_gain.value >= best - 0.005]
    assert decision.safe_shares == (min(safe), max(safe))
    if run := decision.next_run:
        assert len(run.arms) >= 2 and run.flops < question.budget.flops and run.regret_bound < decision.regret_bound
    elif decision.verdict == "unresolved":
        assert "take the pick" in " ".join(answer(decision, question.budget, {}))


def test_the_next_run_gives_about_the_bound_that_it_promised():
    means, question = [(WHOLE, 0), (TENTH, -0.09)], asked(1e4)
    run = (first := decide(ran(means), question)).next_run
    step = math.sqrt(math.log(6 * run.params * run.tokens / TOP.flops, 16))
    expected = -0.09 + step * (2.5 * CALIBRATED.drift * math.log(10) ** 2 - 0.09 * CALIBRATED.growth)
    more = ran([(WHOLE, 0), (TENTH, expected)], Rung(run.params, run.tokens, TOP.shape), range(run.seeds), noise=0)
    assert decide(ran(means) + more, question).regret_bound == pytest.approx(
        run.regret_bound, abs=0.3 * first.regret_bound
    )


def test_doubt_about_near_copies_is_a_limit_of_its_own():
    strict = arm_of(0.5, 2 * BUDGET.tokens)
    sure, unsure = (
        decide(ran([(WHOLE, 0), (replace(strict, copies=Copies(high=high)), -0.04)]), QUESTION) for high in (0, 20)
    )
    assert (sure.verdict, unsure.verdict, unsure.limited_by) == ("clear", "unresolved", "repetition")


def test_the_outlook_is_what_a_sweep_then_gives():
    arms = [arm_of(share) for share in (1, 0.85, 0.7, 0.5, 0.3)]
    near, far = (outlook(arms, asked(factor), SweepSettings()) for factor in (16, 1e4))
    decisions = [
        decide(ran([(arm, 0) for arm in arms], seeds=range(n, n + 3), noise=0.009), asked(1e4)) for n in range(9)
    ]
    widths = [width(one.relative_gain) / 2 for decision in decisions for one in decision.arms[1:]]
    assert near.half_width < far.half_width == pytest.approx(np.mean(widths), rel=0.2)
    asks = (asked(1e4, tolerance=share * far.regret_bound) for share in (1.1, 0.9, 0.2))
    enough, more, never = (outlook(arms, question, SweepSettings()).flops_needed for question in asks)
    assert QUESTION.ladder.allowance == enough < more < asked(1e4).budget.flops and never is None


@pytest.fixture
def calibration(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return runpy.run_path(str(BENCHMARKS / "calibration.py"))


def test_the_constants_are_those_that_were_fitted(calibration):
    assert astuple(CALIBRATED) == pytest.approx(astuple(calibration["without"]("nothing")))


def test_small_published_runs_forecast_the_large_ones(calibration, shared):
    total = calibration["judge_published"](calibration["ladders"].published(shared)).loc["all"]
    assert total.cover >= 85 and total.confident >= total.cases / 2 and total.wrong <= total.confident / 20
    assert total.regret <= total.best_mean_regret / 2


def test_the_cited_cost_of_repetition_is_that_of_the_published_runs(shared):
    runs = pd.read_csv(shared / "published" / "datablations_runs_all.csv").query("params == 2.81e9 and tokens == 55e9")
    losses = runs.loss.groupby(runs.tokens / runs.unique_tokens).mean()
    assert list(PUBLISHED_COST) == pytest.approx(list(losses.index[1:]), rel=0.003)
    assert list(PUBLISHED_COST.values()) == pytest.approx(list(losses.iloc[1:] / losses.iloc[0] - 1), rel=0.01)


def test_a_search_by_source_pools_its_plans_and_is_not_fooled_by_noise():
    """One source's cut gains about a seed's noise, which no single plan could show."""
    arms = [
        replace(arm_of(1 - 0.01 * at), plan=SamplingPlan(levels=levels)) for at, levels in enumerate(design(["a", "b"]))
    ]

    def differs(gain, seed):
        noise = np.random.default_rng(seed).normal(0, 0.004, (3, len(arms)))
        readings = [
            Reading(arm.id, (10**5, 10**6), 1.0, seed, 1 + own[at] - gain * (arm.plan.levels["a"] < 1))
            for seed, own in enumerate(noise)
            for at, arm in enumerate(arms)
        ]
        return [
            Forecast(Evidence(own, readings), [], 6e11).arms_differ
            for own in (arms, [replace(arm, plan=SamplingPlan()) for arm in arms])
        ]

    (pooled, apart), (by_luck, _) = (np.mean([differs(gain, seed) for seed in range(100)], 0) for gain in (0.006, 0))
    assert pooled > apart + 0.1 and by_luck <= 0.05


def test_a_plain_lead_stays_plain_when_larger_runs_leave_out_no_filter():
    arms = list(map(arm_of, np.linspace(1, 0.3, 9)))
    small = [Reading(arm.id, (10**5, 10**6), 1.0, 0, 1 - 0.04 * (at > 2)) for at, arm in enumerate(arms)]
    small += [Reading(arms[at].id, (10**5, 10**6), 1.0, 1, loss) for at, loss in ((4, 0.961), (6, 0.963), (7, 0.958))]
    large = [Reading(arms[at].id, (4 * 10**5, 4 * 10**6), 1.0, 0, 1 + at / 10**4) for at in (4, 6, 7)]
    assert Forecast(Evidence(arms, small + large), [], 1e14).pick.rule.cut
