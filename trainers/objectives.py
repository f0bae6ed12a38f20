"""What a model is asked to predict: the next token, or masked ones."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from keepline.trainers.recipe import Recipe
from keepline.trainers.shapes import Shape

MASKED_SHARE = 0.25  # cited: Geiping and Goldstein 2023


class Batch(NamedTuple):
    """`targets[..., j]` is to be predicted at `positions[..., j]` of its window, or at j if there are no positions.

    The last two dimensions count windows and tokens. One before them counts the models of a stack.
    """

    inputs: Tensor
    targets: Tensor
    positions: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(*map(change, self.tensors))

    def parts(self, windows: int) -> list["Batch"]:
        return [Batch(*part) for part in zip(*(tensor.split(windows, dim=-2) for tensor in self.tensors), strict=True)]

    def select(self, hidden: Tensor) -> Tensor:
        """The hidden states that are scored, one row for each target."""
        if self.positions is not None:
            hidden = hidden.take_along_dim(self.positions[..., None], dim=-2)
        return hidden.flatten(-3, -2)


def next_token(tokens: Tensor, shape: Shape, context: int) -> Batch:
    """Every token is a target once: each window starts from the last token of the one before."""
    inputs = torch.nn.functional.pad(tokens[..., :-1], (1, 0), value=shape.end_token)
    return Batch(inputs, tokens).map(lambda tensor: tensor.reshape(*tensor.shape[:-1], -1, context))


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


def make_batches(
    text: np.ndarray, shape: Shape, recipe: Recipe, seeds: Sequence[Sequence[int]], device: str
) -> list[Batch]:
    """A batch on `device` for each step. `text` and the `seeds` of the masks are by step and then by model."""
    tokens, context = torch.from_numpy(text.astype(np.int32)), recipe.context(shape)
    if recipe.objective == "causal":
        block = next_token(tokens.to(device).long(), shape, context)
    else:
        rows = zip(tokens.flatten(0, 1).long(), np.ravel(seeds).tolist(), strict=True)
        fields = zip(*(masked(row, shape, context, seed).tensors for row, seed in rows), strict=True)
        block = Batch(*map(torch.stack, fields)).map(lambda one: one.view(*text.shape[:2], *one.shape[1:]).to(device))
    return [block.map(itemgetter(step)) for step in range(len(text))]
