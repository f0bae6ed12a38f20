"""The command line. docs/config.md lists its exit statuses."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence

from keepline.errors import InputError, TrialsFailed, TrialsPending, printable, redact

WITH_CONFIG = {
    "plan": "score the corpus and show what each threshold leaves, and what `run` would cost; trains nothing",
    "run": "plan, train small test models, decide and report; run again, it resumes",
    "resubmit": "run trainer.submit again for waiting trials, named after the config, whose jobs were lost",
    "map": "show a finished study's best threshold at other budgets; trains nothing",
    "backtest": "train every candidate at the full budget and report how good the pick was",
    "export": "write the corpus in tiers at the chosen threshold",
    "ui": "open MLflow on this study",
}


def _parser() -> argparse.ArgumentParser:
    about = "Choose a pretraining filter's threshold for your compute budget, by measurement."
    parser = argparse.ArgumentParser(prog="keepline", description=about)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(
        name: str, summary: str, overrides: str | None = "settings that replace the config's"
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        if name in WITH_CONFIG:
            command.add_argument("config", metavar="CONFIG", help="a YAML file, or the name of a ready config")
        if name == "fit":
            command.add_argument(
                "runs", metavar="RUNS", help="a CSV file with a row for each run, or mlflow:EXPERIMENT"
            )
        if overrides:
            command.add_argument("overrides", nargs="*", default=[], metavar="dotted.key=value", help=overrides)
        return command

    demo = add("demo", "run the main job on a small built-in corpus")
    demo.add_argument("--folder", default="keepline-demo", help="where to work (default: %(default)s)")
    init = add("init", "look at a corpus and write a commented config to start from", None)
    init.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a file, folder, glob, URL or hf:owner/name; or several sources, each as NAME=PATH",
    )
    init.add_argument("-o", "--output", default="keepline.yaml", help="the config to write (default: %(default)s)")
    init.add_argument("--eval", help="held-out target text, or the name of a public set such as wikitext2")
    for name, summary in WITH_CONFIG.items():
        command = add(name, summary)
    command.add_argument("--port", type=int, default=5000, help="default: %(default)s")
    add("fit", "decide from runs that you already have", "metric, higher_is_better, columns.*, budget.* and more")
    add("doctor", "check the install and the device, and measure its speed", None)
    return parser


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(redact(record.getMessage()))


def _fail(message: str, status: int) -> int:
    print(f"keepline: {printable(redact(message))}", file=sys.stderr)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    # argparse stops collecting overrides at an option such as --port.
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    arguments.overrides = [*getattr(arguments, "overrides", []), *rest]

    handler, log = logging.StreamHandler(sys.stderr), logging.getLogger("keepline")
    handler.setFormatter(_Plain())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from keepline import printing

        return int(getattr(printing, arguments.command)(arguments) or 0)
    except InputError as error:
        return _fail(str(error), 2)
    except TrialsPending as error:
        return _fail(str(error), 3)
    except TrialsFailed as error:
        return _fail(str(error), 1)
    except (OSError, MemoryError) as error:
        return _fail(
            f"{str(error) or 'out of memory'}. Finished work is kept; mend this and run the same command to continue", 1
        )
    except KeyboardInterrupt:
        return (
            0
            if arguments.command == "ui"
            else _fail("stopped. Finished work is kept; run the same command to continue", 130)
        )
