"""The report: one page, built from the plan and from whatever decision the study holds for it."""

from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from keepline.errors import printable
from keepline.filtering.tables.yields import Distribution
from keepline.quantities import percent, short
from keepline.sweep.config.loading import as_yaml
from keepline.sweep.config.settings import Config
from keepline.sweep.method.budget import effective
from keepline.sweep.method.budget_map import BUDGETS_PER_POOL, BudgetMap
from keepline.sweep.planning.plan import Plan
from keepline.sweep.reporting import charts, summary
from keepline.sweep.reporting.sentences import epochs_text
from keepline.sweep.study.records import DecisionRecord, Origin

PACKAGES = ("keepline", "torch", "tokenizers", "gigatoken", "ray", "mlflow", "numpy", "pyarrow")


def _budget_steps(
    plan: Plan, fitted: BudgetMap | None, decision: DecisionRecord | None
) -> tuple[list[dict[str, Any]], int]:
    """Everything that the budget control shows, for each of its positions, and the position of this study's budget."""
    own, arms = plan.budget.tokens, [arm for arm in plan.all_arms if arm.unique_tokens]
    budgets = np.sort(np.append(BUDGETS_PER_POOL * arms[0].unique_tokens, own)).tolist()
    steps = []
    for tokens in budgets:
        pick, basis = None, "no pick until `run` has fitted a budget map"
        if tokens == own and decision:
            pick, basis = decision.id, f"this study's decision, {decision.verdict}"
        elif fitted:
            point = fitted.at(tokens)
            pick, basis = point.pick, f"from the budget map, {'measured' if point.measured else 'extrapolated'}"
        cells = [
            [epochs_text(tokens / arm.unique_tokens), short(float(effective(tokens, arm.unique_tokens)))]
            for arm in arms
        ]
        steps.append({"tokens": short(tokens), "pick": pick, "basis": basis, "cells": cells})
    return steps, budgets.index(own)


def draw(plan: Plan, distributions: Mapping[str, Distribution]) -> dict[str, charts.Chart]:
    """`distributions` are those of the swept scorers."""
    arms, drawn = [arm for arm in plan.all_arms if arm.unique_tokens], {}
    decision, fitted, sweep = plan.answers.decision, plan.answers.budget_map, plan.answers.last_sweep
    race = sweep.race if sweep else ()
    for number, (name, distribution) in enumerate(distributions.items(), 1):
        own = [
            arm for arm in arms if arm.rule.cut and (arm.rule.cut.scorer, arm.rule.dedup) == (name, arms[0].rule.dedup)
        ]
        drawn[f"scores-{number}"] = charts.score_distribution(name, distribution, own)
    drawn |= {"yields": charts.yields(arms), "epochs": charts.epochs(arms)}
    if decision:
        drawn["results"] = charts.results(decision, race)
    if fitted:
        drawn["budget-map"] = charts.budget_map(fitted, plan.budget.tokens)
    if decision and any(trial.curve for trial in race):
        drawn["curves"] = charts.curves(race)
    return drawn


def origin_of(config: Config) -> Origin:
    return Origin(as_yaml(config.given), {package: metadata.version(package) for package in PACKAGES})


def _render(**values: Any) -> str:
    def shown(value: Any) -> Any:
        return printable(value) if type(value) is str else value

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=shown, trim_blocks=True
    )
    environment.filters.update(short=short, percent=percent, epochs=epochs_text)
    return environment.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")).render(
        values
    )


def page(config: Config, plan: Plan, drawn: Mapping[str, charts.Chart]) -> str:
    decision, fitted, sweep = plan.answers.decision, plan.answers.budget_map, plan.answers.last_sweep
    steps, own_step = _budget_steps(plan, fitted, decision)
    return _render(
        name=Path(config.out).name,
        config=config,
        plan=plan,
        arms=[arm for arm in plan.all_arms if arm.unique_tokens],
        decision=decision,
        ranges=fitted.ranges() if fitted else [],
        about_corpus=summary.about_corpus(config, plan),
        about_sweep=summary.about_sweep(plan) + summary.about_map(plan),
        audit=plan.audit,
        charts=drawn,
        steps=steps,
        own_step=own_step,
        origin=sweep.origin if sweep and decision else origin_of(config),
        runtime=charts.runtime().replace("</script", "<\\/script").replace("<!--", "\\x3C!--"),
    )
