"""keepline: choose a pretraining filter's threshold for your compute budget, by measurement.

`plan`, `run`, `resubmit`, `backtest`, `export`, `budget_map`, `fit`, `init`, `demo`, `doctor` and `ui` mirror
the commands.
"""

from keepline.api import (
    backtest,
    budget_map,
    datatrove_filter,
    demo,
    doctor,
    export,
    fit,
    init,
    plan,
    resubmit,
    run,
    ui,
)
from keepline.errors import InputError, TrialsFailed, TrialsPending

__all__ = [
    "InputError",
    "TrialsFailed",
    "TrialsPending",
    "backtest",
    "budget_map",
    "datatrove_filter",
    "demo",
    "doctor",
    "export",
    "fit",
    "init",
    "plan",
    "resubmit",
    "run",
    "ui",
]
