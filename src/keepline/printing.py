"""Each command: call the API, and print the result."""

from argparse import Namespace
from pathlib import Path

from keepline import api
from keepline.errors import log, redact
from keepline.quantities import flops, percent, short
from keepline.sweep.commands.run import Outcome
from keepline.sweep.config.loading import load_config
from keepline.sweep.reporting import summary
from keepline.sweep.reporting.terminal import say, show_decision, show_map, show_plan, table

WARNINGS_SHOWN = 6


def _show_outcome(outcome: Outcome) -> int:
    show_plan(outcome.plan)
    say(outcome.plan.audit.warnings[:WARNINGS_SHOWN] if outcome.plan.audit else [])
    if outcome.budget_map:
        show_map(outcome.budget_map)
    show_decision(outcome.decision)
    say([f"Report: {Path(outcome.plan.config.out, 'report.html')}"])
    say(outcome.summary)
    return int(outcome.decision.diverged > 0)


def demo(arguments: Namespace) -> int:
    from keepline.sweep.commands.demo import ABOUT

    log.info(ABOUT)
    return _show_outcome(api.demo(arguments.folder, *arguments.overrides))


def init(arguments: Namespace) -> None:
    starter = api.init(arguments.path, arguments.output, arguments.eval)
    fields = [
        ("text", starter.text_field),
        ("source", starter.source_field),
        ("numbers to cut on", ", ".join(starter.score_fields[:12])),
    ]
    table(["found", ""], [[what, name] for what, name in fields if name])
    target = f" and name a target under `eval`: your own held-out text, or one of {', '.join(starter.targets)}"
    say(
        [
            f"Wrote {starter.path}. Set your real budget{'' if arguments.eval else target}.",
            f"Then: keepline plan {starter.path}",
        ]
    )


def plan(arguments: Namespace) -> None:
    made = api.plan(arguments.config, *arguments.overrides)
    show_plan(made)
    say(made.audit.warnings[:WARNINGS_SHOWN] if made.audit else [])
    say([*summary.about_sweep(made), *summary.about_map(made), f"Report: {Path(made.config.out, 'report.html')}"])


def run(arguments: Namespace) -> int:
    return _show_outcome(api.run(arguments.config, *arguments.overrides))


def map(arguments: Namespace) -> None:
    fitted = api.budget_map(arguments.config, *arguments.overrides)
    show_map(fitted)
    say([summary.about_point(fitted.at(load_config(arguments.config, arguments.overrides).budget.resolve().tokens))])


def backtest(arguments: Namespace) -> None:
    result = api.backtest(arguments.config, *arguments.overrides)
    _show_outcome(result.outcome)
    table(
        ["at the full budget", result.unit, ""],
        [[arm, f"{score:.4f}", "<- best" * (arm == result.best)] for arm, score in result.scores.items()],
    )
    rows = [
        [
            one.method,
            one.pick,
            f"{one.regret:.4f}",
            f"{one.standard_error:.4f}" if one.standard_error is not None else "",
            flops(one.flops),
            percent(one.flops / result.brute_force_flops),
        ]
        for one in result.rivals
    ]
    table(["method", "pick", "regret", "standard error", "FLOPs", "of brute force"], rows)


def export(arguments: Namespace) -> None:
    result = api.export(arguments.config, *arguments.overrides)
    tiers = result.manifest["tiers"].items()
    table(
        ["tier", "records", "tokens"],
        [[name, f"{counts['records']:,}", short(counts["tokens"])] for name, counts in tiers],
    )
    say([f"Exported at {result.manifest['arm']} to {redact(str(result.folder))}", *result.notes])


def fit(arguments: Namespace) -> None:
    result = api.fit(arguments.runs, *arguments.overrides)
    show_map(result.budget_map)
    if result.decision:
        show_decision(result.decision)
    say(result.summary)


def ui(arguments: Namespace) -> None:
    api.ui(arguments.config, *arguments.overrides, port=arguments.port)
