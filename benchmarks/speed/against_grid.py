"""From corpus to decision: keepline against a script that trains every threshold on three seeds.

The script filters with datatrove and trains with the transformers Trainer. It is handed its tokenizers and its
evaluation's tokens, and keepline makes its own. The real run is that of the backtests' `whole` pool.
"""

import os
import runpy
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from against_datatrove import datatrove
from against_trainer import EXAMPLE
from timing import CORES, Bench, command, timed

THRESHOLDS, SEEDS, PARAMS = (np.inf, 0.31, 0.27, 0.25, 0.235), 3, 114_688
REAL_RUNS = Path(__file__).parents[1] / "results" / "backtest_runs.csv"


def _scoring(tokenizer: str, folder: Path) -> list:
    from datatrove.pipeline.tokens import TokensCounter
    from datatrove.pipeline.writers import JsonlWriter

    return [TokensCounter(tokenizer, batch_size=256), JsonlWriter(str(folder))]


def _tokenising(threshold: float, rate: float, tokenizer: str, folder: Path) -> list:
    from datatrove.pipeline.filters import LambdaFilter, SamplerFilter
    from datatrove.pipeline.tokens import DocumentTokenizer

    cut = LambdaFilter(lambda one: one.metadata["token_count"] / len(one.text) <= threshold)
    return [cut, SamplerFilter(rate, 0), DocumentTokenizer(str(folder), tokenizer, eos_token="<end>", seed=0)]


def _train(trial: dict) -> float:
    return runpy.run_path(str(EXAMPLE))["train"](trial)["news"]


def _grid(corpus: Path, work: Path, scoring: str, feeding: str, trial: dict) -> float:
    """The threshold of the lowest mean loss."""
    from keepline.sweep.execution.ray_backend import LOCAL_ENVIRONMENT

    (_, total), trials = datatrove(corpus, partial(_scoring, scoring, work / "scored")), []
    length = trial["sequence_length"]
    for threshold in THRESHOLDS:
        # Enough for the strictest cut, which keeps about a quarter.
        steps = partial(_tokenising, threshold, 3.5 * trial["tokens"] / total, feeding, folder := work / str(threshold))
        datatrove(work / "scored", steps)
        tokens = np.concatenate([np.fromfile(file, "<u2") for file in sorted(folder.glob("*.ds"))])
        for seed in range(SEEDS):
            windows = np.random.default_rng(seed).permutation(
                tokens[: len(tokens) // length * length].reshape(-1, length)
            )
            assert windows.size >= trial["tokens"]
            windows.ravel()[: trial["tokens"]].tofile(file := folder / f"{seed}.bin")
            trials.append(trial | {"token_file": file, "seed": seed, "folder": str(folder)})
    environment = mock.patch.dict(os.environ, LOCAL_ENVIRONMENT | {"OMP_NUM_THREADS": "1"})
    with environment, ProcessPoolExecutor(CORES, get_context("spawn")) as pool:
        return THRESHOLDS[np.reshape(list(pool.map(_train, trials)), (-1, SEEDS)).mean(axis=1).argmin()]


def _handed(config: Path, work: Path) -> tuple[str, str, dict]:
    """The study's scoring tokenizer and that of its proxies, and a trial like theirs."""
    from tokenizers import Tokenizer

    import keepline
    from keepline.filtering.text.tokenizer_files import shrink
    from keepline.trainers.recipe import Recipe

    plan = keepline.plan(config)
    rung, scoring, (news,) = plan.outline.ladder.top, plan.scored.scorers["tokens_per_char"]._file, plan.evaluations
    shape, texts = rung.shape, [item["text"] for item in news.items[: news.count(rung.tokens)]]
    feeding = Tokenizer.from_file(shrink(scoring, shape.vocab - 1))
    feeding.add_special_tokens(["<end>"])
    feeding.save(str(work / "feeding.json"))
    np.array([id for one in feeding.encode_batch(texts) for id in (*one.ids, shape.end_token)], "<u2").tofile(
        work / "news"
    )
    trial = {"tokens": rung.tokens, "token_dtype": "<u2", "learning_rate": 0.012, "weight_decay": 0.0}
    trial |= {"width": shape.width, "layers": shape.layers, "vocab_size": shape.vocab, "end_token": shape.end_token}
    trial |= {"sequence_length": Recipe().context(shape), "batch_tokens": Recipe().batch(shape, rung.tokens)}
    trial |= {"evaluations": {"news": {"token_file": work / "news", "bytes": len("".join(texts).encode())}}}
    return scoring, str(work / "feeding.json"), trial


def decision(bench: Bench) -> None:
    config = bench.config(
        "decision",
        web := bench.data / "web",
        corpus={"path": str(web)},
        tokenizer={"vocab_size": 2047},
        filter={"score": {"tokens_per_char": "fit"}, "thresholds": list(THRESHOLDS[1:])},
        budget={"params": 458_752, "tokens": 10_000_000},
        eval={"news": str(bench.data / "eval" / "bbc_news.jsonl.gz")},
        trainer={"params": PARAMS},
        audit={},
    )
    ours, picked = command("run", config), bench.read("decision", "decision.json")["threshold"] or np.inf
    trials = pd.read_csv(bench.work / "decision-study" / "trials.csv")
    (work := bench.work / "grid").mkdir()
    theirs, best = timed(_grid, web, work, *_handed(config, work))
    real = pd.read_csv(REAL_RUNS).query("pool == 'whole' and role == 'backtest'").fillna({"threshold": np.inf})
    regrets = (losses := real.groupby("threshold").news.mean()) / losses.min() - 1
    print(
        f"decision: {theirs / ours:.1f}x ({ours:.0f} s against {theirs:.0f} s). keepline ran {len(trials)} trials, "
        f"and {trials[trials.role == 'map'].seconds.sum() / CORES:.0f} s went to the map. It picked {picked}, with a "
        f"regret of {regrets[picked]:.2%}; the grid picked {best}, with {regrets[best]:.2%}"
    )
