import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from scipy import stats
from simulation import BUDGET, SimulatedRunner, study

from keepline.sweep.forecasting.budget_map import fit_map
from keepline.sweep.forecasting.decision import decide
from keepline.sweep.forecasting.step import published_cost
from keepline.sweep.method.statistics import Comparison
from keepline.sweep.method.trials import trials_of
from keepline.sweep.reporting.sentences import answer


def test_two_arms_are_a_paired_t_test():
    a, b = np.random.default_rng(0).normal(size=(2, 6))
    gain = Comparison({"a": dict(enumerate(a)), "b": dict(enumerate(b))}, {"a": 1, "b": 1}).gain("a", "b")
    interval = stats.ttest_rel(b, a).confidence_interval()
    assert (gain.value - gain.margin(0.025), gain.value + gain.margin(0.025)) == pytest.approx(interval)


def test_a_noisy_arm_of_many_epochs_does_not_blur_the_others():
    scores = {"a": {0: 1.0, 1: 1.001, 2: 0.999}, "b": {0: 1.01, 1: 1.012, 2: 1.009}, "c": {0: 2.0, 1: 3.0, 2: 2.2}}
    assert Comparison(scores, {"a": 1, "b": 1.5, "c": 30}).interval("a", "b")[0] > 0


def test_a_score_of_pure_noise_is_rarely_picked():
    decisions = [study(lambda trial: 2.5, seed)[0] for seed in range(40)]
    assert np.mean([bool(one.pick.rule.cut) for one in decisions]) <= 0.05
    assert np.mean([arm.low <= 2.5 <= arm.high for one in decisions for arm in one.arms if arm.low]) >= 0.9


def test_an_answer_that_passes_over_a_forecast_gain_says_why():
    decisions = [study(lambda trial: 2.5 - 0.01 * (trial.arm.share == 0.7), seed)[0] for seed in range(12)]
    passed_over = [not one.pick.rule.cut and max(arm.gain.value for arm in one.arms) > 0 for one in decisions]
    explained = [" ".join(answer(one, BUDGET, {})).count("It is not picked") for one in decisions]
    assert explained == passed_over and 0 < sum(passed_over) < len(decisions)


def test_a_tie_among_many_counts_them():
    decision = study(lambda trial: 2.5, tolerance="5%")[0]
    for rivals, said in ((["a", "b"], "a tie with a and b."), (["a", "b", "c"], "a tie with 3 other cuts.")):
        assert said in " ".join(answer(replace(decision, tied=[decision.pick.id, *rivals]), BUDGET, {}))
    assert "at most 0.01%" in " ".join(answer(replace(decision, regret_bound=1e-6), BUDGET, {}))


def test_a_gain_of_four_seed_deviations_is_found_and_covered():
    decisions = [study(lambda trial: 2.5 - 0.04 * (trial.arm.share == 0.7), seed)[0] for seed in range(30)]
    assert np.mean([one.verdict != "unresolved" and one.pick.share == 0.7 for one in decisions]) >= 0.8
    assert (
        np.mean([one.proxy_gain.low <= 0.04 <= one.proxy_gain.high for one in decisions if one.proxy_gain.low]) >= 0.8
    )


@pytest.mark.parametrize("seed", range(12))
def test_the_allowance_is_never_overspent(seed):
    generator = np.random.default_rng(seed)
    options = {"flops": 10 ** generator.uniform(12, 16), "map": True, "control": True, "seeds": seed % 4 + 1}
    decision, results, _ = study(lambda trial: 2.5 + 0.05 * trial.arm.share, seed, 2e10, refine=True, **options)
    assert decision.flops_spent == sum(result.trial.rung.flops for result in results) <= options["flops"]


def test_a_plain_winner_costs_few_runs_and_is_confirmed_on_fresh_seeds():
    decision, results, question = study(lambda trial: 2.5 + abs(trial.arm.share - 0.7), noise=0.001)
    trials = [result.trial for result in results]
    raced, confirmed = ({trial.seed for trial in trials if trial.role == role} for role in ("race", "confirm"))
    assert (decision.verdict, decision.pick.share, len(confirmed), raced & confirmed) == ("clear", 0.7, 2, set())
    assert len(trials) <= 11 and {trial.scored_as for trial in trials} == {question.ladder.top.tokens}


def test_a_tighter_tolerance_spends_more():
    def runs(tolerance):
        return sum(
            len(study(lambda trial: 2.4 + 0.1 * abs(trial.arm.share - 0.6), seed, tolerance=tolerance)[1])
            for seed in range(4)
        )

    assert runs("0.2%") > runs("2%")


def test_the_grid_is_extended_past_a_best_edge():
    def mean(trial):
        return 2.5 + 0.1 * math.log(trial.arm.share / 0.075) ** 2

    assert study(mean, refine=True, noise=0.001)[0].pick.share == pytest.approx(0.09, abs=0.02)
    assert "No threshold stricter" in study(mean, noise=0.001)[0].notes[0]


def test_a_diverged_trial_is_never_averaged_in():
    decision, *_ = study(lambda trial: math.nan if (trial.arm.share, trial.seed) == (0.7, 0) else 2.5)
    assert decision.verdict == "unresolved" and "keep 0.7 diverged" in decision.doubts[0]
    assert all(abs(arm.score - 2.5) < 0.1 for arm in decision.arms)


def test_the_optional_checks():
    def mean(trial):
        helps = trial.arm.rule.cut and trial.arm.id != "random" and trial.weight_decay is None
        return 2.5 - 0.1 * bool(helps) + 0.05 * (trial.arm.share < 1) - 0.03 * bool(trial.early_share)

    decision, *_ = study(mean, shares=(1, 0.5), noise=0.001, control=True, check_weight_decay=0.1, curriculum="30%")
    gains = {check.kind: check.gain.value for check in decision.checks}
    assert gains == pytest.approx({"control": 0.1, "curriculum": -0.03, "weight decay": -0.05}, abs=0.005)


def test_the_map_predicts_budgets_that_it_was_not_fitted_on():
    def loss(share, epochs):
        return 2.5 * (1 + published_cost(epochs)) - 0.08 * (1 - share)

    _, results, question = study(
        lambda trial: loss(trial.arm.share, trial.epochs), pool=1e11, noise=0.001, map=True, flops=3e15
    )
    fitted = fit_map(results, question)
    for tokens in (1e10, 2.5e11, 6e11, 1.2e12):
        truth = {arm.id: loss(arm.share, tokens / arm.unique_tokens) for arm in fitted.arms}
        assert truth[fitted.at(tokens).pick] - min(truth.values()) < 0.004
    shares = [next(arm.share for arm in fitted.arms if arm.id == point.pick) for point in fitted.ranges()]
    assert shares == sorted(shares) and (shares[0], shares[-1]) == (0.3, 1)
    for before, point in pairwise(fitted.ranges()):
        assert [fitted.at(point.tokens * times).pick for times in (0.98, 1)] == [before.pick, point.pick]
    assert fitted.at(question.ladder.top.tokens).measured and not fitted.at(question.budget.tokens).measured


def test_the_map_does_not_trust_a_proxy_that_feels_no_repetition():
    _, results, question = study(
        lambda trial: 2.5 - 0.03 * (1 - trial.arm.share), pool=1e11, noise=0.001, map=True, flops=3e15
    )
    assert [fit_map(results, question).at(tokens).pick for tokens in (1e9, 1e12)] == ["keep 0.5", "no-filter"]


def test_a_trainer_that_pays_dearly_for_repeats_is_not_taken_for_a_noisy_one():
    def mean(trial):
        return 2.5 + 0.2 * math.log(trial.repeats) - 0.03 * (trial.arm.share == 0.7)

    decision, results, question = study(mean, pool=2e8, noise=0.002, map=True, flops=2e15)
    assert (decision.pick.share, decision.verdict) == (0.7, "clear")
    assert fit_map(results, question).at(1.5e9).pick == "no-filter"


@pytest.mark.parametrize("seed", range(10))
def test_a_queue_is_asked_at_most_four_times(seed):
    best, rounds = np.random.default_rng(seed).uniform(0.15, 0.9), []
    options = {"refine": True, "map": True, "control": True, "seeds": 5, "flops": 3e15}
    decision, results, _ = study(
        lambda trial: 2.5 + 0.05 * math.log(trial.arm.share / best) ** 2, seed, rounds=rounds, **options
    )
    assert len(rounds) <= 4 and decision.flops_spent <= 3e15
    assert 0.05 * math.log(decision.pick.share / best) ** 2 < 0.02
    assert decision.pick.id in {one.trial.arm.id for one in results if one.trial.role == "confirm"} | {"no-filter"}


def test_the_trials_on_show_hold_every_cut_when_only_the_leaders_were_trained_larger():
    decision, results, question = study(lambda trial: 2.5 + 0.2 * trial.arm.share)
    leaders = trials_of([one.arm for one in decision.arms[-2:]], question.ladder.next, [0], "race")
    results += SimulatedRunner(lambda trial: 2.3, 1e13, 0).train(leaders)
    decision = decide(results, question)
    assert decision.rung == question.ladder.next
    assert {one.trial.arm.id for one in decision.compared(results)} == {one.arm.id for one in decision.arms}
