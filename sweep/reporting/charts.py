"""Vega-Lite charts. The report draws them in the browser, and MLflow gets the same ones as images."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from keepline.errors import printable
from keepline.files import write_text
from keepline.filtering.tables.yields import Distribution
from keepline.quantities import flops, percent, short
from keepline.sweep.forecasting.budget_map import BudgetMap
from keepline.sweep.forecasting.decision import Gain
from keepline.sweep.forecasting.trajectory import Stage, Trajectory
from keepline.sweep.method.arms import Arm
from keepline.sweep.reporting.sentences import epochs_text, loss_text, relative_text
from keepline.sweep.study.records import DecisionRecord, RaceRun

Chart = dict[str, Any]
Row = Mapping[str, Any]

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart. Its black and its
# darkest blue are lightened, to show on a dark page too.
PALETTE = ["#808080", "#1683C6", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#B5A500"]
GREY = PALETTE[0]
BINS, LABEL_CHARS = 60, 26
# A long name is broken after each comma.
IN_LINES = {"labelExpr": f"length(datum.label) > {LABEL_CHARS} ? split(datum.label, ', ') : datum.label"}
TOKENS_AXIS = {"labelExpr": "replace(format(datum.value, '~s'), 'G', 'B')", "tickCount": 6}
# The page's own colour for text, so that a chart follows its theme.
INK = "currentColor"
STYLE = {
    "view": {"stroke": None},
    "axis": {"labelFontSize": 12, "titleFontSize": 12, "titleFontWeight": "normal", "labelLimit": 170}
    | {"labelSeparation": 8, "labelColor": INK, "titleColor": INK, "gridColor": GREY, "gridOpacity": 0.2},
    "legend": {"orient": "bottom", "direction": "vertical", "title": None, "labelFontSize": 12, "labelLimit": 200}
    | {"labelColor": INK, "layout": {"bottom": {"direction": "vertical", "frame": "bounds", "bounds": "flush"}}},
    "axisQuantitative": {"tickCount": 6},
    "axisX": {"labelBound": True},
    "title": {"anchor": "start", "fontSize": 14, "frame": "bounds", "color": INK},
    "rule": {"color": INK},
    "text": {"color": INK},
}
# A row's `tip` says what it is, when it is hovered over or tapped.
TIP = {"tooltip": {"field": "tip"}}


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
    lines: Chart = IN_LINES | {"labelBaseline": "middle"}
    lines["labelOffset"] = {
        "expr": f"length(datum.value) > {LABEL_CHARS} ? -6.5 * (length(split(datum.value, ', ')) - 1) : 0"
    }
    return {
        "field": "arm",
        "type": "nominal",
        "sort": list(names),
        "title": None,
        "axis": lines | {"labelLineHeight": 13},
    }


def _step(names: Sequence[str]) -> Chart:
    """The height of a row for each of `names`."""
    return {"step": max(30, *(13 * name.count(", ") + 22 for name in names if len(name) > LABEL_CHARS), 0)}


def _by_arm(names: Sequence[str], legend: Sequence[str] = ()) -> Chart:
    """`names` are all of a study's arms, so that each has one colour in every chart."""
    shown = {"values": list(legend), "symbolType": "stroke", "symbolStrokeWidth": 3} | IN_LINES if legend else None
    return {"field": "arm", "type": "nominal", "scale": {"domain": list(names), "range": PALETTE}, "legend": shown}


def _dashed(names: Sequence[str]) -> Chart:
    """Colours come round again, so later arms are told apart by their dashes too."""
    dashes = [[1, 0] if index < len(PALETTE) else [index // len(PALETTE) * 4, 3] for index in range(len(names))]
    return {"field": "arm", "type": "nominal", "scale": {"domain": list(names), "range": dashes}}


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
        np.cumsum(distribution.tokens) / max(1, int(distribution.tokens.sum())),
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
        {"mark": {"type": "rect", "color": GREY, "opacity": 0.5}, "encoding": bars},
        {"data": marks, "mark": {"type": "rule", "strokeDash": [4, 3]}, "encoding": {"x": x}},
        {"data": marks, "mark": label, "encoding": {"x": x, "text": {"field": "keeps"}}},
    ]
    return _chart("Scores, and the share that each cut keeps", layers, rows)


def yields(arms: Sequence[Arm]) -> Chart:
    kinds = {"unique tokens": "unique_tokens", "worth as fresh text": "effective_tokens"}
    rows = [
        {
            "arm": arm.id,
            "kind": kind,
            "tokens": getattr(arm, name),
            "tip": f"{arm.id}, {kind}: {short(getattr(arm, name))}",
        }
        for arm in arms
        for kind, name in kinds.items()
    ]
    kind = {"field": "kind", "type": "nominal", "scale": {"domain": list(kinds)}}
    encoding = {
        "y": _arm_axis([arm.id for arm in arms]),
        "x": _number("tokens", "tokens", scale={"type": "log", "nice": False, "padding": 15}, axis=TOKENS_AXIS),
        "color": kind | {"scale": {"domain": list(kinds), "range": [INK, INK]}},
        **TIP,
        "shape": kind | {"scale": {"domain": list(kinds), "range": ["circle", "diamond"]}},
    }
    return _chart(
        "How much text each cut leaves",
        [{"mark": {"type": "point", "size": 90, "opacity": 1}, "encoding": encoding}],
        rows,
        _step([arm.id for arm in arms]),
    )


def epochs(arms: Sequence[Arm]) -> Chart:
    room = {"domainMax": 1.3 * max(arm.epochs for arm in arms)}
    encoding = {"y": _arm_axis([arm.id for arm in arms]), "x": _number("epochs", "epochs", scale=room)}
    layers: list[Chart] = [
        {"mark": {"type": "bar", "size": 14}, "encoding": encoding | {"color": _by_arm([arm.id for arm in arms])}},
        {
            "mark": {"type": "text", "align": "left", "dx": 4},
            "encoding": encoding | {"text": {"field": "epochs", "format": ".3~r"}},
        },
    ]
    return _chart(
        "Passes over that text in the real run",
        layers,
        [{"arm": arm.id, "epochs": arm.epochs} for arm in arms],
        _step([arm.id for arm in arms]),
    )


def sampling_plan(arm: Arm, budget_tokens: int) -> Chart:
    """A bar for each phase, as wide as it is long, and divided by what it draws."""
    names, rows = list(dict.fromkeys(part.source for part in arm.parts)), []
    for phase, (start, end) in enumerate(((0, 1 - arm.last_share), (1 - arm.last_share, 1))):
        top = 0.0
        for part in (part for part in arm.parts if part.phase == phase):
            weight, source = part.share / (end - start), arm.sources[part.source]
            whole = sum(
                one.unique_tokens
                for one in arm.parts
                if one.source == part.source and not one.phase and not one.portion.rewritten
            )
            kept = percent(source.kept * part.unique_tokens / whole)
            text = "" if part.portion.rewritten else f"{kept} of its text, "
            said = f"{part.name}: {text}{epochs_text(part.epochs)} epochs"
            rows.append(
                {"from": start * budget_tokens, "to": end * budget_tokens, "top": top, "bottom": (top := top + weight)}
                | {
                    "source": part.source,
                    "middle": top - weight / 2,
                    "epochs": part.epochs / (end - start) / source.epochs,
                }
                | {"label": "" if weight < 0.045 else kept if phase else said, "at": (start + end) / 2 * budget_tokens}
                | {"tip": f"{'anneal, ' * phase}{said}, {percent(weight)} of each batch"}
            )
    x = _number("from", "tokens of the real run", axis=TOKENS_AXIS | {"grid": False}, scale={"nice": False})
    y = _number(
        "top", "share of each batch", axis={"format": "%", "grid": False}, scale={"reverse": True, "domain": [0, 1]}
    )
    box = {"x": x, "x2": {"field": "to"}, "y": y, "y2": {"field": "bottom"}, **TIP}
    box["color"] = {
        "field": "source",
        "type": "nominal",
        "scale": {"domain": names, "range": PALETTE[1:]},
        "legend": None,
    }
    box["fillOpacity"] = _number(
        "epochs", None, scale={"type": "log", "domain": [0.3, 5], "range": [0.15, 0.7], "clamp": True}, legend=None
    )
    label = {"x": x | {"field": "at"}, "y": y | {"field": "middle"}, "text": {"field": "label"}, **TIP}
    layers: list[Chart] = [
        {"mark": {"type": "rect", "stroke": GREY, "strokeWidth": 1}, "encoding": box},
        {"mark": {"type": "text", "fontSize": 11}, "encoding": label},
    ]
    return _chart("What the real run draws", layers, rows, 280)


def forecast(path: Trajectory, names: Sequence[str]) -> Chart:
    def row(stage: Stage, what: str) -> Row:
        gain = relative_text(Gain(stage.gain, stage.low, stage.high)) if stage.params is None else loss_text(stage.gain)
        return asdict(stage) | {"arm": path.arm, "tip": f"{path.arm}, {what} ({flops(stage.flops)} FLOPs): gain {gain}"}

    measured = {"values": [row(stage, f"measured at {short(stage.params or 0)} parameters") for stage in path.measured]}
    real = {"values": [row(path.forecast[-1], "forecast for the real run")]}
    x = _number("flops", "training compute (FLOPs)", scale={"type": "log", "nice": False, "padding": 24})
    x |= {"axis": {"labelExpr": "replace(format(datum.value, '.0e'), '+', '')", "tickCount": 4}}
    y = _number("gain", "gain, as a share of the loss", axis={"format": ".1~%"})
    at, band = {"x": x, "y": y, "color": _by_arm(names)}, {"y": y | {"field": "low"}, "y2": {"field": "high"}}
    label = {"type": "text", "text": "real run", "align": "right", "dx": -8, "dy": -12}
    layers: list[Chart] = [
        {"mark": {"type": "area", "opacity": 0.2}, "encoding": at | band},
        {"data": {"values": [{"gain": 0}]}, "mark": "rule", "encoding": {"y": y}},
        {"mark": {"type": "line", "strokeDash": [5, 4]}, "encoding": at},
        {"data": real, "mark": {"type": "rule", "size": 2}, "encoding": at | band},
        {
            "data": real,
            "mark": {"type": "point", "shape": "diamond", "size": 160, "filled": True},
            "encoding": at | TIP,
        },
        {"data": real, "mark": label, "encoding": {"x": x, "y": y}},
        {"data": measured, "mark": {"type": "circle", "size": 110, "opacity": 1}, "encoding": at | TIP},
    ]
    return _chart("From the test models to the real run", layers, [row(stage, "") for stage in path.forecast], 170)


def gains(decision: DecisionRecord, names: Sequence[str]) -> Chart:
    rows = [
        asdict(gain) | {"arm": arm.id, "tip": f"{arm.id}: gain {relative_text(gain)}"}
        for arm in decision.arms
        if (gain := arm.relative_gain)
    ]
    x = _number("value", "gain, as a share of the loss", axis={"format": ".1~%", "tickCount": 4})
    at = {"y": _arm_axis(names), "x": x, "color": _by_arm(names), **TIP}
    layers: list[Chart] = [
        {"data": {"values": [{"value": 0}]}, "mark": "rule", "encoding": {"x": x}},
        {"mark": {"type": "rule", "size": 3}, "encoding": at | {"x": x | {"field": "low"}, "x2": {"field": "high"}}},
        {"mark": {"type": "point", "shape": "diamond", "size": 130, "filled": True, "opacity": 1}, "encoding": at},
    ]
    return _chart("The forecast for each cut", layers, rows, _step(names))


def results(decision: DecisionRecord, race: Sequence[RaceRun], params: int, names: Sequence[str]) -> Chart:
    arms, size = [arm for arm in decision.arms if arm.params == params], short(params)
    means = {"values": [{"arm": arm.id, "score": arm.score, "low": arm.low, "high": arm.high} for arm in arms]}
    y, x = _arm_axis(names), _number("score", "loss (lower is better)", scale={"zero": False}, axis={"tickCount": 4})
    layers: list[Chart] = [
        {
            "data": means,
            "mark": {"type": "rule", "color": GREY, "size": 2},
            "encoding": {"y": y, "x": x | {"field": "low"}, "x2": {"field": "high"}},
        },
        {"data": means, "mark": {"type": "tick", "color": INK, "thickness": 3}, "encoding": {"y": y, "x": x}},
        {"mark": {"type": "circle", "size": 110}, "encoding": {"y": y, "x": x, "color": _by_arm(names), **TIP}},
    ]
    rows = [
        {"arm": one.arm, "score": one.score}
        | {"tip": f"{one.arm}, seed {one.seed}, {size} parameters: {one.score:.4f} {decision.unit}"}
        for one in race
    ]
    return _chart("Each test model, and the mean of its cut", layers, rows, _step(names))


def budget_map(fitted: BudgetMap, budget_tokens: float, names: Sequence[str] = ()) -> Chart:
    own, points = [arm.id for arm in fitted.arms], fitted.points()
    names = list(dict.fromkeys([*names, *own]))
    rows: list[dict[str, Any]] = [
        {"tokens": point.tokens, "arm": name, "gain": 1 - loss, "picked": name == point.pick}
        | {"tip": f"{name} at {short(point.tokens)} tokens: gain {loss_text(1 - loss)}"}
        for point in points
        for name, loss in point.losses.items()
    ]
    reach = max(0.01, *(row["gain"] for row in rows))
    ticks = {"values": [step * 10**power for power in range(3, 17) for step in (1, 3)], "tickCount": 100}
    x = _number(
        "tokens",
        "budget in tokens (dotted: this study's)",
        scale={"type": "log", "nice": False},
        axis=TOKENS_AXIS | ticks,
    )
    y = _number("gain", "forecast gain", scale={"domain": [-1.5 * reach, 1.3 * reach]}, axis={"format": ".1~%"})
    at = {"x": x, "y": y, "color": _by_arm(names, own)}
    layers: list[Chart] = [
        {"mark": {"type": "line", "clip": True}, "encoding": at | {"strokeDash": _dashed(names)}},
        {
            "transform": [{"filter": "datum.picked"}],
            "mark": {"type": "circle", "size": 45, "opacity": 1, "clip": True},
            "encoding": at | TIP,
        },
        {
            "data": {"values": [{"tokens": budget_tokens}]},
            "mark": {"type": "rule", "strokeDash": [2, 3]},
            "encoding": {"x": x},
        },
    ]
    return _chart("Each cut by budget; dots mark the pick", layers, rows, 280)


def curves(race: Sequence[RaceRun], params: int, names: Sequence[str]) -> Chart:
    """Training losses are on each arm's own text, so their levels say nothing about which arm is better."""
    first = {trial.arm: trial for trial in reversed(race) if trial.curve}
    rows = [
        {"arm": name, "tokens": tokens, "loss": loss}
        | {"tip": f"{name}, seed {trial.seed}, {short(params)} parameters: {loss:.3f} nats at {short(tokens)} tokens"}
        for name, trial in first.items()
        for tokens, loss in trial.curve[1:]
    ]
    ends = [
        {"arm": name, "tokens": tokens, "loss": float(np.interp(tokens, *np.array(trial.curve).T))}
        for name, trial in first.items()
        for tokens in range(trial.unique_tokens, int(trial.curve[-1][0]), trial.unique_tokens)[:50]
    ]
    at = {
        "x": _number("tokens", "tokens trained", axis=TOKENS_AXIS),
        "y": _number("loss", "training loss (nats)", scale={"zero": False}),
        "color": _by_arm(names, [name for name in names if name in first]),
    }
    diamond = {"type": "point", "shape": "diamond", "size": 70, "opacity": 1, "filled": True}
    layers: list[Chart] = [
        {"mark": "line", "encoding": at | {"strokeDash": _dashed(names)}},
        {"data": {"values": ends}, "mark": diamond, "encoding": at},
        # Unseen, and large enough for a finger.
        {"mark": {"type": "circle", "size": 250, "fillOpacity": 0}, "encoding": at | TIP},
    ]
    return _chart("Training curves; diamonds end epochs", layers, rows, 280)


def _drawable(value: Any) -> Any:
    """A character that XML forbids aborts the renderer, and with it the process."""
    if isinstance(value, dict):
        return {key: _drawable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_drawable, value))
    return re.sub("[\ufffe\uffff]", "?", printable(value)) if isinstance(value, str) else value


def to_png(chart: Chart) -> bytes:
    import vl_convert

    return vl_convert.vegalite_to_png(_drawable(chart) | {"width": 720}, scale=1.5, allowed_base_urls=[])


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
