"""What the commands print. Everything goes through `printable` and `Text`, so users' text is never markup."""

import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from keepline.errors import printable
from keepline.filtering.writers.blend import PHASES
from keepline.quantities import percent, short
from keepline.sweep.forecasting.budget_map import BudgetMap
from keepline.sweep.forecasting.decision import Decision
from keepline.sweep.method.arms import Arm
from keepline.sweep.planning.plan import Plan
from keepline.sweep.reporting.sentences import epochs_text, relative_text, repeats_text


def say(sentences: Iterable[str]) -> None:
    if lines := list(map(printable, sentences)):
        print("\n".join(["", *lines]))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Columns that are empty throughout are left out."""
    cells = list(rows)
    shown = [index for index in range(len(header)) if any(row[index] for row in cells)]
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for index in shown:
        grid.add_column(
            Text(printable(header[index])), justify="right" if index and header[index] else "left", overflow="fold"
        )
    for row in cells:
        grid.add_row(*(Text(printable(row[index])) for index in shown))
    print()
    Console(width=None if sys.stdout.isatty() else 200).print(grid)


def show_plan(plan: Plan) -> None:
    rows, copied = [], any(arm.copies.pool for arm in plan.all_arms)
    for arm in plan.all_arms:
        split = plan.best_split(arm)
        rows.append(
            [
                arm.id,
                percent(arm.share),
                f"{arm.documents:,}",
                short(arm.unique_tokens),
                " to ".join(map(short, arm.interval or ())),
                epochs_text(arm.epochs) if arm.unique_tokens else "-",
                repeats_text(arm) if copied and arm.unique_tokens else "",
                short(arm.effective_tokens),
                f"{short(split['params'])} on {short(split['tokens'])}" if split else "",
                f"skipped: {arm.skipped}" if arm.skipped else "",
            ]
        )
    table(
        [
            "cut",
            "tokens kept",
            "documents",
            "unique tokens",
            "95% interval",
            "epochs",
            "repeats",
            "worth as fresh",
            "best split",
            "",
        ],
        rows,
    )
    legend = ["A cut is one threshold of the filter, and an epoch is one pass over what it keeps."]
    legend += ["Repeats: how often the run meets a typical text, counting near-copies."] * copied
    say([*legend, "Worth as fresh: the amount of unrepeated text that would teach as much."])


def show_sources(title: str, arm: Arm) -> None:
    """What one arm draws from each part of the corpus."""
    if len(arm.parts) > 1:
        phases = {phase: sum(part.share for part in arm.parts if part.phase == phase) for phase in (0, 1)}
        rows = [
            [
                part.name,
                PHASES[part.phase] * bool(arm.last_share),
                percent(part.share / phases[part.phase]),
                short(part.unique_tokens),
                epochs_text(part.epochs),
            ]
            for part in arm.parts
        ]
        table([title, "phase", "weight", "unique tokens", "epochs"], rows)


def show_decision(decision: Decision) -> None:
    rows = []
    for one in decision.arms:
        status = "<- pick" if one.arm == decision.pick else "may be better" if one.arm.id in decision.tied else ""
        size = f" at {short(one.params)}" * (one.params != decision.rung.params)
        compared = one.arm.id != decision.reference
        rows.append(
            [
                one.arm.id,
                percent(one.arm.share),
                epochs_text(one.arm.epochs),
                epochs_text(one.arm.repeats) * one.arm.has_copies,
                str(one.seeds),
                f"{one.score:.4f}{size}",
                f"{one.proxy_gain.value:.4f}" * (compared and one.was_compared),
                relative_text(one.relative_gain) * compared,
                status if one.allowed else "over a max_loss",
            ]
        )
    forecast = "real run's gain (95% interval)"
    table(["cut", "kept", "epochs", "repeats", "seeds", decision.unit, "test models' gain", forecast, ""], rows)
    if len(decision.evaluations) > 1:
        rows = [
            [
                one.name,
                f"{one.weight:g}" if one.weight else "watched",
                "at chance" if one.at_chance else one.winner,
                f"{one.signal:.1f}" if one.signal else "",
            ]
            for one in decision.evaluations
        ]
        table(["evaluation", "weight", "its winner", "signal / noise"], rows)


def show_map(budget_map: BudgetMap) -> None:
    shares = {arm.id: arm.share for arm in budget_map.arms}
    rows = [[f"{short(one.tokens)} tokens", one.pick, percent(shares[one.pick])] for one in budget_map.ranges()]
    table(["from a budget of", "the best cut is forecast to be", "kept"], rows)
