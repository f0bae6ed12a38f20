"""keepline and its peers side by side, on the same cores and inputs. Run it on an idle machine.

    python benchmarks/speed.py DATA [bpe] [lowercased] [wordpiece] [export] [replan]

Each part checks that the two results agree, then prints their ratio.
"""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

CORES = len(os.sched_getaffinity(0))
SHARDS = 8
THRESHOLD = 0.25


def timed(work: Callable[[], object]) -> tuple[float, object]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def command(*words: object) -> float:
    return timed(
        lambda: subprocess.run([sys.executable, "-m", "keepline", *map(str, words)], check=True, capture_output=True)
    )[0]


def write_config(work: Path, name: str, **settings: object) -> Path:
    config = {
        "out": name,
        "corpus": {"path": "corpus", "dedup": "none"},
        "budget": {"flops": 1e15},
        "audit": {"documents": 0},
    }
    (work / f"{name}.yaml").write_text(yaml.safe_dump(config | settings))
    return work / f"{name}.yaml"


def records_in(file: Path) -> list[dict]:
    return list(map(json.loads, gzip.decompress(file.read_bytes()).splitlines()))


def write_corpus(data: Path, work: Path) -> None:
    """All the distinct real text that there is, in even shards, each record with a random stored score."""
    files = [file for folder in ("web", "curated", "other") for file in sorted((data / folder).iterdir())]
    generator = random.Random(0)
    records = [record for file in files for record in records_in(file)]
    generator.shuffle(records)
    lines = [
        json.dumps({"id": one["id"], "text": one["text"], "q": generator.random()}, ensure_ascii=False) + "\n"
        for one in records
    ]
    for folder, chosen in (("corpus", lines), ("tiny", lines[:SHARDS])):
        (work / folder).mkdir()
        for index in range(SHARDS):
            (work / folder / f"{index}.jsonl.gz").write_bytes(gzip.compress("".join(chosen[index::SHARDS]).encode(), 6))
    size = sum(len(one["text"].encode()) for one in records)
    print(f"{size / 1e6:.0f} MB of text, {len(records):,} documents, {CORES} cores")


def datatrove_rank(folder: Path, tokenizer: str | None, output: Path | None, rank: int) -> int:
    from datatrove.pipeline.filters import LambdaFilter
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import TokensCounter
    from datatrove.pipeline.writers import JsonlWriter
    from loguru import logger

    logger.remove()
    os.environ["RAYON_NUM_THREADS"] = "1"
    steps: list = [JsonlReader(str(folder))]
    if tokenizer:
        # The filter passes everything, so that the two totals can be compared.
        steps += [
            TokensCounter(tokenizer, batch_size=256),
            LambdaFilter(lambda one: one.metadata["token_count"] / len(one.text) <= 99),
        ]
    if output:
        dropped = JsonlWriter(str(output / "lower"))
        steps += [LambdaFilter(lambda one: one.metadata["q"] >= 0.5, dropped), JsonlWriter(str(output / "kept"))]
    stream = None
    for step in steps:
        stream = step(stream, rank, CORES)
    return sum(one.metadata.get("token_count", 1) for one in stream)


def datatrove(folder: Path, tokenizer: str | None = None, output: Path | None = None) -> tuple[float, object]:
    def work() -> int:
        with ProcessPoolExecutor(CORES, get_context("spawn")) as pool:
            return sum(
                pool.map(
                    datatrove_rank, *zip(*[(folder, tokenizer, output, rank) for rank in range(CORES)], strict=True)
                )
            )

    return timed(work)


def scoring(name: str, settings: dict, work: Path) -> None:
    from keepline.filtering import tokenizer_files

    texts = [record["text"][:8000] for record in records_in(work / "corpus" / "0.jsonl.gz")]
    reading = datatrove(work / "corpus")[0] - datatrove(work / "tiny")[0]
    tokenizer_files.fit(tokenizer_files.TokenizerSettings(**settings), texts).save(file := str(work / f"{name}.json"))
    config = write_config(work, name, tokenizer=file, filter={"thresholds": [THRESHOLD]})
    ours, our_start = command("plan", config), command("plan", config, "corpus.path=tiny", f"out={name}-tiny")
    (theirs, tokens), their_start = datatrove(work / "corpus", file), datatrove(work / "tiny", file)[0]
    assert tokens == json.loads((work / name / "plan.json").read_text())["arms"][0]["unique_tokens"]
    print(
        f"scoring, {name}: {theirs / ours:.1f}x ({ours:.1f} s against {theirs:.1f} s); less start-up of "
        f"{our_start:.1f} s and {their_start:.1f} s, {(theirs - their_start) / (ours - our_start):.1f}x, "
        f"which is {(ours - our_start) / reading:.1f} times datatrove's reading and parsing alone"
    )


def export(work: Path) -> None:
    config = write_config(
        work, "export", tokenizer={"vocab_size": 1000}, filter={"score": {"column": "q"}, "keep": "above"}
    )
    command("plan", config)
    ours = command("export", config, "export.threshold=0.5")
    theirs, kept = datatrove(work / "corpus", output=work / "datatrove")
    assert kept == json.loads((work / "export" / "export" / "manifest.json").read_text())["tiers"]["kept"]["records"]
    print(f"export: {theirs / ours:.1f}x ({ours:.1f} s against {theirs:.1f} s)")


def replan(work: Path) -> None:
    print(f"keepline --help: {command('--help'):.2f} s")
    (work / "many").mkdir()
    generator = np.random.default_rng(0)
    for index in range(10):
        texts = pa.array(np.arange(index * 10**6, (index + 1) * 10**6)).cast(pa.string())
        pq.write_table(pa.table({"text": texts, "q": generator.random(10**6)}), work / "many" / f"{index}.parquet")
    for name, label in (("corpus", "the real text"), ("many", "10 million tiny documents")):
        by_column = {"score": {"column": "q"}, "keep": "above"}
        config = write_config(
            work, f"re-{name}", corpus={"path": name}, tokenizer={"vocab_size": 1000}, filter=by_column, audit={}
        )
        first, again = (
            command("plan", config),
            command("plan", config, "filter.thresholds=[0.3, 0.6, 20%]", "budget.flops=1e16"),
        )
        print(f"{label}: a first plan, with fitting and audit, {first:.1f} s; a new threshold and budget {again:.1f} s")


TOKENIZERS = {"bpe": {}, "lowercased": {"lowercase": True}, "wordpiece": {"model": "wordpiece"}}
PARTS = {name: partial(scoring, name, one) for name, one in TOKENIZERS.items()} | {"export": export, "replan": replan}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(Path(sys.argv[1]), Path(scratch))
        for part in sys.argv[2:] or PARTS:
            PARTS[part](Path(scratch))
