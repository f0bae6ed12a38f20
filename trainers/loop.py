"""The training loop. On one CPU, the same feed, recipe and seed give the same model."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from keepline.trainers.hardware import Hardware
from keepline.trainers.model import Transformer
from keepline.trainers.objectives import make_batches
from keepline.trainers.recipe import Recipe
from keepline.trainers.shapes import Shape
from keepline.trainers.stack import Stack
from keepline.trainers.stream import Feed

CURVE_POINTS = 40
CHECKPOINT_SECONDS = 120.0


class Snapshot(TypedDict):
    """All that one run needs to go on, in any stack or alone. It has a loss for each step that is done."""

    state: list[Tensor]
    losses: Tensor


@dataclass(frozen=True)
class Run:
    """`checkpoint` gets a snapshot now and then, and `trunk` gets one where the feed's last phase begins."""

    feed: Feed
    seed: int
    start: Snapshot | None = None
    checkpoint: Callable[[Snapshot], None] | None = None
    trunk: Callable[[Snapshot], None] | None = None

    @property
    def done(self) -> int:
        return len(self.start["losses"]) if self.start else 0


@dataclass(frozen=True)
class Trained:
    """`curve` holds (tokens so far, mean training loss in nats since the point before)."""

    model: Transformer
    tokens: int
    curve: list[tuple[int, float]]
    diverged: bool


def _trained(model: Transformer, losses: Tensor, batch: int) -> Trained:
    stretches, history = np.array_split(np.arange(len(losses)), min(CURVE_POINTS, len(losses))), losses.cpu().numpy()
    curve = [(int(stretch[-1] + 1) * batch, float(history[stretch].mean())) for stretch in stretches]
    # A model that ends worse than a uniform guess has diverged, even if its loss stayed finite.
    diverged = not curve[-1][1] <= math.log(model.shape.vocab) + 1e-3
    return Trained(model, len(losses) * batch, [point for point in curve if math.isfinite(point[1])], diverged)


def _train_stack(runs: Sequence[Run], shape: Shape, recipe: Recipe, hardware: Hardware) -> list[Trained]:
    tokens, done, seeds = runs[0].feed.tokens, runs[0].done, [run.seed for run in runs]
    batch = recipe.batch(shape, tokens)
    steps, rest = divmod(tokens, batch)
    if rest:
        raise ValueError(f"{tokens} tokens are not a whole number of batches of {batch}")
    stack = Stack(shape, recipe, seeds, hardware, hardware.compiles(len(runs) * tokens))
    losses = torch.zeros(len(runs), steps, device=hardware.kind)

    def views(member: int) -> list[Tensor]:
        return [losses[member, :done], *stack.state(member)]

    def snapshot(member: int) -> Snapshot:
        own, *state = (tensor.to("cpu", copy=True) for tensor in views(member))
        return {"state": state, "losses": own}

    for member, run in enumerate(runs):
        if run.start:
            for view, saved in zip(views(member), [run.start["losses"], *run.start["state"]], strict=True):
                view.copy_(saved)

    forks = [run.feed.last_phase_start // batch for run in runs]
    block, saved_at = max(1, hardware.block_tokens // batch // len(runs)), time.monotonic()
    while done < steps:
        count = min(done + block, steps, *(fork for fork in forks if fork > done)) - done
        text = np.stack([run.feed.read(done * batch, count * batch).reshape(count, batch) for run in runs], axis=1)
        # The host has read this block while the device worked on the last one, and now waits for it.
        if done and not losses[:, done - 1].isfinite().any():
            break
        masks = [[seed * 1_000_003 + step for seed in seeds] for step in range(done, done + count)]
        for posed in make_batches(text, shape, recipe, masks, hardware.kind):
            losses[:, done] = stack.step(posed, recipe.schedule((done + 0.5) / steps), done)
            done += 1
        if due := time.monotonic() - saved_at > CHECKPOINT_SECONDS:
            saved_at = time.monotonic()
        for member, run in enumerate(runs):
            if run.trunk and done == forks[member]:
                run.trunk(snapshot(member))
            if run.checkpoint and due:
                run.checkpoint(snapshot(member))
    return [_trained(stack.model(member), losses[member, :done], batch) for member in range(len(runs))]


def train(runs: Sequence[Run], shape: Shape, recipe: Recipe, hardware: Hardware) -> list[Trained]:
    """Train each run on all of its feed, a whole number of batches. Runs with the same steps to go share a stack."""
    stacks: dict[tuple[int, int], list[int]] = {}
    for index, run in enumerate(runs):
        stacks.setdefault((run.done, run.feed.tokens), []).append(index)
    trained: dict[int, Trained] = {}
    for indices in stacks.values():
        trained.update(zip(indices, _train_stack([runs[i] for i in indices], shape, recipe, hardware), strict=True))
    return [trained[index] for index in range(len(runs))]
