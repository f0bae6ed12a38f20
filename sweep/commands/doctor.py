"""`keepline doctor`: whether this install and this device can be trusted, and how fast they are."""

import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata

from keepline.devices import DRIVERS, Device, usable
from keepline.errors import log

# Those with compiled code, or that only some commands load.
MODULES = ("torch", "pyarrow", "tokenizers", "gigatoken", "tokie", "rensa", "isal", "vl_convert", "ray.tune", "mlflow")


@dataclass(frozen=True)
class Finding:
    name: str
    passed: bool
    found: str


@dataclass(frozen=True)
class Checkup:
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        return all(finding.passed for finding in self.findings)


def _libraries() -> Finding:
    """Each is loaded in another process, where one that crashes takes nothing with it."""
    script = "".join(f"print('{name}', flush=True); import {name}\n" for name in MODULES)
    quiet = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, env=quiet)
    if done.returncode:
        last = [*done.stderr.splitlines()[-1:], f"status {done.returncode}"][0]
        return Finding("libraries", False, f"{done.stdout.split()[-1]} does not load ({last}); install it again")
    return Finding("libraries", True, ", ".join(f"{name} {metadata.version(name)}" for name in ("keepline", "torch")))


def _device(device: Device) -> Finding:
    if device.is_cpu and any(map(os.path.exists, DRIVERS)):
        return Finding("device", False, "there is a GPU driver, but torch cannot use it; install a torch that suits it")
    return Finding("device", True, "the CPU; no GPU was found" if device.is_cpu else f"{device.count} {device.name}")


def _findings() -> Iterator[Finding]:
    yield (libraries := _libraries())
    if libraries.passed:
        from keepline.trainers import checkup

        yield _device(usable())
        log.info("Training for up to a minute")
        yield from (Finding(*finding) for finding in checkup.examine(usable()))


def check_up() -> Checkup:
    return Checkup(list(_findings()))
