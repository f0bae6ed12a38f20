import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepline.sweep.method.sampling import LEVELS, apportion, best_levels, design, passes


@given(
    st.lists(st.tuples(st.integers(1, 1000), st.floats(1, 8)), min_size=1, max_size=5),
    st.integers(1, 20_000),
    st.floats(1, 9),
)
def test_passes_spend_the_tokens_at_their_rates_up_to_the_cap(bands, tokens, cap):
    unique, rates = np.array(bands, float).T
    found, most = passes(tokens, unique, rates, cap), max(cap, tokens / unique.sum())
    low, high = 0.0, 1e6
    for _ in range(80):
        middle = (low + high) / 2
        low, high = (middle, high) if np.minimum(most, middle * rates) @ unique < tokens else (low, middle)
    assert found == pytest.approx(np.minimum(most, high * rates), rel=1e-6)


@given(st.integers(0, 10**13), st.lists(st.floats(1e-6, 1), min_size=1, max_size=20))
def test_apportioned_tokens_add_up(total, shares):
    counts = apportion(total, shares)
    assert sum(counts) == total
    assert counts == pytest.approx(total * np.array(shares) / sum(shares), abs=1.01)


@pytest.mark.parametrize(("count", "plans"), [(2, 9), (3, 9), (4, 9), (5, 27), (13, 27)])
def test_the_design_is_balanced_and_finds_effects_that_add_up(count, plans):
    names, generator = [f"source{n}" for n in range(count)], np.random.default_rng(count)
    tried = design(names)
    assert len(tried) == plans and set(tried[0].values()) == {1.0}
    for one, other in itertools.combinations(names, 2):
        assert set(Counter((levels[one], levels[other]) for levels in tried).values()) == {plans // 9}
    effects = {name: dict(zip(LEVELS, generator.permutation(3) / 100, strict=True)) for name in names}
    losses = [sum(effects[name][level] for name, level in levels.items()) for levels in tried]
    assert best_levels(tried, losses) == {name: min(own, key=own.get) for name, own in effects.items()}
