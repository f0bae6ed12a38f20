"""The settings that say how a table of finished runs is read."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from keepline.quantities import Quantity, Share
from keepline.settings import Location, Settings, as_list, lowered
from keepline.sweep.method.budget import BudgetSettings
from keepline.sweep.method.ladder import TOLERANCE

Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: [str(name) for name in as_list(value)])]
Meaning = Literal["threshold", "yield", "arm", "params", "tokens", "unique_tokens", "seed", "family"]


class TableSettings(Settings):
    """`uri` is that of the MLflow store, when the table is an experiment."""

    metric: str = "loss"
    higher_is_better: bool | None = None
    pool_tokens: Quantity | None = None
    columns: dict[Annotated[Meaning, BeforeValidator(lowered)], str] = {}
    yields: dict[Annotated[str, BeforeValidator(str)], Share] = {}
    family: str | None = None
    same: Names | None = None
    where: dict[str, Names] = {}
    uri: str | None = None


class JoinedRuns(TableSettings):
    path: Location | None = None
    experiment: str | None = None


class FitSettings(TableSettings):
    """Without a budget, the question is about the largest run in the table."""

    budget: BudgetSettings | None = None
    tolerance: Share = TOLERANCE
    objective: Literal["causal", "mlm"] = "causal"
    out: Location | None = None
