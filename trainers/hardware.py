"""How a trial uses its device: the precision, the size of a forward pass, and whether to compile."""

import os
import shutil
from dataclasses import dataclass

import torch

from keepline.devices import Device, usable
from keepline.trainers.shapes import Shape

# Measured on a CPU, and chosen for a GPU: below so many tokens in a stack, compiling takes longer than it saves.
COMPILE_FROM_TOKENS = {"cpu": 1_000_000, "cuda": 200_000_000}
# Measured in bf16, uncompiled: the bytes that the backward pass keeps for a token, a layer and a unit of width.
ACTIVATION_BYTES = 50


@dataclass(frozen=True)
class Hardware:
    device: Device
    dtype: torch.dtype
    can_compile: bool

    @property
    def kind(self) -> str:
        return self.device.kind

    @property
    def label(self) -> str:
        return f"{self.device.name} {str(self.dtype).removeprefix('torch.')}"

    def micro_tokens(self, shape: Shape) -> int:
        """Tokens in one forward pass; a larger batch accumulates gradients. A GPU's take up to half of its memory."""
        fitting = self.device.memory // 2 // (ACTIVATION_BYTES * shape.layers * shape.width)
        return min(2**18, 1 << max(2048, fitting).bit_length() - 1)

    @property
    def scored_tokens(self) -> int:
        """Tokens in one forward pass of an evaluation."""
        return 2048 if self.device.is_cpu else 16_384

    @property
    def block_tokens(self) -> int:
        """Tokens that are sent to the device at once. The host waits for the device only between two blocks."""
        return 2**16 if self.device.is_cpu else 2**22

    def compiles(self, tokens: int) -> bool:
        return self.can_compile and tokens >= COMPILE_FROM_TOKENS[self.kind]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.kind, torch.bfloat16, enabled=self.dtype == torch.bfloat16, cache_enabled=False)


def detect(device: Device | None = None) -> Hardware:
    device = device or usable()
    if device.is_cpu:
        bf16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    else:
        bf16 = device.kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    can_compile = device.kind in COMPILE_FROM_TOKENS and shutil.which(os.environ.get("CXX", "g++")) is not None
    return Hardware(device, torch.bfloat16 if bf16 else torch.float32, can_compile)
