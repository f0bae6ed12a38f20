"""What a sweep may spend, from `sweep.flops`, `sweep.hours` or the device, and the proxies that it buys."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from keepline.devices import Device
from keepline.errors import InputError, log
from keepline.files import digest
from keepline.filtering.workspace import Workspace
from keepline.sweep.config.settings import Config
from keepline.sweep.method.ladder import DEFAULT_FLOPS, Ladder, Rung
from keepline.sweep.method.pace import START_SECONDS, Pace
from keepline.trainers.recipe import Recipe


class Machine(Protocol):
    """Where trials will train."""

    @property
    def device(self) -> Device: ...

    @property
    def trial_workers(self) -> int: ...

    def measure(self, rung: Rung, recipe: Recipe) -> float:
        """The FLOPs a second of all workers together, from a few seconds of training."""


def _measured(config: Config, workspace: Workspace, machine: Machine, rung: Rung) -> Pace:
    """It is kept with the study, so that a resumed sweep has the same allowance."""
    recipe, device, workers = config.trainer.recipe, machine.device, machine.trial_workers

    def measure() -> float:
        log.info("Timing a test model of %s parameters on %s", f"{rung.params:,}", device.name)
        return machine.measure(rung, recipe)

    key = digest("pace", device.name, workers, config.ray.cpus_per_trial, rung.params, recipe.identity)
    return Pace(device.kind, device.name, workers, workspace.cached(key, measure), True)


def paced_ladder(
    config: Config, workspace: Workspace, machine: Machine, ladder_for: Callable[[float], Ladder]
) -> tuple[Ladder, Pace]:
    """`ladder_for` takes the FLOPs to spend if `sweep.flops` does not say."""
    usual = partial(Pace.usual, machine.device.kind, machine.device.name, machine.trial_workers)
    ladder = ladder_for(DEFAULT_FLOPS[machine.device.kind])
    if not config.sweep.hours:
        return ladder, usual(ladder.top)
    if config.trainer.is_custom:
        raise InputError("sweep.hours times the built-in trainer; for a trainer of your own, give sweep.flops")
    if (seconds := 3600 * config.sweep.hours) < 2 * START_SECONDS:
        raise InputError(f"sweep.hours is too short to start a sweep; give it {2 * START_SECONDS / 3600:g} or more")
    # Larger models use a device better, so the size and the pace are settled in turn.
    for _ in range(3):
        ladder = ladder_for(usual(ladder.top).flops_in(seconds))
    for _ in range(3):
        pace, timed = _measured(config, workspace, machine, ladder.top), ladder.top.params
        if (ladder := ladder_for(pace.flops_in(seconds))).top.params == timed:
            break
    return ladder, pace
