"""Cross-entropy through the output layer, a few rows at a time.

The logits of a whole batch are by far the largest tensor of a small model. Taking each chunk's
gradient while its logits are still in cache saves a quarter of a step on a CPU, and memory on a GPU.
"""

from collections.abc import Callable

import torch
from torch import Tensor

CHUNK_LOGITS = {"cpu": 2**18, "mps": 2**24, "cuda": 2**29}

Errors = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def errors(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The probability of each target, and the gradient of the summed loss for `logits`."""
    predicted = torch.softmax(logits, dim=-1, dtype=torch.float32)
    right = predicted.gather(-1, targets)
    if torch.compiler.is_compiling():  # this form becomes one kernel, which never stores `predicted`
        is_target = torch.arange(logits.size(-1), device=logits.device) == targets
        return right, torch.where(is_target, predicted - 1, predicted).to(logits.dtype)
    return right, predicted.scatter_(-1, targets, right - 1).to(logits.dtype)


@torch.no_grad()
def head_gradients(
    hidden: Tensor, weight: Tensor, targets: Tensor, errors: Errors = errors
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss of `hidden @ weight.mT` against `targets`, and its gradients for `hidden` and `weight`.

    The first dimension of each counts the models of a stack.
    """
    fitting = CHUNK_LOGITS[hidden.device.type] // weight.shape[:2].numel()
    rows = 1 << max(128, fitting).bit_length() - 1
    for_weight = torch.zeros_like(weight, dtype=torch.float32)
    rights, for_hidden = [], []
    # A CPU's batched products are far slower than its plain ones, even for a batch of one.
    product = torch.matmul if len(weight) > 1 else lambda left, right: (left[0] @ right[0])[None]
    for part, wanted in zip(hidden.split(rows, dim=1), targets[..., None].split(rows, dim=1), strict=True):
        right, error = errors(product(part, weight.mT), wanted)
        rights.append(right)
        for_hidden.append(product(error, weight))
        for_weight += product(error.mT, part)
    return -torch.cat(rights, dim=1).clamp_min(1e-30).log().sum(dim=(1, 2)), torch.cat(for_hidden, dim=1), for_weight
