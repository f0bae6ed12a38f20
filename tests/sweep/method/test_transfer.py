import math
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from simulation import BUDGET, SUITE, arm_of, study

from keepline.rules import Cut, Rule
from keepline.sweep.method.decision import decide
from keepline.sweep.method.ladder import Ladder
from keepline.sweep.method.statistics import Comparison
from keepline.sweep.method.transfer import DRIFT, DRIFT_DEVIATION, RISK, spare_lead
from keepline.sweep.method.trials import Result, trials_of
from keepline.sweep.reporting.sentences import summarise

RUNG = study(lambda trial: 2.5)[2].top
LUCK = ([1, -1, 0], [0, 1, -1], [-1, 0, 1])


def decided(means, noise=1e-4, is_real=False, objective="causal"):
    """`means` holds each arm's loss less 2.5. A comparison's standard error is `noise`."""
    results = [
        Result(trial, {"news": {"bits_per_byte": 2.5 + mean + noise * luck[trial.seed]}}, RUNG.tokens, RUNG.tokens)
        for (arm, mean), luck in zip(means, LUCK, strict=False)
        for trial in trials_of([arm], RUNG, range(3), "race")
    ]
    return decide(results, SUITE, Ladder(RUNG, None, (), math.inf, is_real), BUDGET, objective, own_search=False)


WHOLE, HALF, TENTH = (arm_of(share, 1e13) for share in (1, 0.5, 0.1))


def test_the_constants_are_those_of_the_published_runs():
    benchmark = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "transfer.py"))
    assert benchmark["fit"](benchmark["scenarios"](benchmark["FITTED_POOLS"])) == pytest.approx(
        (DRIFT, DRIFT_DEVIATION), abs=1e-4
    )


@pytest.mark.parametrize("share", [0.85, 0.5, 0.1])
@pytest.mark.parametrize("stricter_leads", [True, False])
def test_a_lead_that_is_just_safe_is_reversed_at_the_stated_risk(share, stricter_leads):
    strict, steps = arm_of(share, 1e13), 100
    winner, loser = (strict, WHOLE) if stricter_leads else (WHOLE, strict)
    level = Comparison({arm.id: {0: 2.5, 1: 2.5} for arm in (winner, loser)}, {winner.id: 1, loser.id: 1})
    needed, step = -spare_lead(level, winner, loser), -math.log(share) / steps
    walks = np.random.default_rng(0).normal(DRIFT * step, DRIFT_DEVIATION * math.sqrt(step), (5000, steps)).sum(axis=1)
    assert np.mean(2.5 * walks * (1 if stricter_leads else -1) > needed) == pytest.approx(RISK, abs=0.015)


def test_a_narrow_lead_is_not_clear_however_little_seeds_differ():
    narrow, wide = decided([(WHOLE, 0), (HALF, -0.02)]), decided([(WHOLE, 0), (HALF, -0.03)])
    assert (narrow.verdict, wide.verdict) == ("unresolved", "clear") and narrow.pick == wide.pick == HALF
    assert narrow.gain.low > 0.019 and "lead over no-filter is less than the step" in narrow.doubts[0]
    assert (narrow.next_run.params, narrow.next_run.tokens) == (BUDGET.params, BUDGET.tokens)
    assert "more than the real run itself" in " ".join(summarise(narrow, BUDGET, {}))


@pytest.mark.parametrize("setting", [{"is_real": True}, {"objective": "mlm"}], ids=str)
def test_the_step_is_charged_only_to_a_decoders_proxy(setting):
    assert decided([(WHOLE, 0), (HALF, -0.005)], **setting).verdict == "clear"


def test_an_arm_that_keeps_more_needs_less_of_a_lead_but_needs_one():
    assert decided([(WHOLE, 0), (HALF, 0.01)]).verdict == "clear"
    assert decided([(WHOLE, 0), (HALF, 0.005)]).verdict == "unresolved"


def test_two_scorers_of_one_yield_are_far_apart():
    twin, other = replace(HALF, id="twin"), replace(HALF, id="other", rule=Rule(Cut("other", high=0.5)))
    assert decided([(WHOLE, 0.2), (HALF, -0.015), (twin, 0)]).verdict == "clear"
    assert "lead over other" in decided([(WHOLE, 0.2), (HALF, -0.015), (other, 0)]).doubts[0]


@pytest.mark.parametrize(
    ("lead", "is_real", "pick"), [(0.008, False, WHOLE), (0.009, False, HALF), (0.008, True, HALF)]
)
def test_a_proxys_tie_is_as_wide_as_the_expected_drift(lead, is_real, pick):
    """Halving the yield is expected to cost 0.0085."""
    decision = decided([(WHOLE, 0), (HALF, -lead), (TENTH, 0.3)], noise=0.008, is_real=is_real)
    assert (decision.pick, decision.leader, len(decision.tied)) == (pick, HALF.id, 2)


def test_arms_of_almost_one_yield_can_still_tie():
    near = arm_of(0.499, 1e13)
    decision = decided([(WHOLE, 0.3), (HALF, 0), (near, -0.001)], noise=0.008)
    assert (decision.pick, decision.verdict) == (HALF, "tie")


def test_a_lead_learns_from_seeds_that_only_one_of_the_two_ran():
    scores = {"a": {0: 1.0, 1: 0.96}, "b": {0: 1.0}, "c": {0: 1.1, 1: 1.1}}
    comparison = Comparison(scores, dict.fromkeys(scores, 1))
    # Yates's estimate of b's missing cell is (3 * 1.0 + 2 * 2.06 - 5.16) / 2 = 0.98.
    assert (comparison.gain("a", "b").value, comparison.lead("a", "b")) == pytest.approx((0, 0.99 - 0.98))
