"""The one place that decides what torch computes on: CUDA, ROCm, Apple's MPS or the CPU."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache

# Without one of these, and off a Mac, there is no accelerator, and importing torch to ask would only cost seconds.
DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")


@dataclass(frozen=True)
class Device:
    """`kind` is torch's word, which is `cuda` for ROCm too. `memory` is in bytes, and known only for that kind."""

    kind: str = "cpu"
    name: str = "cpu"
    count: int = 1
    memory: int = 0

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"


@cache
def usable() -> Device:
    """Tried by computing on it: under too old a driver, torch sees a GPU that it cannot use."""
    import torch

    for kind in ("cuda", "mps"):
        with suppress(RuntimeError, AssertionError):
            torch.ones(8, device=kind).sum().item()
            if kind == "mps":
                return Device(kind, "Apple GPU")
            card = torch.cuda.get_device_properties()
            return Device(kind, card.name, torch.cuda.device_count(), card.total_memory)
    return Device()


@cache
def probe() -> Device:
    """What `usable` finds in another process, so that this one holds none of a GPU's memory."""
    if sys.platform != "darwin" and not any(map(os.path.exists, DRIVERS)):
        return Device()
    asked = subprocess.run([sys.executable, "-m", __name__], capture_output=True)
    return Device() if asked.returncode else Device(**json.loads(asked.stdout.splitlines()[-1]))


if __name__ == "__main__":
    sys.stdout.write(json.dumps(asdict(usable())))
