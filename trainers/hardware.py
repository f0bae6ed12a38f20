"""What this machine offers a trial: a GPU, fast bf16, a compiler."""

import os
import shutil
from dataclasses import dataclass

import torch

# Measured: compiling takes about 35 s cold and 5 s from its cache, and saves a third of a CPU step.
COMPILE_FROM_TOKENS = 1_000_000


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    can_compile: bool

    @property
    def label(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"
        return f"{name} {str(self.dtype).removeprefix('torch.')}"

    @property
    def micro_tokens(self) -> int:
        """Tokens in one forward pass; a larger batch accumulates gradients."""
        return 16_384 if self.device.type == "cuda" else 2048

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, dtype=torch.bfloat16, enabled=self.dtype == torch.bfloat16)


def detect() -> Hardware:
    if torch.cuda.is_available():
        device, bf16 = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        features = torch.cpu.get_capabilities()
        device, bf16 = "cpu", any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    return Hardware(torch.device(device), torch.bfloat16 if bf16 else torch.float32, compiler is not None)
