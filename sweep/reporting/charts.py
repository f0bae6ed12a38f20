"""Vega-Lite charts. The report draws them in the browser, and MLflow gets the same ones as images."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from keepline.files import write_text
from keepline.filtering.tables.yields import Distribution
from keepline.sweep.method.arms import Arm, keeps_most
from keepline.sweep.method.budget_map import BudgetMap
from keepline.sweep.study.records import DecisionRecord, RaceRun

Chart = dict[str, Any]
Row = Mapping[str, Any]

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
PALETTE = ["#000000", "#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#999999"]
BLUE, ORANGE, GREY = PALETTE[1], PALETTE[4], PALETTE[7]
BINS = 60
TOKENS_AXIS = {"labelExpr": "replace(format(datum.value, '~s'), 'G', 'B')", "tickCount": 6}
STYLE = {
    "view": {"stroke": None},
    "axis": {
        "labelFontSize": 12,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "gridColor": "#eee",
        "labelLimit": 170,
        "labelSeparation": 8,
    },
    "legend": {
        "orient": "bottom",
        "title": None,
        "labelFontSize": 12,
        "columns": 2,
        "labelLimit": 150,
        "layout": {"bottom": {"direction": "vertical", "frame": "bounds", "bounds": "flush"}},
    },
    "axisQuantitative": {"tickCount": 6},
    "title": {"anchor": "start", "fontSize": 14, "frame": "bounds"},
    "mark": {"tooltip": True},
}


def _chart(title: str, layers: list[Chart], rows: Sequence[Row], height: Any = 240) -> Chart:
    return {
        "title": title,
        "data": {"values": rows},
        "layer": layers,
        "width": "container",
        "height": height,
        "autosize": {"type": "fit-x", "contains": "padding"},
        "config": STYLE,
    }


def _number(field: str, title: str | None, **more: Any) -> Chart:
    return {"field": field, "type": "quantitative", "title": title, **more}


def _arm_axis(names: Sequence[str]) -> Chart:
    return {"field": "arm", "type": "nominal", "sort": list(names), "title": None}


def _by_arm(names: Sequence[str]) -> Chart:
    return {
        "field": "arm",
        "type": "nominal",
        "scale": {"domain": list(names), "range": PALETTE},
        "legend": {"symbolType": "stroke", "symbolStrokeWidth": 3},
    }


def score_distribution(name: str, distribution: Distribution, arms: Sequence[Arm]) -> Chart:
    """The outer half percent at each end is left off the axis, unless a cut lies there."""
    cuts = [
        (end, arm)
        for arm in arms
        if (cut := arm.rule.cut) and not cut.by_source
        for end in (cut.low, cut.high)
        if end is not None and arm.unique_tokens
    ]
    scores, share = (
        distribution.sign * distribution.scores,
        np.cumsum(distribution.tokens) / max(1, distribution.tokens.sum()),
    )
    shown = [*scores[np.minimum(np.searchsorted(share, [0.005, 0.995]), len(scores) - 1)]]
    shown += [float(np.clip(end, scores.min(), scores.max())) for end, _ in cuts]
    heights, edges = np.histogram(
        scores, BINS, (min(shown), max(shown)), weights=distribution.tokens / distribution.total
    )
    rows = [
        {"from": low, "to": high, "share": height}
        for low, high, height in zip(edges.tolist(), edges[1:].tolist(), heights.tolist(), strict=False)
    ]
    marks = {
        "values": [
            {"score": end, "arm": arm.id, "keeps": f"{arm.share:.0%}"}
            for end, arm in cuts
            if edges[0] <= end <= edges[-1]
        ]
    }
    x = _number("score", name, scale={"zero": False, "nice": False})
    bars = {
        "x": x | {"field": "from"},
        "x2": {"field": "to"},
        "y": _number("share", "share of tokens", axis={"format": "%"}),
        "y2": {"datum": 0},
    }
    label = {"type": "text", "angle": 270, "align": "right", "baseline": "bottom", "dy": -2, "y": 2, "fontSize": 11}
    layers: list[Chart] = [
        {"mark": {"type": "rect", "color": PALETTE[5]}, "encoding": bars},
        {"data": marks, "mark": {"type": "rule", "strokeDash": [4, 3]}, "encoding": {"x": x}},
        {"data": marks, "mark": label, "encoding": {"x": x, "text": {"field": "keeps"}}},
    ]
    return _chart("Scores, and the share that each cut keeps", layers, rows)


def yields(arms: Sequence[Arm]) -> Chart:
    kinds = {"unique tokens U": "unique_tokens", "effective data": "effective_tokens"}
    rows = [{"arm": arm.id, "kind": kind, "tokens": getattr(arm, name)} for arm in arms for kind, name in kinds.items()]
    kind = {"field": "kind", "type": "nominal", "scale": {"domain": list(kinds)}}
    encoding = {
        "y": _arm_axis([arm.id for arm in arms]),
        "x": _number("tokens", "tokens", scale={"type": "log", "nice": False, "padding": 15}, axis=TOKENS_AXIS),
        "color": kind | {"scale": {"domain": list(kinds), "range": [BLUE, ORANGE]}},
        "shape": kind | {"scale": {"domain": list(kinds), "range": ["circle", "diamond"]}},
    }
    return _chart(
        "Unique and effective data",
        [{"mark": {"type": "point", "size": 90, "opacity": 1}, "encoding": encoding}],
        rows,
        {"step": 28},
    )


def epochs(arms: Sequence[Arm]) -> Chart:
    encoding = {"y": _arm_axis([arm.id for arm in arms]), "x": _number("epochs", "epochs, E = D / U")}
    layers: list[Chart] = [
        {"mark": {"type": "bar", "color": BLUE, "size": 14}, "encoding": encoding},
        {
            "mark": {"type": "text", "align": "left", "dx": 4},
            "encoding": encoding | {"text": {"field": "epochs", "format": ".3~r"}},
        },
    ]
    return _chart("Passes over the data", layers, [{"arm": arm.id, "epochs": arm.epochs} for arm in arms], {"step": 28})


def results(decision: DecisionRecord, race: Sequence[RaceRun]) -> Chart:
    arms = [arm for arm in decision.arms if arm.params == decision.rung.params]
    means = {"values": [{"arm": arm.id, "score": arm.score, "low": arm.low, "high": arm.high} for arm in arms]}
    y, x = (
        _arm_axis([arm.id for arm in arms]),
        _number("score", f"{decision.unit} (lower is better)", scale={"zero": False}),
    )
    layers: list[Chart] = [
        {
            "data": means,
            "mark": {"type": "rule", "color": GREY, "size": 2},
            "encoding": {"y": y, "x": x | {"field": "low"}, "x2": {"field": "high"}},
        },
        {"data": means, "mark": {"type": "tick", "color": "black", "thickness": 3}, "encoding": {"y": y, "x": x}},
        {
            "mark": {"type": "point", "color": BLUE, "size": 50},
            "encoding": {"y": y, "x": x, "detail": {"field": "seed"}},
        },
    ]
    rows = [{"arm": trial.arm, "seed": trial.seed, "score": trial.score} for trial in race]
    return _chart("Each seed, with the mean and its 95% interval", layers, rows, {"step": 32})


def budget_map(fitted: BudgetMap, budget_tokens: float) -> Chart:
    names, reference, points = [arm.id for arm in fitted.arms], keeps_most(fitted.arms).id, fitted.points()
    gains = [{name: 1 - loss / point.losses[reference] for name, loss in point.losses.items()} for point in points]
    reach = max(0.01, *(max(gain.values()) for gain in gains))
    rows = [
        {"tokens": point.tokens, "arm": name, "gain": gain[name]}
        for point, gain in zip(points, gains, strict=True)
        for name in names
    ]
    picks = [
        {
            "tokens": point.tokens,
            "arm": point.pick,
            "gain": gain[point.pick],
            "pick": "measured" if point.measured else "extrapolated",
        }
        for point, gain in zip(points, gains, strict=True)
    ]
    ticks = {"values": [step * 10**power for power in range(3, 17) for step in (1, 3)], "tickCount": 100}
    x = _number(
        "tokens",
        "budget in tokens (dotted: this study's)",
        scale={"type": "log", "nice": False},
        axis=TOKENS_AXIS | ticks,
    )
    y = _number(
        "gain", f"loss saved against {reference}", scale={"domain": [-1.5 * reach, 1.3 * reach]}, axis={"format": ".1%"}
    )
    shape = {
        "field": "pick",
        "type": "nominal",
        "scale": {"domain": ["measured", "extrapolated"], "range": ["circle", "cross"]},
    }
    dash = {"field": "arm", "type": "nominal", "scale": {"domain": names}}
    layers: list[Chart] = [
        {
            "mark": {"type": "line", "clip": True},
            "encoding": {"x": x, "y": y, "color": _by_arm(names), "strokeDash": dash},
        },
        {
            "data": {"values": picks},
            "mark": {"type": "point", "filled": True, "size": 45, "opacity": 1},
            "encoding": {"x": x, "y": y, "color": _by_arm(names), "shape": shape},
        },
        {
            "data": {"values": [{"tokens": budget_tokens}]},
            "mark": {"type": "rule", "strokeDash": [2, 3]},
            "encoding": {"x": x},
        },
    ]
    return _chart("The budget map; marks show the pick", layers, rows, 280) | {
        "resolve": {"legend": {"shape": "independent"}}
    }


def curves(race: Sequence[RaceRun]) -> Chart:
    """Training losses are on each arm's own text, so their levels say nothing about which arm is better."""
    first = {trial.arm: trial for trial in reversed(race) if trial.curve}
    names = list(dict.fromkeys(trial.arm for trial in race))
    rows = [
        {"arm": name, "tokens": tokens, "loss": loss}
        for name, trial in first.items()
        for tokens, loss in trial.curve[1:]
    ]
    ends = [
        {"arm": name, "tokens": tokens, "loss": float(np.interp(tokens, *np.array(trial.curve).T))}
        for name, trial in first.items()
        for tokens in range(trial.unique_tokens, int(trial.curve[-1][0]), trial.unique_tokens)[:50]
    ]
    encoding = {
        "x": _number("tokens", "tokens trained", axis=TOKENS_AXIS),
        "y": _number("loss", "training loss (nats)", scale={"zero": False}),
    }
    dash = {"field": "arm", "type": "nominal", "scale": {"domain": names}}
    layers: list[Chart] = [
        {"mark": "line", "encoding": encoding | {"color": _by_arm(names), "strokeDash": dash}},
        {
            "data": {"values": ends},
            "mark": {"type": "point", "shape": "diamond", "size": 70, "opacity": 1, "filled": True},
            "encoding": encoding | {"color": _by_arm(names)},
        },
    ]
    return _chart("Training curves; diamonds end epochs", layers, rows, 280)


def to_png(chart: Chart) -> bytes:
    import vl_convert

    return vl_convert.vegalite_to_png(chart | {"width": 720}, scale=1.5, allowed_base_urls=[])


def runtime() -> str:
    """Vega, Vega-Lite and their embedder as one script. It takes two seconds to make, so it is cached."""
    cached = user_cache_path("keepline") / f"vega-{metadata.version('vl-convert-python')}.js"
    with suppress(OSError):
        return cached.read_text(encoding="utf-8")
    import vl_convert

    script = vl_convert.javascript_bundle()
    with suppress(OSError):
        write_text(cached, script)
    return script
