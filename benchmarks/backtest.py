"""Backtests on real web text: four pool sizes by three targets, at 0.46M parameters and 10M tokens.

    python benchmarks/backtest.py DATA WORK [--seeds 3] [--pools whole equal third tenth]

DATA holds web/ and eval/ as docs/evidence.md describes. Run again, it resumes. On two cores a pool takes about a
quarter of an hour for its sweeps, and as long again for each seed. Its rows replace those in results/.
"""

import argparse
import gzip
import logging
import random
from pathlib import Path

import pandas as pd

import keepline
from keepline.sweep.charts import budget_map, to_png

BUDGET = {"params": 458_752, "tokens": 10_000_000}
POOLS = {"whole": None, "equal": 1.0, "third": 1 / 3, "tenth": 0.1}  # tokens, as a multiple of the budget
RESULTS = Path(__file__).with_name("results")


def targets(data: Path) -> dict[str, dict]:
    return {
        "news": {"path": data / "eval" / "bbc_news.jsonl.gz"},
        "wikitext": {"path": data / "eval" / "wiki.test.raw"},
        "lambada": {"path": data / "eval" / "lambada_openai.jsonl", "text_field": "context"},
    }


def configs(data: Path, work: Path) -> dict[str, dict]:
    """U and D are counted in the full-budget model's own vocabulary. One 32k tokenizer scores every pool."""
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
    plan = keepline.plan(whole)
    scorer = {"tokens_per_char": plan.scored.corpus.tokenizer(plan.config.filter.score.tokenizer)}
    lines = [
        line
        for file in sorted((data / "web").iterdir())
        for line in gzip.decompress(file.read_bytes()).splitlines(True)
    ]
    random.Random(0).shuffle(lines)
    made = {"whole": whole}
    for pool, multiple in POOLS.items():
        if multiple:
            file = work / f"{pool}.jsonl"
            file.write_bytes(b"".join(lines[: round(len(lines) * multiple * plan.all_arms[0].epochs)]))
            made[pool] = whole | {
                "out": work / pool,
                "corpus": {"path": file},
                "filter": whole["filter"] | {"score": scorer},
            }
    return made


def check_map(whole: dict, runs: pd.DataFrame) -> None:
    """Fit the map on the whole pool alone, and ask it about the epochs at which the smaller pools were trained."""
    outcome = keepline.run(whole, "sweep.map=true", "sweep.flops=4.9e13")
    fitted = outcome.budget_map
    (RESULTS.parents[1] / "docs" / "budget-map.png").write_bytes(to_png(budget_map(fitted, BUDGET["tokens"])))
    print(
        *(f"from {point.tokens:.3g} tokens: {point.pick}, measured: {point.measured}" for point in fitted.ranges()),
        sep="\n",
    )
    for pool, own in runs[(runs.role == "backtest") & (runs.pool != "whole")].groupby("pool"):
        truth = own.groupby("arm").news.mean()
        point = fitted.at(own.epochs.min() * fitted.arms[0].unique_tokens)
        regret = truth[point.pick] - truth.min()
        print(f"{pool}: the map picks {point.pick}, the best is {truth.idxmin()}, regret {regret:.3f}")
        losses = pd.DataFrame({"map": point.losses, "full budget": truth})
        print((losses.loc["no-filter"] - losses).round(3).to_string())


def updated(name: str, parts: list[pd.DataFrame]) -> pd.DataFrame:
    """A table of results/, with these pools' rows in place of their old ones."""
    new, old = pd.concat(parts), pd.read_csv(RESULTS / name)
    table = pd.concat([old[~old.pool.isin(new.pool)], new])
    table = table.sort_values("pool", key=lambda pools: pools.map(list(POOLS).index), kind="stable")
    table.to_csv(RESULTS / name, index=False, float_format="%.6g")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, default=3, help="at the full budget")
    parser.add_argument("--pools", nargs="+", choices=POOLS, default=list(POOLS))
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("keepline").setLevel(logging.INFO)

    methods, runs = [], []
    studies = configs(arguments.data.resolve(), arguments.work.resolve())
    for pool in arguments.pools:
        config = studies[pool]
        for target in config["eval"]:
            result = keepline.backtest(config, f"eval.{target}.weight=1", f"sweep.backtest_seeds={arguments.seeds}")
            decision, best = result.outcome.decision, min(result.scores.values())
            leader = {"method": "the proxy's best mean", "pick": decision.leader, "flops": decision.flops_spent}
            table = pd.concat(
                [result.table, pd.DataFrame([leader | {"regret": result.scores[decision.leader] - best}])]
            )
            about = {"best": result.best, "verdict": decision.verdict, "tied": " ".join(decision.tied)}
            methods.append(table.assign(pool=pool, target=target, **about))
        runs.append(pd.read_csv(config["out"] / "backtest.csv").assign(pool=pool).drop(columns=["trial", "seconds"]))
    table, all_runs = updated("backtest.csv", methods), updated("backtest_runs.csv", runs)
    print(table.drop(columns="tied").to_string(index=False))
    for label, rows in (("nine scenarios", table[table.pool != "tenth"]), ("all scenarios", table)):
        print(label, rows.groupby("method")[["regret", "standard_error", "flops"]].mean().to_string(), sep="\n")
    check_map(studies["whole"], all_runs)


if __name__ == "__main__":
    main()
