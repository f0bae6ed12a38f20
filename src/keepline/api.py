"""The Python API. A config is a YAML file's path or a mapping; an override is `dotted.key=value` or a mapping.

Imports wait until a function is called, which keeps `import keepline` and `keepline --help` quick.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keepline.errors import InputError
from keepline.prompt_log import progress_shown

if TYPE_CHECKING:
    import pandas as pd

    from keepline.filtering.datatrove_filter import KeeplineFilter
    from keepline.sweep.commands.backtest import Backtest
    from keepline.sweep.commands.doctor import Checkup
    from keepline.sweep.commands.export import Export
    from keepline.sweep.commands.fit import Fit
    from keepline.sweep.commands.init import InitResult
    from keepline.sweep.commands.outcome import Outcome
    from keepline.sweep.config.loading import Override, Source
    from keepline.sweep.forecasting.budget_map import BudgetMap
    from keepline.sweep.planning.plan import Plan

PathLike = str | os.PathLike[str]


def _command[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """At a prompt, progress is shown; and the result knows how to show itself."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        import keepline.display  # noqa: F401

        with progress_shown():
            return function(*arguments, **keywords)

    return call


@_command
def plan(config: Source, *overrides: Override) -> Plan:
    """Score the corpus, once, and work out each threshold's yield, epochs and effective data. Trains nothing."""
    from keepline.sweep.commands.plan import plan_study
    from keepline.sweep.commands.session import in_session

    return in_session(plan_study, config, overrides)


@_command
def run(config: Source, *overrides: Override) -> Outcome:
    """Plan, train the ablations, decide and report. Called again, it resumes."""
    from keepline.sweep.commands.run import run_study
    from keepline.sweep.commands.session import in_session

    return in_session(run_study, config, overrides)


@_command
def resubmit(config: Source, *overrides: Override, trials: Sequence[str]) -> None:
    """Run `trainer.submit` again for waiting trials whose jobs were lost. They are named as their folders are."""
    from keepline.sweep.commands.resubmit import resubmit_trials
    from keepline.sweep.commands.session import in_session

    in_session(lambda session: resubmit_trials(trials, session), config, overrides)


@_command
def backtest(config: Source, *overrides: Override) -> Backtest:
    """Run the study, then train every candidate at the full budget to see how good the pick was."""
    from keepline.sweep.commands.backtest import backtest_study
    from keepline.sweep.commands.session import in_session

    return in_session(backtest_study, config, overrides)


@_command
def export(config: Source, *overrides: Override) -> Export:
    """Write the corpus in tiers, at the study's decision or at `export.threshold`."""
    from keepline.sweep.commands.export import export_study
    from keepline.sweep.commands.session import in_session

    return in_session(export_study, config, overrides)


@_command
def datatrove_filter(
    config: Source, *overrides: Override, source: str = "", exclusion_writer: Any = None
) -> KeeplineFilter:
    """What `export` would keep, as a datatrove filter step. `source` names the source that the pipeline reads."""
    from keepline.sweep.commands.export import filter_step
    from keepline.sweep.commands.session import in_session

    return in_session(functools.partial(filter_step, source, exclusion_writer), config, overrides)


@_command
def budget_map(config: Source, *overrides: Override) -> BudgetMap:
    """A finished study's budget map; `.at(tokens).pick` is the best arm at any budget. Trains and writes nothing."""
    from keepline.sweep.commands.plan import stored_map
    from keepline.sweep.commands.session import in_session

    return in_session(stored_map, config, overrides)


@_command
def fit(runs: PathLike | pd.DataFrame, *overrides: Override) -> Fit:
    """Decide from runs made elsewhere: a CSV file, `mlflow:` and an experiment's name, or a data frame."""
    from keepline.sweep.commands.fit import fit_runs
    from keepline.sweep.config.loading import overridden, validated
    from keepline.sweep.config.runs import FitSettings

    return fit_runs(runs, validated(FitSettings, overridden({}, overrides), os.getcwd(), "fit"))


@_command
def init(
    path: PathLike | Mapping[str, PathLike], output: PathLike = "keepline.yaml", target: PathLike | None = None
) -> InitResult:
    """Look at a corpus, or at sources by name, and write a commented config.

    `target` is held-out text, or the name of a public set.
    """
    from keepline.sweep.commands.init import write_config

    paths = dict(path) if isinstance(path, Mapping) else {"": path}
    if not paths or not all(
        isinstance(one, str | os.PathLike) for one in (*paths.values(), "" if target is None else target)
    ):
        raise InputError("init writes a config that names files; give data in memory to `plan` as corpus or eval.NAME")
    return write_config(
        {name: os.fspath(one) for name, one in paths.items()}, Path(output), os.fspath(target) if target else None
    )


@_command
def demo(folder: PathLike = "keepline-demo", *overrides: Override) -> Outcome:
    """Run the main job on a small made corpus, in `folder`."""
    from keepline.sweep.commands.demo import write_demo

    return run(write_demo(Path(folder)), *overrides)


@_command
def ui(config: Source, *overrides: Override, port: int = 5000) -> None:
    """Serve the study's MLflow store on loopback until interrupted."""
    from keepline.sweep.commands.ui import serve
    from keepline.sweep.config.loading import load_config

    serve(load_config(config, overrides), port)


@_command
def doctor() -> Checkup:
    """Check the install and the device, and measure its speed."""
    from keepline.sweep.commands.doctor import check_up

    return check_up()
