"""How results show themselves: a short summary as their `repr`, and in Jupyter a table and a chart as well.

The classes get these methods here because they lie in layers below the sentences and charts.
"""

from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

from keepline.errors import printable, redact
from keepline.quantities import flops, percent, short
from keepline.sweep.commands.backtest import Backtest
from keepline.sweep.commands.export import Export
from keepline.sweep.commands.fit import Fit
from keepline.sweep.commands.init import InitResult
from keepline.sweep.commands.outcome import Outcome
from keepline.sweep.forecasting.budget_map import BudgetMap
from keepline.sweep.planning.plan import Plan
from keepline.sweep.reporting import charts, summary
from keepline.sweep.reporting.sentences import epochs_text
from keepline.sweep.study.tabular import frame

if TYPE_CHECKING:
    import pandas as pd


# All chosen, so that a result fits a screen.
SENTENCES, SENTENCE_CHARS, ROWS = 4, 300, 30
_FORMATS: dict[str, Callable[[Any], str]] = {
    **dict.fromkeys(("unique_tokens", "effective_tokens", "tokens", "from_tokens", "params"), short),
    **dict.fromkeys(("documents", "records"), "{:,.0f}".format),
    **dict.fromkeys(
        ("score", "low", "high", "gain", "proxy_gain", "fitted", "regret", "standard_error"), "{:.4f}".format
    ),
    "threshold": "{:g}".format,
    "share": percent,
    "epochs": epochs_text,
    "flops": flops,
}


class View(NamedTuple):
    """The table and the chart are made only for Jupyter."""

    sentences: Sequence[str]
    table: Callable[[], pd.DataFrame]
    chart: Callable[[], charts.Chart | None] = lambda: None


def _text(name: str, view: View) -> str:
    lines = [printable(redact(sentence)) for sentence in view.sentences[:SENTENCES]]
    return f"{name}: " + "\n".join(line[:SENTENCE_CHARS] + "..." * (len(line) > SENTENCE_CHARS) for line in lines)


def _table(table: pd.DataFrame) -> str:
    cells = {
        name: [
            printable(_FORMATS.get(name, str)(value)) if known else ""
            for value, known in zip(column, column.notna(), strict=True)
        ]
        for name, column in ((str(name), column) for name, column in table.items())
    }
    shown = type(table)({name.replace("_", " "): column for name, column in cells.items() if any(column)})
    return shown.to_html(index=False, border=0, max_rows=ROWS, escape=True)


def _html(view: View) -> str:
    """The chart is an image within the page, so it needs no script or network, and stays in a saved notebook."""
    parts = [f"<p>{escape(printable(redact(sentence)))}</p>" for sentence in view.sentences]
    parts.append(_table(view.table()))
    if chart := view.chart():
        image, title = b64encode(charts.to_png(chart)).decode(), escape(str(chart["title"]))
        parts.append(f'<img src="data:image/png;base64,{image}" alt="{title}" width="720" style="max-width: 100%">')
    # Without these classes, what lies between two dollar signs would be set as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _shows[Result](kind: type[Result]) -> Callable[[Callable[[Result], View]], None]:
    def attach(view: Callable[[Result], View]) -> None:
        shown: Any = kind
        shown.__repr__ = lambda result: _text(kind.__name__, view(result))
        shown._repr_html_ = lambda result: _html(view(result))

    return attach


def _bars(title: str, unit: str, values: Mapping[str, float]) -> charts.Chart:
    return {
        "title": title,
        "data": {"values": [{"name": name, "value": value} for name, value in values.items()]},
        "mark": {"type": "bar", "color": charts.PALETTE[1], "size": 14},
        "encoding": {
            "y": {"field": "name", "type": "nominal", "sort": None, "title": None, "axis": {"labelLimit": 260}},
            "x": {"field": "value", "type": "quantitative", "title": unit},
        },
        "height": {"step": 28},
        "autosize": {"type": "fit-x", "contains": "padding"},
        "config": charts.STYLE,
    }


@_shows(Plan)
def _plan(plan: Plan) -> View:
    arms, budget = [arm for arm in plan.all_arms if arm.unique_tokens], plan.budget
    epochs = [arm.epochs for arm in arms]
    about = (
        f"{plan.documents:,} records and {len(plan.all_arms)} cuts. A budget of {short(budget.params)} parameters on "
        f"{short(budget.tokens)} tokens means {epochs_text(min(epochs))} to {epochs_text(max(epochs))} epochs."
    )
    said = [about, *summary.about_map(plan), *summary.about_sweep(plan), *summary.about_recounts(plan)]
    return View(said, lambda: plan.arms, lambda: charts.yields(arms))


@_shows(Outcome)
def _outcome(outcome: Outcome) -> View:
    decision, names = outcome.plan.answers.decision, [arm.id for arm in outcome.plan.all_arms]
    return View(outcome.summary, lambda: outcome.arms, lambda: charts.gains(decision, names) if decision else None)


@_shows(Export)
def _export(export: Export) -> View:
    tiers = export.manifest["tiers"]
    sizes = ", ".join(f"{name} {counts['records']:,}" for name, counts in tiers.items())
    return View(
        [f"Exported at {export.manifest['arm']} to {export.folder}", f"Records: {sizes}.", *export.notes],
        lambda: export.tiers[["tier", "records", "tokens"]],
        lambda: _bars("Tokens in each tier", "tokens", {name: counts["tokens"] for name, counts in tiers.items()}),
    )


@_shows(Backtest)
def _backtest(backtest: Backtest) -> View:
    own = backtest.rivals[0]
    said = [
        f"At the full budget, the best cut is {backtest.best}.",
        f"keepline picked {own.pick}, which lost {own.regret:.4f} {backtest.unit} to it, "
        f"for {percent(own.flops / backtest.brute_force_flops)} of the compute of training every cut in full.",
    ]
    regrets = {one.method: one.regret for one in backtest.rivals}
    return View(
        said,
        lambda: backtest.table,
        lambda: _bars("What each way to choose lost to the best cut", backtest.unit, regrets),
    )


@_shows(Fit)
def _fit(fit: Fit) -> View:
    return View(fit.summary, lambda: fit.table, lambda: charts.budget_map(fit.budget_map, fit.budget.tokens))


@_shows(BudgetMap)
def _budget_map(fitted: BudgetMap) -> View:
    def table() -> pd.DataFrame:
        return frame([{"from_tokens": one.tokens, "pick": one.pick} for one in fitted.ranges()])

    return View(
        [summary.about_point(fitted.at(fitted.tokens))], table, lambda: charts.budget_map(fitted, fitted.tokens)
    )


@_shows(InitResult)
def _init(result: InitResult) -> View:
    found = {
        "text": result.text_field,
        "source": result.source_field,
        "numbers to cut on": ", ".join(result.score_fields[:12]),
    }
    rows = [{"found": what, "field": name} for what, name in found.items() if name]
    fields = "; ".join(f"{row['found']}: {row['field']}" for row in rows)
    return View([f"Wrote {result.path}. Set your real budget there.", f"Found {fields}."], lambda: frame(rows))
