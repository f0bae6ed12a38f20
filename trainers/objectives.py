"""What a model is asked to predict: the next token, or masked ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from keepline.trainers.shapes import Shape

MASKED_SHARE = 0.25  # cited: Geiping and Goldstein 2023


class Batch(NamedTuple):
    """`targets[i, j]` is to be predicted at `positions[i, j]` of `inputs[i]`, or at j if there are no positions."""

    inputs: Tensor
    targets: Tensor
    positions: Tensor | None

    def select(self, hidden: Tensor) -> Tensor:
        """The hidden states that are scored, one row for each target."""
        if self.positions is not None:
            hidden = hidden.take_along_dim(self.positions[..., None], dim=1)
        return hidden.flatten(0, 1)


def next_token(tokens: Tensor, shape: Shape, context: int) -> Batch:
    """Every token is a target once: each window starts from the last token of the one before."""
    inputs = torch.cat([tokens.new_tensor([shape.end_token]), tokens[:-1]])
    return Batch(inputs.view(-1, context), tokens.view(-1, context), None)


def masked(tokens: Tensor, shape: Shape, context: int, seed: int) -> Batch:
    """BERT's corruption: of the chosen positions 80% are masked, 10% replaced and 10% left."""
    windows = tokens.view(-1, context)
    generator = torch.Generator().manual_seed(seed)
    positions = torch.rand(windows.shape, generator=generator).argsort(dim=1)[:, : round(context * MASKED_SHARE)]
    targets = windows.gather(1, positions)
    fate = torch.rand(targets.shape, generator=generator)
    replaced = torch.randint(shape.mask_token, targets.shape, generator=generator)
    shown = torch.where(fate < 0.8, shape.mask_token, torch.where(fate < 0.9, replaced, targets))
    return Batch(windows.scatter(1, positions, shown), targets, positions)


def make_batch(tokens: Tensor, shape: Shape, context: int, causal: bool, seed: int) -> Batch:
    return next_token(tokens, shape, context) if causal else masked(tokens, shape, context, seed)


def split(batch: Batch, rows: int, device: torch.device) -> list[Batch]:
    """`batch` on `device`, in parts of at most `rows` windows."""
    inputs, targets = batch.inputs.to(device).split(rows), batch.targets.to(device).split(rows)
    positions = [None] * len(inputs) if batch.positions is None else batch.positions.to(device).split(rows)
    return [Batch(*part) for part in zip(inputs, targets, positions, strict=True)]
