"""What a finished sweep leaves in its study, as typed values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from keepline.errors import InputError
from keepline.rules import Rule
from keepline.sweep.forecasting.budget_map import BudgetMap
from keepline.sweep.forecasting.decision import EvalSummary, Gain
from keepline.sweep.forecasting.trajectory import Trajectory
from keepline.sweep.method.arms import Arm
from keepline.sweep.method.ladder import Rung
from keepline.sweep.method.sampling import SamplingPlan
from keepline.sweep.method.trials import DECIDING_ROLES, Trial
from keepline.sweep.study.basis import DECISION, MAP, SEARCH, Basis


@dataclass(frozen=True)
class Origin:
    """What it takes to reproduce a result: the config as YAML, and the libraries' versions."""

    config: str
    versions: Mapping[str, str]


@dataclass(frozen=True)
class RaceRun:
    """One of the trials that were compared, as the report draws it. Without `params`, it has the decision's size."""

    arm: str
    seed: int
    score: float
    curve: Sequence[Sequence[float]]
    unique_tokens: int
    params: int = 0


@dataclass(frozen=True)
class SweepRecord:
    """`keys` name the trials' folders. `removed` are the evaluation sets whose overlap they were trained without."""

    basis: Basis
    evaluations: Sequence[str]
    removed: Sequence[str]
    trials: Sequence[Trial]
    keys: Sequence[str]
    race: Sequence[RaceRun]
    origin: Origin

    @property
    def arms(self) -> list[Arm]:
        return list({trial.arm.id: trial.arm for trial in self.trials if trial.role in DECIDING_ROLES}.values())


@dataclass(frozen=True)
class ArmRecord:
    id: str
    score: float
    low: float | None
    high: float | None
    params: int
    relative_gain: Gain | None = None


@dataclass(frozen=True)
class DecisionRecord:
    """The part of decision.json that is read back. One from study format 1 has no forecast, and so no `gain`."""

    id: str
    rule: Rule
    share: float
    epochs: float
    verdict: str
    gain: Gain | None
    reference: str
    unit: str
    arms: Sequence[ArmRecord]
    rung: Rung
    is_real: bool
    evaluations: Sequence[EvalSummary]
    doubts: Sequence[str]
    summary: Sequence[str]
    regret_bound: float | None = None
    tolerance: float | None = None
    safe_shares: tuple[float, float] | None = None
    trajectory: Trajectory | None = None
    plan: SamplingPlan = field(default_factory=SamplingPlan)


def decision_record(stored: Mapping[str, Any]) -> DecisionRecord:
    return TypeAdapter(DecisionRecord).validate_python(stored)


@dataclass(frozen=True)
class Answers:
    """A study's last sweep and what came of it. Each is handed out only while it holds for `now`."""

    now: Basis
    last_sweep: SweepRecord | None = None
    last_decision: DecisionRecord | None = None
    last_map: BudgetMap | None = None

    def change(self, parts: Sequence[str]) -> str | None:
        """In words, which of `parts` has changed since the last sweep."""
        return self.now.change_from(self.last_sweep.basis, parts) if self.last_sweep else None

    def require(self, parts: Sequence[str], otherwise: str = "") -> None:
        if change := self.change(parts):
            mend = f"give the settings that `run` had, or run it again{otherwise}"
            raise InputError(f"the study's answer is for another {change}; {mend}")

    def _held(self, value: Any, parts: Sequence[str]) -> Any:
        return value if self.last_sweep and not self.change(parts) else None

    @property
    def decision(self) -> DecisionRecord | None:
        return self._held(self.last_decision, DECISION)

    @property
    def budget_map(self) -> BudgetMap | None:
        return self._held(self.last_map, MAP)

    @property
    def sweep(self) -> SweepRecord | None:
        """The last sweep, if a search would ask for its trials again, whatever it was judged on."""
        return self._held(self.last_sweep, SEARCH)

    @property
    def arms(self) -> list[Arm]:
        """Those that the decision was made among."""
        return self.last_sweep.arms if self.last_sweep and self.decision else []
