"""Trials are reused for as long as TRAINER_VERSION stays, so the trainer's arithmetic has to stay with it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from keepline.trainers import hardware, loop
from keepline.trainers.recipe import TRAINER_VERSION, Recipe
from keepline.trainers.shapes import Shape
from keepline.trainers.stream import Feed, StagedText, Stream

CURVES = json.loads(Path(__file__).with_name("loss_curves.json").read_text())


def curve(objective, optimizer):
    lengths, keys = np.full(20, 500), np.arange(20, dtype=np.uint64)
    tokens = (np.arange(10_000) ** 2 // 7 % 61).astype(np.uint16)
    feed = Feed([(Stream(StagedText(tokens, np.cumsum(lengths) - 500, lengths, keys, keys), 8000, 256, 0), 10_240)])
    recipe = Recipe(objective, optimizer, weight_decay=0.1, batch_tokens=512)
    machine = hardware.Hardware(torch.device("cpu"), torch.float32, can_compile=False)
    return [loss for _, loss in loop.train(feed, Shape(32, 2, 64), recipe, 0, machine).curve]


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("objective", ["causal", "mlm"])
def test_the_loss_curve_is_that_of_this_trainer_version(objective, optimizer):
    found, stored = curve(objective, optimizer), CURVES.get(str(TRAINER_VERSION), {}).get(f"{objective} {optimizer}")
    assert found == pytest.approx(stored, abs=5e-4), "raise TRAINER_VERSION, and add the new curves under that number"
