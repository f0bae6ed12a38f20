import math
import subprocess
import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from keepline.devices import Device
from keepline.trainers import checkup, hardware, loop, objectives
from keepline.trainers.finetune import matthews, score_finetuned
from keepline.trainers.head_loss import head_gradients
from keepline.trainers.likelihood import log_likelihoods, score_text
from keepline.trainers.model import attend, build_model
from keepline.trainers.optimizers import AdamW, Muon
from keepline.trainers.recipe import Recipe
from keepline.trainers.shapes import GRID, Shape
from keepline.trainers.stream import Feed, StagedText, Stream
from keepline.trainers.tasks import Example, FinetuneTask, TextTask

SHAPE = Shape(32, 1, 64)
CPU = hardware.Hardware(Device(), torch.float32, can_compile=False)


def numbered_pool(lengths, keep=slice(None), families=None):
    """Every token is its own position, so what was read can be traced."""
    lengths, keys = np.array(lengths), np.arange(len(lengths), dtype=np.uint64)
    starts, families = np.cumsum(lengths) - lengths, keys if families is None else np.array(families, np.uint64)
    return StagedText(
        np.arange(lengths.sum(), dtype=np.uint16), starts[keep], lengths[keep], keys[keep], families[keep]
    )


def train(feed, shape, recipe, seed, machine):
    return loop.train([loop.Run(feed, seed)], shape, recipe, machine)[0]


def counting_feed(tokens=16_384):
    """Text in which each token follows from the one before."""
    pool = numbered_pool([500] * 20)
    pool = StagedText(pool.tokens * 7 % 61, pool.starts, pool.lengths, pool.keys, pool.families)
    return Feed([(Stream(pool, 8000, 256, 0), tokens)])


@given(st.lists(st.integers(1, 90), min_size=1, max_size=30), st.floats(0.01, 1), st.integers(1, 40), st.integers(0, 5))
def test_each_epoch_visits_each_chosen_token_once(lengths, share, span, seed):
    unique = math.ceil(share * sum(lengths))
    feed = Feed([(Stream(numbered_pool(lengths), unique, span, seed), 3 * unique)])
    epochs = feed.read(0, 3 * unique).reshape(3, unique)
    assert len(set(epochs[0])) == unique
    assert set(epochs[0]) == set(epochs[1]) == set(epochs[2])
    assert feed.read(unique // 2, unique).tolist() == epochs.ravel()[unique // 2 :][:unique].tolist()


@given(st.lists(st.lists(st.integers(1, 700), min_size=1, max_size=4), min_size=1, max_size=2), st.integers(1, 50))
def test_a_blend_gives_each_stream_its_tokens_in_order_and_evenly(phases, turn):
    counts, pool = [count for phase in phases for count in phase], numbered_pool([1000] * 8)
    streams = iter([Stream(numbered_pool([1000] * 8, slice(at, at + 1)), 1000, 1000, 0) for at in range(len(counts))])
    feed = Feed(*([(next(streams), count) for count in phase] for phase in phases), turn=turn)
    tokens = feed.read(0, sum(counts))
    for at, count in enumerate(counts):
        assert tokens[tokens // 1000 == at].tolist() == pool.tokens[at * 1000 :][:count].tolist()
    assert (tokens[: sum(phases[0])] // 1000).max() == len(phases[0]) - 1
    assert np.sum(tokens[: sum(phases[0]) // 2] < 1000) == pytest.approx(counts[0] / 2, abs=len(counts) * turn + 1)
    assert (
        feed.read(len(tokens) // 3, (len(tokens) + 1) // 2).tolist()
        == tokens[len(tokens) // 3 :][: (len(tokens) + 1) // 2].tolist()
    )


@pytest.mark.parametrize("share", [0.01, 0.3, 1.0])
def test_an_anneal_meets_as_much_of_the_earlier_text_as_it_is_told(share):
    trunk = Stream(numbered_pool([100] * 400), 16_000, 50, 0)
    anneal = Stream(numbered_pool([100] * 400, slice(0, None, 2)), 5000, 50, 0, 0.2, [trunk], share)
    assert np.isin(anneal.read(0, 5000), trunk.read(0, 16_000)).mean() == pytest.approx(share, abs=0.011)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_loss_curves_are_those_of_this_trainer_version(dtype):
    """Trials are reused for as long as TRAINER_VERSION stays, so the arithmetic has to stay with it."""
    errors = checkup.curve_errors(hardware.Hardware(Device(), dtype, can_compile=False))
    assert len(errors) == 4
    assert max(errors.values()) < checkup.CURVE_TOLERANCE[dtype], "raise TRAINER_VERSION, and store curves for it"


def test_arms_share_their_spans_and_seeds_do_not():
    def seen(keep, seed):
        return Feed([(Stream(numbered_pool([100] * 400, keep), 8000, 50, seed), 8000)]).read(0, 8000).tolist()

    everything, even, other_seed = seen(slice(None), 0), seen(slice(0, None, 2), 0), seen(slice(None), 1)
    assert [token for token in even if token in set(everything)] == [
        token for token in everything if token // 100 % 2 == 0
    ]
    assert len(set(everything) & set(other_seed)) < 0.3 * 8000


def test_a_shrunken_pool_keeps_near_duplicates_together():
    pool = numbered_pool([50] * 400, families=np.arange(400) // 2)
    tokens = Feed([(Stream(pool, 2000, 50, 0), 2000)]).read(0, 2000)
    assert set(Counter(tokens // 100).values()) == {100}


@pytest.mark.parametrize("shape", GRID[:8])
def test_the_grid_counts_every_parameter(shape):
    assert sum(parameter.numel() for parameter in build_model(shape, Recipe(), 0).parameters()) == shape.params


@pytest.mark.parametrize("models", [1, 3])
def test_chunked_loss_equals_autograd(models):
    hidden, weight = torch.randn(models, 700, 8, requires_grad=True), torch.randn(models, 3000, 8, requires_grad=True)
    targets = torch.randint(3000, (models, 700))
    losses = torch.nn.functional.cross_entropy(weight @ hidden.mT, targets, reduction="none").sum(dim=1)
    losses.sum().backward()
    for got, expected in zip(head_gradients(hidden, weight, targets), (losses, hidden.grad, weight.grad), strict=True):
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("ours", "theirs", "error"),
    [
        (partial(Muon, dtype=torch.float32), torch.optim.Muon, 0.03),
        (AdamW, partial(torch.optim.AdamW, betas=(0.9, 0.95)), 1e-4),
    ],
)
def test_the_optimisers_equal_torchs(ours, theirs, error):
    torch.manual_seed(0)
    start = torch.randn(2, 24, 8)
    mine, others = (
        [torch.nn.Parameter(one[None].clone()) for one in start],
        [torch.nn.Parameter(one.clone()) for one in start],
    )
    own, other = ours(mine, 0.04, 0.1), theirs(others, lr=0.02, weight_decay=0.1)
    for step in range(3):
        for one, twin in zip(mine, others, strict=True):
            one.grad = torch.randn_like(one)
            twin.grad = one.grad[0].clone()
        with torch.no_grad():
            own.step(torch.tensor(0.5), torch.tensor(float(step)))
        other.step()
    for one, twin, before in zip(mine, others, start, strict=True):
        assert (one[0] - twin).norm() < error * (twin - before).norm()


@pytest.mark.parametrize(
    "recipe", [Recipe(), Recipe(optimizer="adamw", weight_decay=0.1), Recipe("mlm", sequence_length=16)]
)
def test_it_learns_and_a_seed_fixes_the_result(recipe):
    first, again, other = (train(counting_feed(), SHAPE, recipe, seed, CPU) for seed in (0, 0, 1))
    assert first.tokens == 16_384 and not first.diverged
    assert first.curve == again.curve != other.curve
    task = TextTask(counting_feed().read(0, 2000), 2000)
    assert score_text(first.model, task, CPU)["bits_per_byte"] < math.log2(61) * (
        0.8 if recipe.objective == "mlm" else 0.2
    )


def test_gradient_accumulation_changes_nothing(monkeypatch):
    whole = train(counting_feed(2048), SHAPE, Recipe(batch_tokens=512), 0, CPU)
    monkeypatch.setattr(hardware.Hardware, "micro_tokens", lambda self, shape: 192)
    parts = train(counting_feed(2048), SHAPE, Recipe(batch_tokens=512), 0, CPU)
    assert np.array(parts.curve) == pytest.approx(np.array(whole.curve), rel=1e-3)


def test_bf16_learns_too():
    machine = hardware.Hardware(Device(), torch.bfloat16, can_compile=False)
    assert train(counting_feed(4096), SHAPE, Recipe(), 0, machine).curve[-1][1] < 1.5


@pytest.mark.parametrize("biased", [False, True])
def test_bf16_attention_and_its_gradients_agree_with_torch(biased):
    torch.manual_seed(0)
    q, k, v, weights = torch.randn(4, 3, 2, 20, 16).bfloat16().float()
    bias = torch.randn(1, 2, 20, 20).index_fill(-1, torch.tensor([18, 19]), -torch.inf) if biased else None
    inputs = [one.requires_grad_() for one in (q, k, v)]
    wanted = torch.nn.functional.scaled_dot_product_attention(*inputs, attn_mask=bias, is_causal=not biased)
    got = attend(*(one.bfloat16() for one in inputs), bias).float()
    torch.testing.assert_close(got, wanted, atol=0.04, rtol=0.02)
    gradients = [torch.autograd.grad(one, inputs, weights) for one in (got, wanted)]
    torch.testing.assert_close(*gradients, atol=0.04, rtol=0.02)


def test_divergence_is_reported():
    assert train(counting_feed(4096), SHAPE, Recipe(learning_rate=1e30), 0, CPU).diverged


def test_an_untrained_model_costs_log2_of_the_vocabulary_per_token():
    tokens = np.array([*range(50), SHAPE.end_token] * 30, np.uint16)
    for objective in ("causal", "mlm"):
        model = build_model(SHAPE, Recipe(objective), 0)
        assert score_text(model, TextTask(tokens, 3000), CPU)["bits_per_byte"] == pytest.approx(6 * 1500 / 3000)


def test_masking_follows_the_recipe():
    tokens = torch.randint(60, (128 * 200,))
    problem = objectives.masked(tokens, SHAPE, 128, seed=0)
    assert problem.targets.shape == (200, 32)
    assert (problem.inputs == SHAPE.mask_token).float().mean() == pytest.approx(0.25 * 0.8, abs=0.01)
    assert torch.equal(problem.inputs.scatter(1, problem.positions, problem.targets).flatten(), tokens)


@pytest.mark.parametrize("objective", ["causal", "mlm"])
def test_batched_likelihoods_equal_a_token_at_a_time(objective):
    model = train(counting_feed(2048), SHAPE, Recipe(objective, sequence_length=32), 0, CPU).model
    requests = [([1, 8, 15], [22, 29]), ([], [5, 12, 9]), (list(range(20)), [3])]
    totals, _ = log_likelihoods(model, requests, CPU)
    for (context, answer), total in zip(requests, totals, strict=True):
        whole, expected = [*(context or [SHAPE.end_token]), *answer], 0.0
        for at in range(len(whole) - len(answer), len(whole)):
            shown = whole[:at] if model.causal else [*whole[:at], SHAPE.mask_token, *whole[at + 1 :]]
            with torch.no_grad():
                expected += float(
                    model.head(model(torch.tensor([shown]))[0, at - model.causal]).log_softmax(0)[whole[at]]
                )
        assert total == pytest.approx(expected, abs=1e-4)


def test_fine_tuning_learns_a_pair_task():
    generator = np.random.default_rng(0)

    def example(label):
        return Example(
            [generator.integers(30, size=5).tolist(), [40 + label, *generator.integers(30, size=label + 2)]], label
        )

    task = FinetuneTask([example(n % 2) for n in range(400)], [example(n % 2) for n in range(50)], 2)
    assert score_finetuned(build_model(SHAPE, Recipe("mlm"), 0), task, 0, CPU)["accuracy"] > 0.9


def test_matthews_equals_scikit_learns():
    from sklearn.metrics import matthews_corrcoef

    truth, predicted = np.random.default_rng(0).integers(3, size=(2, 200))
    assert matthews(truth, predicted, 3) == pytest.approx(matthews_corrcoef(truth, predicted))


def test_trainers_import_without_ray_mlflow_or_datasets():
    script = "import sys, keepline.trainers.loop, keepline.trainers.evaluate\n"
    script += "print({'ray', 'mlflow', 'datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
