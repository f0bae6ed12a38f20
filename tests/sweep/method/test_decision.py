import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from simulation import BUDGET, OWN_NOISE, SUITE, arm_of, study

import keepline
from keepline.sweep.method.budget_map import fit_map
from keepline.sweep.method.decision import decide
from keepline.sweep.method.ladder import Ladder
from keepline.sweep.method.law import Runs, fit_law
from keepline.sweep.method.statistics import Comparison
from keepline.sweep.method.transfer import PUBLISHED_COST, published_cost
from keepline.sweep.method.trials import Result, trials_of
from keepline.sweep.reporting.sentences import summarise

STUDIES = 300


def test_two_arms_are_a_paired_t_test():
    a, b = np.random.default_rng(0).normal(size=(2, 6))
    gain = Comparison({"a": dict(enumerate(a)), "b": dict(enumerate(b))}, {"a": 1, "b": 1}).gain("a", "b")
    interval = stats.ttest_rel(b, a).confidence_interval()
    assert (gain.value - gain.margin(0.025), gain.value + gain.margin(0.025)) == pytest.approx(interval)


@pytest.mark.parametrize("seed", range(20))
def test_whether_arms_differ_is_the_f_test_of_a_blocked_design(seed):
    generator = np.random.default_rng(seed)
    table = generator.normal(size=(4, 3)) + generator.normal(size=(4, 1)) + 5 * generator.normal(size=3)
    # With seed means taken out, a one-way F differs only in having 8 residual degrees of freedom for the true 6.
    ratio = stats.f_oneway(*(table - table.mean(axis=0))).statistic * 6 / 8
    scores = {str(arm): dict(enumerate(row)) for arm, row in enumerate(table)}
    assert Comparison(scores, dict.fromkeys(scores, 1)).arms_differ == (stats.f.sf(ratio, 3, 6) < 0.025)


def decided_with_lead(lead, strictest=0.3, screened=False):
    """Every comparison has a standard error of 0.0082, and 0.023 is the least lead that rules an arm out."""
    means, luck = {1: 0.0, 0.7: -lead, 0.3: strictest}, {1: [1, -1, 0], 0.7: [0, 1, -1], 0.3: [-1, 0, 1]}
    ladder, arms = study(lambda trial: 2.5)[2], [arm_of(share, 1e13) for share in means]
    rung, lower = ladder.top, ladder.lower if screened else None
    trials = trials_of(arms[:2] if screened else arms, rung, range(3), "race")
    trials += trials_of(arms, lower, range(3), "race") if screened else []
    losses = [2.5 + means[one.arm.share] + 0.00816 * luck[one.arm.share][one.seed] for one in trials]
    results = [
        Result(trial, {"news": {"bits_per_byte": loss}}, rung.tokens, rung.tokens)
        for trial, loss in zip(trials, losses, strict=True)
    ]
    return decide(results, SUITE, Ladder(rung, lower, (), math.inf), BUDGET, own_search=False)


@pytest.mark.parametrize(
    ("lead", "strictest", "share", "verdict"),
    [
        (0.004, 0.3, 1, "tie"),
        (0.005, 0.3, 0.7, "unresolved"),
        (0.015, 0.3, 0.7, "unresolved"),
        (0.03, 0.3, 0.7, "clear"),
        (0.015, 0, 1, "tie"),
    ],
)
def test_a_tie_is_a_lead_within_half_a_standard_error_or_among_arms_that_do_not_differ(lead, strictest, share, verdict):
    decision = decided_with_lead(lead, strictest)
    assert (decision.pick.share, decision.verdict, decision.evaluations[0].winner) == (share, verdict, decision.pick.id)


def test_an_arm_that_was_screened_out_still_shows_that_the_score_matters():
    assert decided_with_lead(0.015, screened=True).pick.share == 0.7
    assert decided_with_lead(0.015, strictest=0, screened=True).pick.share == 1


def test_an_unproven_lead_says_what_would_settle_it():
    decision = decided_with_lead(0.015)
    run, said = decision.next_run, " ".join(summarise(decision, BUDGET, {}))
    assert "no-filter keeps more and is probably worse" in said and "keeps the most is named" not in said
    assert decision.gain.low < 0 and (run.arms, run.params) == (["keep 0.7", "no-filter"], decision.rung.params)
    pairs = np.random.default_rng(0).normal(0.015, 0.0082 * math.sqrt(3), (2000, run.seeds))
    assert 0.8 <= np.mean(stats.ttest_1samp(pairs, 0, axis=1).pvalue < 0.05) <= 0.98


@pytest.mark.parametrize("times", [0.5, 2])
def test_the_summary_says_when_settling_costs_more_than_the_real_run(times):
    decision = decided_with_lead(0.015)
    said = " ".join(summarise(decision, replace(BUDGET, flops=decision.next_run.flops / times), {}))
    assert ("more than the real run itself" in said) == (times > 1)


def test_a_noisy_arm_of_many_epochs_does_not_blur_the_others():
    scores = {"a": {0: 1.0, 1: 1.001, 2: 0.999}, "b": {0: 1.01, 1: 1.012, 2: 1.009}, "c": {0: 2.0, 1: 3.0, 2: 2.2}}
    assert Comparison(scores, {"a": 1, "b": 1.5, "c": 30}).beats("a", "b")


@pytest.mark.parametrize("settings", [{}, {"seeds": 8, "flops": 2e15}, {"shares": (1, 0.5)}, {"refine": True}], ids=str)
def test_a_score_of_pure_noise_rarely_wins(settings):
    decisions = [study(lambda trial: 2.5, seed, **settings)[0] for seed in range(STUDIES)]
    assert np.mean([one.verdict == "clear" and bool(one.pick.rule.cut) for one in decisions]) <= 0.05
    assert np.mean([not one.pick.rule.cut for one in decisions]) >= 0.93
    assert np.mean([arm.low <= 2.5 <= arm.high for one in decisions for arm in one.arms]) >= 0.9


def test_a_gain_of_three_seed_deviations_is_called_clear_and_covered():
    gain = 3 * OWN_NOISE
    decisions = [study(lambda trial: 2.5 - gain * (trial.arm.share == 0.7), seed)[0] for seed in range(STUDIES)]
    assert np.mean([one.verdict == "clear" and one.pick.share == 0.7 for one in decisions]) >= 0.8
    assert np.mean([one.gain.low <= gain * (one.pick.share == 0.7) <= one.gain.high for one in decisions]) >= 0.9


@pytest.mark.parametrize("seed", range(12))
def test_the_allowance_is_never_overspent(seed):
    generator = np.random.default_rng(seed)
    options = {"flops": 10 ** generator.uniform(12, 16), "map": True, "control": True, "seeds": seed % 4 + 1}
    decision, results, _ = study(lambda trial: 2.5 + 0.05 * trial.arm.share, seed, 2e10, refine=True, **options)
    assert decision.flops_spent == sum(result.trial.rung.flops for result in results) <= options["flops"]


def test_beaten_arms_are_dropped_and_the_winner_is_confirmed_on_fresh_seeds():
    decision, results, ladder = study(lambda trial: 2.5 + abs(trial.arm.share - 0.7), noise=0.001)
    top = [result.trial for result in results if result.trial.rung == ladder.top]
    assert {trial.arm.share for trial in top} == {1, 0.7, 0.5}
    raced, confirmed = ({trial.seed for trial in top if trial.role == role} for role in ("race", "confirm"))
    assert (decision.verdict, len(raced), len(confirmed), raced & confirmed) == ("clear", 2, 2, set())


def test_the_grid_is_extended_past_a_best_edge():
    def mean(trial):
        return 2.5 + 0.1 * math.log(trial.arm.share / 0.075) ** 2

    assert study(mean, refine=True, noise=0.001)[0].pick.share == 0.075
    assert "stricter one may be better" in study(mean, noise=0.001)[0].notes[0]


def test_a_winner_that_moves_along_the_ladder_is_unresolved():
    top = study(lambda trial: 2.5)[2].top
    decision, *_ = study(
        lambda trial: 2.5 - 0.02 * (trial.arm.share == (0.85 if trial.rung == top else 0.5)), noise=0.001
    )
    assert decision.verdict == "unresolved" and "still moving" in decision.doubts[0]
    assert decision.next_run.params > top.params and {"keep 0.85", "keep 0.5"} <= set(decision.next_run.arms)


@pytest.mark.parametrize(
    ("felt", "quality", "verdict"),
    [(1, 0.5, "clear"), (0, 0.03, "unresolved"), (8, 0.2, "unresolved"), (1, 0, "clear")],
)
def test_the_pick_must_hold_under_the_published_cost_of_repetition(felt, quality, verdict):
    def mean(trial):
        return 2.5 * (1 + felt * published_cost(trial.epochs)) - quality * (1 - trial.arm.share)

    assert study(mean, pool=1e10, shares=(1, 0.3), noise=0.0005)[0].verdict == verdict


def test_a_lead_smaller_than_the_cost_of_its_extra_repeats_is_not_clear():
    """Going from 2 to 6.7 epochs costs 0.035 here, and the proxy feels all of it."""

    def decided(lead):
        def mean(trial):
            return 2.5 * (1 + published_cost(trial.epochs)) - (0.035 + lead) * (trial.arm.share < 1)

        return study(mean, pool=1e10, shares=(1, 0.3), noise=0.0005)[0]

    narrow, wide = decided(0.02), decided(0.05)
    assert (narrow.verdict, wide.verdict) == ("unresolved", "clear") and narrow.pick.share == wide.pick.share == 0.3
    assert narrow.doubts == ["its lead over no-filter is less than its extra repeats may cost a larger model"]


def test_a_diverged_trial_is_never_averaged_in():
    decision, *_ = study(lambda trial: math.nan if (trial.arm.share, trial.seed) == (0.7, 1) else 2.5)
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

    _, results, _ = study(
        lambda trial: loss(trial.arm.share, trial.epochs), pool=1e11, noise=0.001, map=True, flops=3e15
    )
    fitted = fit_map(results, SUITE)
    for tokens in (1e10, 2.5e11, 6e11, 1.2e12):
        truth = {arm.id: loss(arm.share, tokens / arm.unique_tokens) for arm in fitted.arms}
        assert truth[fitted.at(tokens).pick] - min(truth.values()) < 0.004
    shares = [next(arm.share for arm in fitted.arms if arm.id == point.pick) for point in fitted.ranges()]
    assert shares == sorted(shares) and (shares[0], shares[-1]) == (0.3, 1)
    assert fitted.at(1e11).measured and not fitted.at(5e12).measured


def test_the_map_does_not_trust_a_proxy_that_feels_no_repetition():
    _, results, _ = study(
        lambda trial: 2.5 - 0.03 * (1 - trial.arm.share), pool=1e11, noise=0.001, map=True, flops=3e15
    )
    assert fit_map(results, SUITE).at(5e11).pick == "no-filter"
    assert fit_map(results, SUITE, "mlm").at(5e11).pick != "no-filter"


@pytest.fixture(scope="module")
def published(shared):
    return pd.read_csv(shared / "published" / "datablations_runs_all.csv").assign(
        epochs=lambda runs: runs.tokens / runs.unique_tokens
    )


def test_the_cited_cost_of_repetition_is_that_of_the_published_runs(published):
    losses = published[(published.params == 2.81e9) & (published.tokens == 55e9)].groupby("epochs").loss.mean()
    assert list(PUBLISHED_COST) == pytest.approx(list(losses.index[1:]), rel=0.003)
    assert list(PUBLISHED_COST.values()) == pytest.approx(list(losses.iloc[1:] / losses.iloc[0] - 1), rel=0.01)


def test_the_law_predicts_held_out_model_sizes(published):
    runs = published[published.epochs <= 64]
    fold, errors = np.searchsorted(np.unique(runs.params), runs.params) % 5, []
    for held in range(5):
        seen, unseen = runs[fold != held], runs[(fold == held) & (runs.epochs > 1)]
        columns = (seen[name].to_numpy(float) for name in ("params", "tokens", "unique_tokens", "loss"))
        law = fit_law(Runs(["c4"] * len(seen), *columns))
        errors += list(
            abs(law.loss(unseen.params, unseen.tokens, unseen.unique_tokens, law.quality["c4"]) - unseen.loss)
        )
    assert np.mean(errors) < 0.12


def test_runs_made_elsewhere(tmp_path):
    generator, lines = (
        np.random.default_rng(0),
        ["Our ablations", "Threshold;Params;Tokens;Unique tokens;Seed;Val loss"],
    )
    for threshold, unique, gain in (("", 40e9, 0), ("0,5", 20e9, 0.04), ("0,9", 2e9, 0.06)):
        for tokens in (2e9, 20e9, 60e9):
            for seed in range(3):
                loss = (
                    (2 + (tokens / 1e9) ** -0.3) * (1 + published_cost(tokens / unique))
                    - gain
                    + generator.normal(0, 0.002)
                )
                lines.append(f"{threshold};1B;{tokens:.0f};{unique:.0f};{seed};{loss:.4f}")
    (tmp_path / "runs.csv").write_text("\n".join(lines))
    fitted = keepline.fit(tmp_path / "runs.csv", "metric=val loss", "budget={params: 1B, tokens: 20B}")
    assert (fitted.decision.threshold, fitted.decision.verdict) == (0.5, "clear")
    assert fitted.decision.gain.low < 0.04 < fitted.decision.gain.high
    assert fitted.budget_map.at(1e9).pick == "threshold 0.9"
    assert keepline.fit(tmp_path / "runs.csv", "metric=val loss", "budget={params: 1B, tokens: 900B}").decision is None
