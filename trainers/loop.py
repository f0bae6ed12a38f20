"""The training loop. On one CPU, the same feed, recipe and seed give the same model."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from keepline.files import atomic_file, readable
from keepline.trainers import objectives
from keepline.trainers.hardware import COMPILE_FROM_TOKENS, Hardware
from keepline.trainers.head_loss import head_gradients
from keepline.trainers.model import Transformer
from keepline.trainers.optimizers import build_optimizers
from keepline.trainers.recipe import Recipe, schedule
from keepline.trainers.shapes import Shape
from keepline.trainers.stream import Feed

CURVE_POINTS = 40
CHECKPOINT_SECONDS = 120.0

Forward = Callable[[Transformer, Tensor], Tensor]


@dataclass(frozen=True)
class Trained:
    """`curve` holds (tokens so far, mean training loss in nats since the point before)."""

    model: Transformer
    tokens: int
    curve: list[tuple[int, float]]
    diverged: bool


def build_model(shape: Shape, recipe: Recipe, seed: int) -> Transformer:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Transformer(shape, recipe.context(shape), causal=recipe.objective == "causal")


def _forward(model: Transformer, inputs: Tensor) -> Tensor:
    return model.forward(inputs)


def _choose_forward(hardware: Hardware, tokens: int) -> Forward:
    """Compiled code is cached by shape on `_forward`, so a worker's later trials reuse it."""
    if hardware.can_compile and tokens >= COMPILE_FROM_TOKENS:
        torch._dynamo.config.recompile_limit = 64
        torch._dynamo.config.suppress_errors = True  # a compiler without Python's headers means eager, not failure
        return torch.compile(_forward, dynamic=False)
    return _forward


def _backward(model: Transformer, forward: Forward, posed: objectives.Batch, hardware: Hardware) -> Tensor:
    """Leave the gradient of the mean loss on the model, and return that loss."""
    count = posed.targets.numel()
    head = model.head.weight.detach().to(hardware.dtype)
    loss = torch.zeros((), device=hardware.device)
    head_gradient = torch.zeros_like(model.head.weight)
    for part in objectives.split(posed, max(1, hardware.micro_tokens // model.context), hardware.device):
        with hardware.autocast():
            hidden = part.select(forward(model, part.inputs)).to(hardware.dtype)
        part_loss, for_hidden, for_head = head_gradients(hidden.detach(), head, part.targets.flatten())
        hidden.backward(for_hidden / count)
        head_gradient += for_head
        loss += part_loss
    model.head.weight.grad = head_gradient / count
    return loss / count


def train(
    feed: Feed,
    shape: Shape,
    recipe: Recipe,
    seed: int,
    hardware: Hardware,
    checkpoint: Path | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
) -> Trained:
    """Train on all of `feed`, which holds a whole number of batches, continuing from `checkpoint` if it exists."""
    batch = recipe.batch(shape, feed.tokens)
    steps, rest = divmod(feed.tokens, batch)
    if rest:
        raise ValueError(f"{feed.tokens} tokens are not a whole number of batches of {batch}")
    model = build_model(shape, recipe, seed).to(hardware.device)
    optimizers = build_optimizers(model, recipe, hardware.dtype)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    peaks = [group["lr"] for group in groups]
    losses = torch.zeros(steps, device=hardware.device)
    done = 0
    if checkpoint and checkpoint.exists():
        state = torch.load(readable(checkpoint), weights_only=True, map_location=hardware.device)
        model.load_state_dict(state["model"])
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        losses, done = state["losses"], state["done"]

    forward = _choose_forward(hardware, feed.tokens)
    saved_at = time.monotonic()
    while done < steps:
        tokens = torch.from_numpy(feed.read(done * batch, batch).astype(np.int64))
        posed = objectives.make_batch(tokens, shape, model.context, model.causal, seed * 1_000_003 + done)
        losses[done] = _backward(model, forward, posed, hardware)
        for group, peak in zip(groups, peaks, strict=True):
            group["lr"] = peak * schedule((done + 0.5) / steps)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        done += 1
        if done % 50 == 0 and not losses[done - 1].isfinite():
            break
        if checkpoint and time.monotonic() - saved_at > checkpoint_seconds:
            states = [optimizer.state_dict() for optimizer in optimizers]
            with atomic_file(checkpoint) as file:
                torch.save({"model": model.state_dict(), "optimizers": states, "losses": losses, "done": done}, file)
            saved_at = time.monotonic()

    stretches = np.array_split(np.arange(done), min(CURVE_POINTS, done))
    history = losses.cpu().numpy()
    curve = [(int(stretch[-1] + 1) * batch, float(history[stretch].mean())) for stretch in stretches]
    # A model that ends worse than a uniform guess has diverged, even if its loss stayed finite.
    diverged = not curve[-1][1] <= math.log(shape.vocab) + 1e-3
    return Trained(model, done * batch, [point for point in curve if math.isfinite(point[1])], diverged)
