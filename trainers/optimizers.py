"""Muon for the hidden matrices and AdamW for the rest, or AdamW for everything."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from keepline.trainers.model import Transformer
from keepline.trainers.recipe import Recipe

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # cited: Jordan et al. 2024
MOMENTUM = 0.95
BETAS = (0.9, 0.95)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each matrix in a stack towards one."""
    a, b, c = NEWTON_SCHULZ
    tall = matrices.size(-2) > matrices.size(-1)
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp_min(1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """The update of `torch.optim.Muon`, with matrices of one shape stacked and the precision left open.

    torch's own works a matrix at a time and always in bf16, which many CPUs emulate slowly.
    """

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        by_shape = defaultdict(list)
        for param in params:
            by_shape[param.shape].append(param)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            params = group["params"]
            grads = torch.stack([param.grad for param in params])
            state = self.state[params[0]]
            if not state:
                state["momentum"] = torch.zeros_like(grads)
            state["momentum"].lerp_(grads, 1 - MOMENTUM)
            updates = orthogonalise(grads.lerp_(state["momentum"], MOMENTUM).to(self.dtype))
            rows, columns = params[0].shape
            for param, update in zip(params, updates, strict=True):
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.add_(update, alpha=-group["lr"] * max(1, rows / columns) ** 0.5)


def build_optimizers(model: Transformer, recipe: Recipe, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    """Weight decay applies to the hidden matrices only."""
    rate = recipe.rate(model.shape)
    hidden = list(model.blocks.parameters())
    if recipe.optimizer == "adamw":
        groups: list[dict[str, Any]] = [
            {"params": hidden, "weight_decay": recipe.weight_decay},
            # Embeddings start at unit scale here, 50 times the usual 0.02, so their steps are scaled alike.
            {"params": [model.embed.weight], "lr": 50 * rate},
            {"params": [model.head.weight]},
        ]
        return [torch.optim.AdamW(groups, lr=rate, betas=BETAS, weight_decay=0, fused=True)]
    groups = [
        {"params": [model.embed.weight], "lr": 15 * rate},
        {"params": [model.head.weight], "lr": 32 * rate / model.shape.width},
    ]
    return [
        Muon(hidden, rate, recipe.weight_decay, dtype),
        torch.optim.AdamW(groups, betas=BETAS, weight_decay=0, fused=True),
    ]
