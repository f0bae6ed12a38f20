"""report.html and the files beside it, built from the plan and from whatever decision the study holds for it."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from keepline.errors import printable
from keepline.files import write_json, write_text
from keepline.quantities import percent, short
from keepline.sweep.config.loading import as_yaml
from keepline.sweep.method.budget import effective
from keepline.sweep.method.budget_map import BUDGETS_PER_POOL, BudgetMap
from keepline.sweep.planning.audit import audit_arms
from keepline.sweep.planning.plan import Plan
from keepline.sweep.reporting import charts, summary
from keepline.sweep.reporting.sentences import epochs_text
from keepline.sweep.study.records import DecisionRecord, Origin, RaceRun
from keepline.sweep.study.store import Study
from keepline.sweep.study.tabular import write_csv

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


def _charts(
    plan: Plan, fitted: BudgetMap | None, decision: DecisionRecord | None, race: Sequence[RaceRun]
) -> dict[str, charts.Chart]:
    arms, drawn = [arm for arm in plan.all_arms if arm.unique_tokens], {}
    for index, settings in enumerate(plan.config.filter.swept):
        own = [
            arm
            for arm in arms
            if arm.rule.cut and arm.rule.cut.scorer == settings.label and arm.rule.dedup == plan.scored.base.dedup
        ]
        distribution = plan.scored.distribution(settings, plan.scored.base)[""]
        drawn[f"scores-{index + 1}"] = charts.score_distribution(settings.label, distribution, own)
    drawn |= {"yields": charts.yields(arms), "epochs": charts.epochs(arms)}
    if decision:
        drawn["results"] = charts.results(decision, race)
    if fitted:
        drawn["budget-map"] = charts.budget_map(fitted, plan.budget.tokens)
    if decision and any(trial.curve for trial in race):
        drawn["curves"] = charts.curves(race)
    return drawn


def origin_of(plan: Plan) -> Origin:
    return Origin(as_yaml(plan.config.given), {package: metadata.version(package) for package in PACKAGES})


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


def publish(study: Study, plan: Plan) -> tuple[Plan, dict[str, charts.Chart]]:
    """Write plan.json, audit.csv and report.html. Returns the plan with its audit, and the charts."""
    write_json(study.out / "plan.json", plan.to_json())
    decision, fitted = plan.answers.decision, plan.answers.budget_map
    sweep = plan.answers.last_sweep if decision else None
    audit = audit_arms(plan.scored, plan.all_arms, decision.id if decision else None)
    if audit:
        write_csv(study.out / "audit.csv", audit.rows())
    else:
        (study.out / "audit.csv").unlink(missing_ok=True)
    drawn = _charts(plan, fitted, decision, sweep.race if sweep else ())
    steps, own_step = _budget_steps(plan, fitted, decision)
    page = _render(
        name=study.out.name,
        plan=plan,
        arms=[arm for arm in plan.all_arms if arm.unique_tokens],
        decision=decision,
        ranges=fitted.ranges() if fitted else [],
        about_corpus=summary.about_corpus(plan),
        about_sweep=summary.about_sweep(plan) + summary.about_map(plan),
        audit=audit,
        charts=drawn,
        steps=steps,
        own_step=own_step,
        origin=sweep.origin if sweep else origin_of(plan),
        runtime=charts.runtime().replace("</script", "<\\/script").replace("<!--", "\\x3C!--"),
    )
    write_text(study.out / "report.html", page)
    return replace(plan, audit=audit), drawn
