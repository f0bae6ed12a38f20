"""Train the backtests' runs on real text: each pool's sweeps, and then every arm at the full budget.

    python benchmarks/backtest.py DATA WORK [--seeds 3] [--pools whole equal third ...]

DATA is laid out as docs/evidence.md describes. Run again, it resumes. On two cores a pool takes about ten minutes for
its sweeps, and as long again for each seed. Its rows replace those in results/backtest_runs.csv, which calibration.py
judges.
"""

import argparse
import gzip
import logging
import random
from pathlib import Path

import pandas as pd
from copied_pages import write_pool
from whole_documents import write_scored

import keepline

BUDGET = {"params": 458_752, "tokens": 10_000_000}
LONG_BUDGET = {"params": 946_176, "tokens": 19_000_000}
# Tokens, as a multiple of the budget. docs/evidence.md says what each pool holds.
POOLS = {"whole": None, "equal": 1.0, "third": 1 / 3, "tenth": 0.1, "mixed": 1.0}
POOLS |= {"qa-whole": None, "qa-equal": 1.0, "qa-third": 1 / 3, "stop-words": 1.0, "copies": None, "long": None}
SHARES = ["85%", "70%", "50%", "30%"]
FIRST_TARGETS = ("news", "wikitext", "lambada")
RUNS = Path(__file__).with_name("results") / "backtest_runs.csv"


def targets(data: Path) -> dict[str, dict]:
    return {
        "news": {"path": data / "eval" / "bbc_news.jsonl.gz"},
        "wikitext": {"path": data / "eval" / "wiki.test.raw"},
        "lambada": {"path": data / "eval" / "lambada_openai.jsonl", "text_field": "context"},
        "piqa": {"path": data / "eval" / "piqa.jsonl"},
        "stackexchange": {"path": data / "other" / "stackexchange.jsonl.gz"},
        "code": {"path": data / "other" / "code_github.jsonl.gz"},
    }


def shuffled_lines(*folders: Path) -> list[bytes]:
    files = [file for folder in folders for file in sorted(folder.iterdir())]
    lines = [line for file in files for line in gzip.decompress(file.read_bytes()).splitlines(True)]
    random.Random(0).shuffle(lines)
    return lines


def by_classifier(config: dict, reference: Path) -> dict:
    scored = write_scored(config["corpus"]["path"], reference, "classifier", config["out"].with_suffix(".scored.jsonl"))
    cut = {"score": {"column": "classifier"}, "keep": "above", "thresholds": SHARES}
    return config | {"corpus": {"path": scored}, "filter": cut}


def config_of(pool: str, data: Path, work: Path) -> dict:
    """U and D are counted in the full-budget model's own vocabulary. One 32k tokenizer scores every web pool."""
    whole = {
        "out": work / "whole",
        "corpus": {"path": data / "web"},
        "tokenizer": {"vocab_size": 2047},
        "filter": {"score": {"tokens_per_char": "fit"}, "thresholds": [0.31, 0.27, 0.25, 0.235]},
        "budget": BUDGET,
        "eval": targets(data),
        "sweep": {"flops": 3.6e13, "map": False, "search_again": True},
        "audit": {"documents": 0},
    }
    plan, web = keepline.plan(whole), shuffled_lines(data / "web")
    mixture = shuffled_lines(data / "web", data / "other")
    own = whole | {"out": work / pool}
    first = own | {"eval": {name: whole["eval"][name] for name in FIRST_TARGETS}}
    by_ratio = whole["filter"] | {"score": {"tokens_per_char": plan.scored.scorers["tokens_per_char"]._file}}
    by_words = {"score": {"python": f"{Path(__file__).resolve().with_name('stop_words.py')}:score"}, "keep": "above"}

    def sample(lines: list[bytes]) -> dict:
        if share := POOLS[pool]:
            file = work / f"{pool}.jsonl"
            file.write_bytes(b"".join(lines[: round(len(web) * share * plan.all_arms[0].epochs)]))
        return {"corpus": {"path": file if share else data / "web"}}

    if pool == "mixed":
        prose = {name: one for name, one in targets(data).items() if one["path"].parent != data / "other"}
        return by_classifier(own | sample(mixture) | {"eval": prose}, data / "curated")
    if pool.startswith("qa-"):
        return by_classifier(first | sample(web[::-1]), data / "other" / "stackexchange.jsonl.gz")
    if pool == "stop-words":
        return first | sample(mixture[::-1]) | {"filter": by_words | {"thresholds": SHARES}}
    if pool == "copies":
        copied = write_pool(web, work / "copied-pages")
        cuts = by_words | {"thresholds": [0.07, 0.145, copied]}
        return first | {"corpus": {"path": work / "copied-pages"}, "filter": cuts}
    if pool == "long":
        return first | {"filter": by_ratio | {"thresholds": [0.31, 0.27, 0.235]}, "budget": LONG_BUDGET}
    return whole if pool == "whole" else (first if pool == "tenth" else own) | sample(web) | {"filter": by_ratio}


def judged_by(config: dict, target: str) -> dict:
    """A study begins with the first targets, so theirs is the overlap that is kept out of training."""
    names = FIRST_TARGETS if target in FIRST_TARGETS else config["eval"]
    return config | {"eval": {name: config["eval"][name] | {"weight": int(name == target)} for name in names}}


def scenario(config: dict, target: str, seeds: int) -> pd.DataFrame:
    """Every run behind one backtest."""
    keepline.run(judged_by(config, target))
    result = keepline.backtest(judged_by(config, target), f"sweep.backtest_seeds={seeds}")
    print(target, *result.outcome.summary, result.table.to_string(), sep="\n")
    runs = pd.concat([result.outcome.trials, pd.read_csv(config["out"] / "backtest.csv")])
    arms = {arm.id: arm for arm in result.outcome.plan.all_arms}
    return runs.assign(
        share=[arms[name].share for name in runs.arm], copies=[arms[name].copies.pool for name in runs.arm]
    )


def store(pool: str, runs: pd.DataFrame) -> None:
    """Put this pool's rows in place of its old ones."""
    old = pd.read_csv(RUNS)
    new = runs.groupby(["trial", "role"], sort=False, as_index=False).first().drop(columns=["trial", "seconds"])
    table = pd.concat([old[old.pool != pool], new.assign(pool=pool)])
    table = table.sort_values("pool", key=lambda pools: pools.map(list(POOLS).index), kind="stable")
    table.to_csv(RUNS, index=False, float_format="%.6g")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="at the full budget")
    parser.add_argument("--pools", nargs="+", choices=POOLS, default=list(POOLS))
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("keepline").setLevel(logging.INFO)

    data, work = arguments.data.resolve(), arguments.work.resolve()
    for pool in arguments.pools:
        config = config_of(pool, data, work)
        store(pool, pd.concat([scenario(config, name, arguments.seeds) for name in config["eval"]]))


if __name__ == "__main__":
    main()
