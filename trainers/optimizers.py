"""Muon for the hidden matrices and AdamW for the rest, or AdamW for everything.

Each tensor's first dimension counts the models of a stack. The rate is a tensor on the device and all state exists
from the start, so that a step can be recorded as a CUDA graph and one model's state can be taken out or put back.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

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


class Muon:
    """The update of `torch.optim.Muon` for matrices of one shape, all at once and with the precision left open.

    torch's own works a matrix at a time and always in bf16, which many CPUs emulate slowly.
    """

    def __init__(self, params: Sequence[Tensor], peak: float, weight_decay: float, dtype: torch.dtype) -> None:
        self._params, self._peak, self._weight_decay, self._dtype = params, peak, weight_decay, dtype
        self._weights = torch.stack([param.detach() for param in params])
        for param, view in zip(params, self._weights, strict=True):
            param.data = view
        self._momentum = torch.zeros_like(self._weights)
        self.state = [self._momentum.transpose(0, 1)]

    def step(self, share: Tensor, done: Tensor) -> None:
        grads = torch.stack([param.grad for param in self._params if param.grad is not None])
        self._momentum.lerp_(grads, 1 - MOMENTUM)
        update = orthogonalise(grads.lerp_(self._momentum, MOMENTUM).to(self._dtype).flatten(0, 1))
        if self._weight_decay:
            self._weights.mul_(1 - share * (self._peak * self._weight_decay))
        rows, columns = grads.shape[-2:]
        self._weights.flatten(0, 1).addcmul_(update, share, value=-self._peak * max(1, rows / columns) ** 0.5)


class AdamW:
    def __init__(self, params: Sequence[Tensor], peak: float, weight_decay: float = 0.0) -> None:
        self._params, self._peak, self._weight_decay = list(params), peak, weight_decay
        self._means, self._squares = (list(map(torch.zeros_like, params)) for _ in range(2))
        self.state = [*self._means, *self._squares]

    def step(self, share: Tensor, done: Tensor) -> None:
        grads = [param.grad for param in self._params if param.grad is not None]
        adamw(
            *(self._params, grads, self._means, self._squares, [], [done.clone() for _ in grads]),
            fused=True,
            lr=share * self._peak,
            beta1=BETAS[0],
            beta2=BETAS[1],
            weight_decay=self._weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


def build_optimizers(model: Transformer, recipe: Recipe, dtype: torch.dtype) -> list[Muon | AdamW]:
    """A step takes the `share` of the peak rate, and the steps `done` before. Only hidden matrices decay."""
    rate, hidden = recipe.rate(model.shape), list(model.blocks.parameters())
    embed, head = [model.embed.weight], [model.head.weight]
    if recipe.optimizer == "adamw":
        # Embeddings start at unit scale here, 50 times the usual 0.02, so their steps are scaled alike.
        return [AdamW(hidden, rate, recipe.weight_decay), AdamW(embed, 50 * rate), AdamW(head, rate)]
    sizes = dict.fromkeys(param.shape for param in hidden)
    muons = [Muon([one for one in hidden if one.shape == size], rate, recipe.weight_decay, dtype) for size in sizes]
    return [*muons, AdamW(embed, 15 * rate), AdamW(head, 32 * rate / model.shape.width)]
