import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepline.filtering.tables.yields import round_outward
from keepline.quantities import parse_quantity, percent, short
from keepline.sweep.config.thresholds import parse_threshold
from keepline.sweep.method.budget import BudgetSettings, best_split, effective, published_loss


@pytest.mark.parametrize("text", ["28B", "28b", "2.8e10", "28_000_000_000", "0.028T", " 28 B ", "28,000,000,000", 28e9])
def test_quantities_read_as_typed(text):
    assert parse_quantity(text) == 28e9


@pytest.mark.parametrize("text", ["", "-3", "0", "1,4B", "1,400", "nan", "inf", "28X", "1e999", True, [1]])
def test_unclear_quantities_are_refused(text):
    with pytest.raises(ValueError, match="positive quantity"):
        parse_quantity(text)


@given(st.floats(1, 1e24))
def test_a_printed_quantity_reads_back(number):
    assert parse_quantity(short(number)) == pytest.approx(number, rel=0.006)


def test_a_remainder_is_never_shown_as_all_or_nothing():
    assert [percent(share) for share in (0, 0.0004, 0.5, 0.9996, 1)] == ["0%", "0.04%", "50%", "99.9%", "100%"]


@pytest.mark.parametrize(
    "given_",
    [
        {"params": "1B", "tokens": "20B"},
        {"params": "1B", "flops": 1.2e20},
        {"tokens": "20B", "flops": 1.2e20},
        {"flops": 1.2e20},
        {"params": "1B", "tokens": "20B", "flops": 1.21e20},
        {"gpu_hours": 100, "device_flops": 1e15 / 1.2, "utilisation": "40%"},
    ],
)
def test_any_two_of_three_fix_the_budget(given_):
    budget = BudgetSettings.model_validate(given_).resolve()
    assert (budget.params, budget.tokens, budget.flops) == pytest.approx((1e9, 2e10, 1.2e20))


def test_published_losses():
    assert published_loss(6.34e9, 242e9, 25e9) == pytest.approx(2.2256440889984477, abs=1e-12)
    assert published_loss(8.67e9, 178e9, 25e9) == pytest.approx(2.2269634075087867, abs=1e-12)


def test_published_best_split():
    assert best_split(1e22, 25e9) == pytest.approx((7.022e9, 2.373e11), rel=0.005)


@given(st.floats(1e3, 1e13), st.floats(1e3, 1e13))
def test_effective_data_lies_between_unique_and_total(tokens, unique):
    worth = effective(tokens, unique)
    assert min(tokens, unique) * (1 - 1e-12) <= worth <= min(tokens, 16.39 * unique) * (1 + 1e-12)


def test_four_epochs_by_hand():
    assert effective(400, 100) == pytest.approx(100 * (1 + 15.387756 * (1 - math.exp(-3 / 15.387756))))


@given(st.floats(1e-9, 1e9), st.sampled_from([-1, 1]), st.integers(1, 6))
def test_a_rounded_threshold_keeps_its_score_and_survives_typing(size, sign, digits):
    (rounded,) = round_outward(np.array([sign * size]), digits)
    assert rounded >= sign * size
    assert float(f"{rounded:.{digits}g}") == rounded


def test_a_share_is_never_a_score():
    assert not parse_threshold(0.7).is_share
    assert parse_threshold("70%").is_share
    with pytest.raises(ValueError, match="both scores or both shares"):
        parse_threshold({"from": 0.2, "to": "70%"})
