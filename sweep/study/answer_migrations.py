"""The decision and the budget map of a format 1 study, which were made before there was a forecast."""

import csv
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from keepline.files import read_json, write_json
from keepline.sweep.config.settings import EvalSettings
from keepline.sweep.evaluations.sets import METRICS, weights_of
from keepline.sweep.forecasting.budget_map import map_of
from keepline.sweep.forecasting.forecast import Question
from keepline.sweep.method.budget import BudgetSettings
from keepline.sweep.method.ladder import Ladder
from keepline.sweep.method.suite import Evaluation, Suite
from keepline.sweep.method.trials import DECIDING_ROLES, Result, Trial

OLD_MAP = "map-format-1.json"


def _as_proxy_gain(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {**entry, "gain": None, "proxy_gain": entry["gain"]}


def _evaluation(name: str, settings: EvalSettings, items: Path) -> Evaluation:
    metric = settings.metric or METRICS.get(read_json(items)["kind"], ["reported"])[0]
    return Evaluation(name, "reported", metric, settings.higher_is_better or metric in ("accuracy", "matthews"))


def _map_from_trials(out: Path, storage: Path, sweep: Mapping[str, Any], old: Mapping[str, Any]) -> dict[str, Any]:
    """The same trials, as the forecast reads them."""
    config = yaml.safe_load(sweep["origin"]["config"])
    settings = {name: EvalSettings.model_validate(one) for name, one in config["eval"].items()}
    evaluations = [
        _evaluation(name, settings[name], storage / "cache" / "evaluations" / f"{key}.json")
        for name, key in zip(settings, sweep["evaluations"], strict=True)
        if name in old["target"]
    ]
    with (out / "trials.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["trial"]: row for row in csv.DictReader(file)}
    trials, results = TypeAdapter(list[Trial]).validate_python(sweep["trials"]), []
    for trial, key in zip(trials, sweep["keys"], strict=True):
        if rows[key]["status"] == "finished":
            metrics = {one.name: {one.metric: float(rows[key][one.name])} for one in evaluations}
            results.append(Result(trial, metrics, trial.rung.tokens, trial.unique_tokens))
    ladder = Ladder(max(trial.rung for trial in trials if trial.role in DECIDING_ROLES), (), math.inf)
    budget, objective = (
        BudgetSettings(**config["budget"]).resolve(),
        config.get("trainer", {}).get("objective", "causal"),
    )
    question = Question(Suite(evaluations, weights_of(settings)), ladder, budget, objective)
    return {"target": old["target"], "unit": old["unit"]} | map_of(results, question).to_json()


def upgrade_answers(out: Path, storage: Path, sweep: Mapping[str, Any]) -> None:
    """What was called the gain is what the proxies measured. The old map is kept beside the one that replaces it."""
    if (file := out / "decision.json").exists() and "proxy_gain" not in (decision := read_json(file)):
        write_json(file, _as_proxy_gain(decision) | {"arms": list(map(_as_proxy_gain, decision["arms"]))})
    if (file := out / "map.json").exists() and "law" in read_json(file):
        file.replace(out / OLD_MAP)
    with suppress(OSError, KeyError, ValueError):  # where trials.csv was edited, `run` makes the map from the records
        if not file.exists():
            write_json(file, _map_from_trials(out, storage, sweep, read_json(out / OLD_MAP)))
