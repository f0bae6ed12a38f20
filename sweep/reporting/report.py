"""The report: one page, with the answer first and then what it rests on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import jinja2

from keepline.errors import printable
from keepline.filtering.tables.yields import Distribution
from keepline.quantities import percent, short
from keepline.sweep.config.loading import as_yaml
from keepline.sweep.config.settings import Config
from keepline.sweep.forecasting.budget_map import BUDGETS_PER_POOL, BudgetMap
from keepline.sweep.method.arms import Arm
from keepline.sweep.method.budget import DATA_DECAY, Budget
from keepline.sweep.planning.plan import Plan
from keepline.sweep.reporting import charts, summary
from keepline.sweep.reporting.sentences import action, epochs_text, loss_text
from keepline.sweep.study.records import DecisionRecord, Origin, RaceRun

PACKAGES = ("keepline", "torch", "tokenizers", "gigatoken", "ray", "mlflow", "numpy", "pyarrow")


@dataclass(frozen=True)
class Findings:
    """What a study and a table of runs made elsewhere both have to show."""

    arms: Sequence[Arm]
    budget: Budget
    decision: DecisionRecord | None
    budget_map: BudgetMap | None
    race: Sequence[RaceRun]

    @property
    def race_params(self) -> int:
        return next((one.params for one in self.race), 0) or (self.decision.rung.params if self.decision else 0)

    @classmethod
    def of(cls, plan: Plan) -> Self:
        answers, arms = plan.answers, [arm for arm in plan.all_arms if arm.unique_tokens]
        race = answers.last_sweep.race if answers.last_sweep else ()
        return cls(arms, plan.budget, answers.decision, answers.budget_map, race)


def _budgets(found: Findings) -> dict[str, Any]:
    """What the page needs to show the candidates at any budget."""
    own, fitted, decision = found.budget.tokens, found.budget_map, found.decision
    return {
        "own": own,
        "decided": decision and {"pick": decision.id, "measured": decision.is_real},
        "steps": sorted({own, *(BUDGETS_PER_POOL * found.arms[0].unique_tokens).tolist()}),
        "ranges": [[point.tokens, point.pick] for point in fitted.ranges()] if fitted else [],
        "unique": [arm.unique_tokens for arm in found.arms],
        "parts": [
            [
                [one.share, one.phase, one.unique_tokens, one.epochs, one.other_epochs, one.copies.pool]
                for one in arm.drawn
            ]
            for arm in found.arms
        ],
        "decay": DATA_DECAY,
    }


def draw(found: Findings, distributions: Mapping[str, Distribution] | None = None) -> dict[str, charts.Chart]:
    """`distributions` are those of the swept scorers."""
    arms, decision, drawn = found.arms, found.decision, {}
    names = [arm.id for arm in arms]
    for number, (name, distribution) in enumerate((distributions or {}).items(), 1):
        own = [arm for arm in arms if arm.rule.dedup == arms[0].rule.dedup and not arm.plan.parent]
        own = [arm for arm in own if arm.rule.cut and arm.rule.cut.scorer == name]
        drawn[f"scores-{number}"] = charts.score_distribution(name, distribution, own)
    drawn |= {"yields": charts.yields(arms), "epochs": charts.epochs(arms)}
    if len((shown := next((arm for arm in arms if decision and arm.id == decision.id), arms[0])).parts) > 1:
        drawn["plan"] = charts.sampling_plan(shown, found.budget.tokens)
    if decision and decision.trajectory:
        drawn["forecast"] = charts.forecast(decision.trajectory, names)
        drawn["gains"] = charts.gains(decision, names)
    if decision:
        drawn["results"] = charts.results(decision, found.race, found.race_params, names)
    if found.budget_map:
        drawn["budget-map"] = charts.budget_map(found.budget_map, found.budget.tokens, names)
    if decision and any(trial.curve for trial in found.race):
        drawn["curves"] = charts.curves(found.race, found.race_params, names)
    return drawn


def origin_of(settings: Mapping[str, Any]) -> Origin:
    return Origin(as_yaml(settings), {package: metadata.version(package) for package in PACKAGES})


def _render(**values: Any) -> str:
    def shown(value: Any) -> Any:
        return printable(value) if type(value) is str else value

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, finalize=shown, trim_blocks=True
    )
    environment.filters.update(short=short, percent=percent, epochs=epochs_text, action=action, loss=loss_text)
    return environment.get_template("report.html.jinja").render(values)


def page(
    name: str,
    found: Findings,
    drawn: Mapping[str, charts.Chart],
    origin: Origin,
    config: Config | None = None,
    plan: Plan | None = None,
) -> str:
    """With a `config` and its `plan`, the page tells of the corpus too."""
    return _render(
        name=name,
        arms=found.arms,
        decision=found.decision,
        race_params=found.race_params,
        skipped=[arm for arm in plan.all_arms if arm.skipped] if plan else [],
        about_corpus=summary.about_corpus(config, plan) if config and plan else [],
        about_sweep=summary.about_sweep(plan) + summary.about_map(plan) if plan else [],
        audit=plan and plan.audit,
        charts=drawn,
        budgets=_budgets(found),
        origin=origin,
        runtime=charts.runtime().replace("</script", "<\\/script").replace("<!--", "\\x3C!--"),
    )
