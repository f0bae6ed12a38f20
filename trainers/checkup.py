"""Checks that need no corpus: whether a device trains as the reference did, and how fast."""

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from keepline.devices import Device
from keepline.trainers.hardware import Hardware, detect
from keepline.trainers.loop import Run, train
from keepline.trainers.objectives import make_batches
from keepline.trainers.recipe import TRAINER_VERSION, Recipe
from keepline.trainers.shapes import Shape, nearest_shape
from keepline.trainers.stack import STEPS_BEFORE_RECORDING, Stack
from keepline.trainers.stream import Feed, StagedText, Stream

# Chosen: ten times the rounding that a CPU shows. A wrong kernel is off by far more.
CURVE_TOLERANCE = {torch.float32: 5e-4, torch.bfloat16: 0.01}
# Cited from the makers' data sheets: dense bf16 FLOPs a second. The first name that a card's holds is taken.
PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
    "MI300X": 1307e12,
}


def _staged(tokens: np.ndarray, length: int) -> StagedText:
    keys = np.arange(len(tokens) // length, dtype=np.uint64)
    return StagedText(tokens, np.arange(len(keys)) * length, np.full(len(keys), length), keys, keys)


def made_up_feed(shape: Shape, tokens: int, seed: int = 0) -> Feed:
    """Tokens about as uneven as real text's, half of which follow from the one before."""
    generator, unique = np.random.default_rng(seed), 2**21
    drawn = (shape.mask_token ** generator.random(unique)).astype(np.int64) - 1
    follows = np.repeat(generator.random(unique // 2) < 0.9, 2) & (np.arange(unique) % 2 == 1)
    text = np.where(follows, np.roll(drawn, 1) * 7 % shape.mask_token, drawn).astype(np.uint32)
    return Feed([(Stream(_staged(text, 1024), unique, 4 * Recipe().context(shape), seed), tokens)])


def curve_errors(hardware: Hardware) -> dict[str, float]:
    """For each objective and optimiser, the largest distance in nats from the loss curve that is stored for it."""
    stored = json.loads(Path(__file__).with_name("loss_curves.json").read_text())[str(TRAINER_VERSION)]
    text = _staged((np.arange(10_000) ** 2 // 7 % 61).astype(np.uint16), 500)
    errors = {}
    for name, losses in stored.items():
        recipe = replace(Recipe(*name.split()), weight_decay=0.1, batch_tokens=512)
        run = Run(Feed([(Stream(text, 8000, 256, 0), 10_240)]), 0)
        found = [loss for _, loss in train([run], Shape(32, 2, 64), recipe, hardware)[0].curve]
        errors[name] = float(np.abs(np.subtract(found, losses)).max()) if len(found) == len(losses) else np.inf
    return errors


def flops_per_token(shape: Shape, recipe: Recipe) -> float:
    """Counted as MFU is in Chowdhery et al. 2022: the matrix products and attention, without the embedding lookup."""
    return 6 * (shape.params - shape.vocab * shape.width) + 12 * shape.layers * shape.width * recipe.context(shape)


def peak_flops(hardware: Hardware) -> float | None:
    return next((peak for name, peak in PEAK_FLOPS.items() if name in hardware.device.name), None)


def tokens_per_second(
    shape: Shape, recipe: Recipe, tokens: int, models: int, hardware: Hardware, seconds: float = 1.0
) -> float:
    """The pace of a stack of `models` in runs of `tokens`, once it has started."""
    batch = recipe.batch(shape, tokens)
    stack = Stack(shape, recipe, range(models), hardware, hardware.compiles(models * tokens))
    text = made_up_feed(shape, models * batch).read(0, models * batch).reshape(1, models, batch)
    (posed,) = make_batches(text, shape, recipe, [range(models)], hardware.kind)

    def timed(steps: int) -> float:
        started = time.perf_counter()
        torch.stack([stack.step(posed, 0.01, step) for step in range(steps)]).cpu()
        return (time.perf_counter() - started) / steps

    timed(STEPS_BEFORE_RECORDING + 1)
    return models * batch / timed(max(2, round(seconds / timed(2))))


def examine(device: Device) -> Iterator[tuple[str, bool, str]]:
    """Each check's name, whether it passed, and what it found."""
    hardware = detect(device)
    for machine in dict.fromkeys([replace(hardware, dtype=torch.float32), hardware]):
        error = max(curve_errors(machine).values())
        name = f"training in {machine.label.split()[-1]}"
        yield name, error <= CURVE_TOLERANCE[machine.dtype], f"within {error:.1g} nats of the stored loss curves"
    # The largest proxy of a default sweep on a CPU, and a model that fills a GPU.
    shape = nearest_shape(124e6 if device.kind == "cuda" else 115e3)
    pace = tokens_per_second(shape, Recipe(), 20 * shape.params, 1, hardware, 2)
    flops, peak = pace * flops_per_token(shape, Recipe()), peak_flops(hardware)
    used = (
        f"{flops / peak:.0%} of the card's peak (MFU)"
        if peak
        else f"{flops / _product_flops(hardware):.0%} of a large matrix product's"
    )
    yield (
        "speed",
        True,
        f"{pace:,.0f} tokens a second at {shape.params:,} parameters: {flops:.2g} FLOPs a second, {used}",
    )


def _product_flops(hardware: Hardware) -> float:
    """It stands in for the peak of a device whose data sheet is not known."""
    size = 1024 if hardware.device.is_cpu else 8192
    matrix, seconds = torch.randn(size, size, device=hardware.kind, dtype=hardware.dtype), []
    for _ in range(5):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
