"""What can be known of a stack without a GPU. `keepline doctor` and benchmarks/gpu.py check the rest on one."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from keepline.devices import Device
from keepline.trainers import head_loss, loop
from keepline.trainers.checkup import made_up_feed
from keepline.trainers.hardware import Hardware
from keepline.trainers.loop import Run, train
from keepline.trainers.model import Block
from keepline.trainers.objectives import make_batches
from keepline.trainers.recipe import Recipe
from keepline.trainers.shapes import Shape
from keepline.trainers.stack import Stack
from keepline.trainers.stream import Feed, StagedText, Stream

SHAPE, RECIPE = Shape(32, 2, 64), Recipe(batch_tokens=256)
CPU = Hardware(Device(), torch.float32, can_compile=False)
RECIPES = [RECIPE, Recipe("mlm", "adamw", weight_decay=0.1, batch_tokens=256)]


def runs(count, **more):
    return [Run(made_up_feed(SHAPE, 4096, seed), seed, **more) for seed in range(count)]


def assert_same(one, other):
    assert np.array(one.curve) == pytest.approx(np.array(other.curve), abs=1e-4)
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_stacked_run_matches_itself_alone(recipe):
    stacked = train(runs(3), SHAPE, recipe, CPU)
    assert len({one.curve[-1] for one in stacked}) == 3
    for run, one in zip(runs(3), stacked, strict=True):
        assert_same(one, train([run], SHAPE, recipe, CPU)[0])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_stacked_run_resumes_alone_beside_one_that_starts(recipe, monkeypatch):
    monkeypatch.setattr(Hardware, "block_tokens", 2048)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    saved = []
    unbroken = train(runs(2, checkpoint=saved.append), SHAPE, recipe, CPU)
    assert len(saved[3]["losses"]) == 8
    # Its feed is another until there, so only a run that really resumes can end in the same place.
    own = runs(2)[1].feed
    monkeypatch.setattr(own, "read", lambda offset, count, read=own.read: read(offset, count) * (offset >= 2048))
    fresh, resumed = train([runs(1)[0], Run(own, 1, saved[3])], SHAPE, recipe, CPU)
    assert_same(fresh, unbroken[0])
    assert_same(resumed, unbroken[1])


def test_a_branch_ends_where_an_unbroken_run_does():
    def feed(last):
        keys = np.arange(8, dtype=np.uint64)
        texts = [
            StagedText(made_up_feed(SHAPE, 4096, n).read(0, 4096), np.arange(8) * 512, np.full(8, 512), keys, keys)
            for n in (0, last)
        ]
        return Feed([(Stream(texts[0], 4096, 64, 0), 3072)], [(Stream(texts[1], 4096, 64, 0), 1024)])

    recipe, trunks = Recipe(batch_tokens=256, decay=0.25), []
    (first,) = train([Run(feed(1), 0, trunk=trunks.append)], SHAPE, recipe, CPU)
    branch, unbroken = (train([Run(feed(2), 0, start)], SHAPE, recipe, CPU)[0] for start in (*trunks, None))
    assert len(trunks[0]["losses"]) == 12 and first.curve != branch.curve == unbroken.curve
    torch.testing.assert_close(branch.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)
    assert [recipe.schedule(progress) for progress in (0.1, 0.75, 0.875)] == [1, 1, 0.5]


def stack_and_batch(models, recipe=RECIPE):
    text = made_up_feed(SHAPE, 256 * models).read(0, 256 * models).reshape(1, models, 256)
    return Stack(SHAPE, recipe, range(models), CPU, False), make_batches(text, SHAPE, recipe, [range(models)], "cpu")[0]


def test_a_model_that_diverges_leaves_the_others_be():
    (stack, batch), (sound, _) = stack_and_batch(2), stack_and_batch(2)
    stack.state(0)[0].fill_(torch.nan)
    for step in range(3):
        losses, expected = stack.step(batch, 1.0, step), sound.step(batch, 1.0, step)
    assert losses[0].isnan() and losses[1] == expected[1]


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls[function] += not function.is_view
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_never_waits_for_the_device_and_a_larger_stack_adds_no_operation(recipe):
    totals = []
    for models in (2, 6):
        stack, batch = stack_and_batch(models, recipe)
        with Counting() as counting:
            stack.step(batch, 1.0, 0)
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not [function for function in counting.calls if waits & set(function.tags)]
        totals.append(counting.calls.total())
    assert 100 < totals[0] == totals[1] < 800


def test_what_is_compiled_has_no_graph_break_and_the_fused_loss_is_the_same():
    block, logits, targets = Block(SHAPE), torch.randn(2, 5, 64), torch.randint(64, (2, 5, 1))
    for module in block.children():
        module.weight = torch.nn.Parameter(torch.randn(2, *module.weight.shape))
    inputs = torch.randn(4, 8, 32), torch.randn(8, 1, 16), torch.randn(8, 1, 16), None
    for function, arguments in ((block, inputs), (head_loss.errors, (logits, targets))):
        torch.testing.assert_close(
            torch.compile(function, fullgraph=True, backend="eager")(*arguments), function(*arguments)
        )
