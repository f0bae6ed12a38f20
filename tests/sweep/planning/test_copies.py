import json
from pathlib import Path

import numpy as np
import pytest
from samples import write_jsonl

import keepline
from keepline.sweep.method.copies import Pairs, Sampling, estimate

FILES = 100


def planted(seed, clusters):
    """Each document's cluster, of heavy-tailed size, and its file."""
    generator = np.random.default_rng(seed)
    labels = np.repeat(np.arange(clusters), np.minimum(generator.zipf(2.2, clusters), 200))
    return labels, generator.integers(FILES, size=len(labels)), generator


def estimated(labels, files, tokens, drawn):
    seen = np.isin(files, drawn)
    copied = seen & (np.bincount(labels, seen)[labels] > 1)
    pairs = Pairs(labels[copied], files[copied], np.flatnonzero(copied), tokens[copied], tokens[seen].sum(), 600)
    sampling = Sampling(len(drawn), len(drawn) / FILES)
    return estimate(pairs, sampling, sampling)


def test_a_sample_of_the_files_finds_the_copies_of_the_pool():
    close, covered = [], []
    for seed in range(20):
        labels, files, generator = planted(seed, 20_000)
        tokens = generator.integers(100, 900, 20_000)[labels]
        truth = np.average(np.bincount(labels)[labels] - 1, weights=tokens)
        whole, tenth, hundredth = (estimated(labels, files, tokens, np.arange(count)) for count in (100, 10, 1))
        assert (whole.low, whole.pool, whole.high) == pytest.approx([truth] * 3)
        close.append(abs(tenth.pool / truth - 1) < 0.25)
        covered += [one.low <= truth <= one.high for one in (tenth, hundredth)]
    assert np.mean(close) >= 0.9 and np.mean(covered) >= 0.9


def test_copies_that_share_a_file_are_not_scaled_up():
    labels, _, _ = planted(0, 20_000)
    truth = np.mean(np.bincount(labels)[labels] - 1)
    assert estimated(labels, labels % FILES, np.ones(len(labels), int), np.arange(50)).pool == pytest.approx(
        truth, rel=0.25
    )


@pytest.fixture
def copied(runnable, tmp_path):
    """The better half of the documents has eight near-copies each, and the other half none."""
    generator, records = np.random.default_rng(0), []
    for number in range(900):
        words = " ".join(f"w{word}" for word in generator.integers(300, size=90))
        records += [
            {"text": f"{words} {copy}", "quality": int(number < 100)} for copy in range(8 if number < 100 else 1)
        ]
    generator.shuffle(records)
    for index in range(8):
        write_jsonl(tmp_path / "copied" / f"{index}.jsonl", records[index::8])
    return runnable | {"corpus": {"path": str(tmp_path / "copied")}, "filter": runnable["filter"] | {"thresholds": [1]}}


def test_the_plan_counts_repeats_for_each_arm(copied):
    none, strict = keepline.plan(copied).all_arms
    assert (none.copies.pool, strict.copies.pool) == pytest.approx((3.5, 7), rel=0.02)
    stored = json.loads(Path(copied["out"], "plan.json").read_text())["arms"][1]
    assert stored["repeats"] == pytest.approx(1 + 7 * strict.epochs)
    assert keepline.plan(copied, "budget.tokens=2M").all_arms[1].repeats == pytest.approx(
        8 * 2e6 / strict.unique_tokens
    )
    assert all(arm.repeats == max(1, arm.epochs) for arm in keepline.plan(copied, "corpus.dedup=near").all_arms)


def test_a_proxy_from_a_sample_makes_up_for_the_copies_that_it_cannot_meet(copied):
    budget = f"budget.tokens={keepline.plan(copied).all_arms[1].unique_tokens}"
    changes = [budget], [budget, "corpus.sample=25%", "corpus.unique_share=1"]
    whole, sampled = (keepline.plan(copied, *own).outline.first_trials[1] for own in changes)
    assert whole.unique_tokens == whole.rung.tokens
    assert sampled.repeats == pytest.approx(8, rel=0.25) and sampled.arm.copies.low < 7 < sampled.arm.copies.high
    # A quarter of seven other copies are in the sample.
    assert sampled.rung.tokens / sampled.unique_tokens == pytest.approx(8 / (1 + 7 / 4), rel=0.15)


def test_copies_are_found_in_a_script_without_spaces(config, tmp_path):
    generator = np.random.default_rng(0)
    texts = ["".join(map(chr, generator.integers(0x4E00, 0x5000, 300))) for _ in range(20)]
    write_jsonl(
        tmp_path / "zh.jsonl", [{"text": text + end} for text in texts for end in ("", "好", "是的")] + [{"text": "a"}]
    )
    assert keepline.plan(config, f"corpus={tmp_path / 'zh.jsonl'}").all_arms[0].copies.pool == pytest.approx(
        2, rel=0.01
    )
