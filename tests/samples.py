"""Small files, slow obvious counts, and a trainer that takes milliseconds."""

import gzip
import json
import os
import time
import zlib
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

TESTS = Path(__file__).parent


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    data = "".join(json.dumps(record) + "\n" for record in records).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def read_jsonl(*paths):
    opened = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in paths)
    return [json.loads(line) for data in opened for line in data.splitlines() if line.strip()]


def ids_by_tier(export):
    import pandas as pd

    def ids(file):
        return pd.read_parquet(file)["id"] if file.suffix == ".parquet" else [one["id"] for one in read_jsonl(file)]

    tiers = export.manifest["tiers"]
    return {tier: {name for file in (export.folder / tier).rglob("*.*") for name in ids(file)} for tier in tiers}


def snapshot(*folders):
    return {file: file.read_bytes() for folder in folders for file in folder.rglob("*") if file.is_file()}


def token_counts(tokenizer_file, texts):
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return [len(found) for found in tokenizer.encode_batch(list(texts), add_special_tokens=False)]


def yields(plan):
    return [(arm.id, arm.documents, arm.unique_tokens) for arm in plan.all_arms]


def scores_of(plan):
    import pyarrow.parquet as pq

    tables = [pq.read_table(next(iter(table.scores.values()))) for table in plan.scored.shard_tables]
    return np.concatenate([table["score"].to_numpy() for table in tables])


def bigram_trainer(trial):
    """A smoothed bigram model: it learns from the right text, and gains nothing from repeats."""
    if log := os.environ.get("TRAINER_LOG"):
        time.sleep(float(os.environ.get("TRAINER_SECONDS", 0)))
        with open(log, "a") as file:
            text = zlib.crc32(Path(trial["token_file"]).read_bytes())
            file.write(f"{trial['seed']}-{text} {os.environ.get('NODE_NAME', '')}\n")
    tokens, size = np.fromfile(trial["token_file"], trial["token_dtype"]), trial["vocab_size"]
    counts = np.full((size, size), 0.02)
    np.add.at(counts, (tokens[:-1], tokens[1:]), 1)
    bits = -np.log2(counts / counts.sum(axis=1, keepdims=True))
    metrics = {"tokens_trained": len(tokens)}
    for name, evaluation in trial["evaluations"].items():
        if "token_file" in evaluation:
            held = np.fromfile(evaluation["token_file"], trial["token_dtype"])
            metrics[name] = bits[held[:-1], held[1:]].sum() / evaluation["bytes"]
        else:
            metrics[name] = len(np.unique(tokens)) / size
    return metrics
