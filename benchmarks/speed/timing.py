"""The inputs that the speed benchmarks share, and their clock."""

import gzip
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import yaml

CORES = len(os.sched_getaffinity(0))
SHARDS = 8
BY_COLUMN = {"score": {"column": "q"}, "keep": "above"}


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - started, result


def on_every_core(work: Callable[[int], Any]) -> list:
    """`work(rank)` in a new process for each core."""
    with ProcessPoolExecutor(CORES, get_context("spawn")) as pool:
        return list(pool.map(work, range(CORES)))


def command(*words: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "keepline", *map(str, words)], check=True, capture_output=True)
    return time.perf_counter() - started


def records_in(*files: Path) -> list[dict]:
    return [json.loads(line) for file in files for line in gzip.decompress(file.read_bytes()).splitlines()]


@dataclass
class Bench:
    data: Path
    work: Path

    @cached_property
    def records(self) -> list[dict]:
        """All the distinct real text that there is, each record with a random stored score."""
        files = [file for folder in ("web", "curated", "other") for file in sorted((self.data / folder).iterdir())]
        generator = random.Random(0)
        records = [{"id": one["id"], "text": one["text"], "q": generator.random()} for one in records_in(*files)]
        generator.shuffle(records)
        size = sum(len(one["text"].encode()) for one in records)
        print(f"{size / 1e6:.0f} MB of text, {len(records):,} documents, {CORES} cores")
        return records

    def corpus(self, name: str = "corpus", records: list[dict] | None = None, shards: int = SHARDS) -> Path:
        if not (folder := self.work / name).exists():
            folder.mkdir()
            lines = [json.dumps(one, ensure_ascii=False) + "\n" for one in records or self.records]
            for index in range(shards):
                (folder / f"{index}.jsonl.gz").write_bytes(gzip.compress("".join(lines[index::shards]).encode(), 4))
        return folder

    @property
    def tiny(self) -> Path:
        """A command on this is all start-up."""
        return self.corpus("tiny", self.records[:SHARDS])

    def tokenizer(self) -> str:
        from keepline.filtering.text import tokenizer_files

        if not (file := self.work / "tokenizer.json").exists():
            texts = [record["text"][:8000] for record in self.records[::SHARDS]]
            tokenizer_files.fit(tokenizer_files.TokenizerSettings(), texts).save(str(file))
        return str(file)

    def config(self, name: str, corpus: Path, /, **settings: object) -> Path:
        config = {"out": f"{name}-study", "corpus": {"path": str(corpus), "dedup": "none"}, "budget": {"flops": 1e15}}
        config |= {"tokenizer": settings.get("tokenizer") or self.tokenizer(), "audit": {"documents": 0}}
        (file := self.work / f"{name}.yaml").write_text(yaml.safe_dump(config | settings))
        return file

    def read(self, name: str, file: str) -> Any:
        return json.loads((self.work / f"{name}-study" / file).read_text())
