"""Cross-entropy through the output layer, a few rows at a time.

The logits of a whole batch are by far the largest tensor of a small model. Taking each chunk's
gradient while its logits are still in cache saves a quarter of a step on a CPU, and memory on a GPU.
"""

import torch
from torch import Tensor

CHUNK_LOGITS = {"cpu": 2**18, "cuda": 2**28}


@torch.no_grad()
def head_gradients(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss of `hidden @ weight.T` against `targets`, and its gradients for `hidden` and `weight`."""
    rows = max(128, CHUNK_LOGITS[hidden.device.type] // len(weight))
    for_hidden = torch.empty_like(hidden)
    for_weight = torch.zeros_like(weight, dtype=torch.float32)
    right = torch.empty(len(hidden), 1, device=hidden.device)
    for start in range(0, len(hidden), rows):
        part = slice(start, start + rows)
        wanted = targets[part, None]
        error = torch.softmax(hidden[part] @ weight.T, dim=-1, dtype=torch.float32)
        right[part] = error.gather(1, wanted)
        error = error.scatter_(1, wanted, right[part] - 1).to(hidden.dtype)
        torch.mm(error, weight, out=for_hidden[part])
        for_weight += error.T @ hidden[part]
    return -right.clamp_min(1e-30).log().sum(), for_hidden, for_weight
