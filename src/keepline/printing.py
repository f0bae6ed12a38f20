"""Each command: call the API, and print the result."""

from argparse import Namespace
from pathlib import Path

from keepline import api
from keepline.errors import InputError, log, redact
from keepline.quantities import flops, percent, short
from keepline.sweep.commands.demo import ABOUT, write_demo
from keepline.sweep.commands.outcome import Outcome
from keepline.sweep.config.loading import load_config
from keepline.sweep.config.settings import Config
from keepline.sweep.planning.plan import Plan
from keepline.sweep.reporting import summary
from keepline.sweep.reporting.terminal import say, show_decision, show_map, show_plan, show_sources, table
from keepline.sweep.study.store import Files

WARNINGS_SHOWN = 6


def _config(arguments: Namespace) -> Config:
    return load_config(arguments.config, arguments.overrides)


def _show_plan(config: Config, plan: Plan) -> None:
    say(summary.about_corpus(config, plan))
    show_plan(plan)
    say(plan.audit.warnings[:WARNINGS_SHOWN] if plan.audit else [])


def _show_outcome(config: Config, outcome: Outcome) -> int:
    _show_plan(config, outcome.plan)
    if outcome.budget_map:
        show_map(outcome.budget_map)
    show_decision(outcome.decision)
    show_sources("source, under the pick", outcome.decision.pick)
    say(outcome.remarks)
    say([*outcome.answer, f"Report: {Files.under(config.out).report}"])
    return int(outcome.decision.diverged > 0)


def demo(arguments: Namespace) -> int:
    log.info(ABOUT)
    config = load_config(write_demo(Path(arguments.folder)), arguments.overrides)
    return _show_outcome(config, api.run(config))


def _named_paths(words: list[str]) -> str | dict[str, str]:
    """One word is a path, whatever it holds: a partition's folder has a `=` too."""
    if len(words) == 1:
        return words[0]
    named = {name: path for name, _, path in (word.partition("=") for word in words)}
    if len(named) < len(words) or not all(named) or not all(named.values()):
        raise InputError(
            "give one folder or quoted glob, or name each of several sources, as in web=fineweb/ code=stack/"
        )
    return named


def init(arguments: Namespace) -> None:
    found = api.init(_named_paths(arguments.paths), arguments.output, arguments.eval)
    fields = [
        ("text", found.text_field),
        ("source", found.source_field),
        ("language", found.language_field),
        ("partitions", ", ".join(found.partitions)),
        ("side files", redact(", ".join(found.side_files))),
        ("score", found.score),
        ("numbers to cut on", ", ".join(found.score_fields[:12])),
    ]
    table(["found", ""], [[what, name] for what, name in fields if name])
    target = f" and name a target under `eval`: your own held-out text, or one of {', '.join(found.targets)}"
    say(
        [
            f"Wrote {found.path}. Set your real budget{'' if arguments.eval else target}.",
            f"Then: keepline plan {found.path}",
        ]
    )


def plan(arguments: Namespace) -> None:
    _show_plan(config := _config(arguments), made := api.plan(config))
    show_sources("source, with no filter", made.all_arms[0])
    say([*summary.about_sweep(made), *summary.about_map(made), f"Report: {Files.under(config.out).report}"])


def run(arguments: Namespace) -> int:
    return _show_outcome(config := _config(arguments), api.run(config))


def resubmit(arguments: Namespace) -> None:
    overrides = [word for word in arguments.overrides if "=" in word]
    api.resubmit(arguments.config, *overrides, trials=[word for word in arguments.overrides if "=" not in word])


def map(arguments: Namespace) -> None:
    show_map(fitted := api.budget_map(config := _config(arguments)))
    say([summary.about_point(fitted.at(config.budget.resolve().tokens))])


def backtest(arguments: Namespace) -> None:
    result = api.backtest(config := _config(arguments))
    _show_outcome(config, result.outcome)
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
    table(["method", "pick", "lost to the best", "standard error", "FLOPs", "of training all in full"], rows)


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
    show_decision(result.decision)
    say(result.remarks)
    say([*result.answer, f"Report: {result.report}"])


def ui(arguments: Namespace) -> None:
    api.ui(arguments.config, *arguments.overrides, port=arguments.port)


def doctor(arguments: Namespace) -> int:
    checkup = api.doctor()
    table(["check", "", ""], [[one.name, "ok" if one.passed else "FAILED", one.found] for one in checkup.findings])
    say(["All is well." if checkup.passed else "Do not trust this machine's results until the failed checks pass."])
    return int(not checkup.passed)
