"""How time and memory grow with the size and shape of a corpus."""

import resource
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
import psutil
from timing import BY_COLUMN, CORES, Bench, command, timed

AGAIN = ("filter.thresholds=[0.3, 0.6, 20%]", "budget.flops=1e16")


def _peak(*words: object) -> str:
    """A command's time, and the memory of its largest process."""
    started, most = time.perf_counter(), 0
    process = psutil.Popen(
        [sys.executable, "-m", "keepline", *map(str, words)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        try:
            most = max(most, *(one.memory_info().rss for one in (process, *process.children())))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    assert process.wait() == 0
    return f"{time.perf_counter() - started:.0f} s in {most / 1e9:.2f} GB"


def many_documents(bench: Bench) -> None:
    """Documents of one distinct number each, a million to a Parquet file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    importing, _ = timed(subprocess.run, [sys.executable, "-c", "import keepline"])
    print(f"keepline --help: {command('--help'):.2f} s; import keepline: {importing:.2f} s")
    command("plan", config := bench.config("replan", bench.corpus(), filter=BY_COLUMN, audit={}))
    print(f"the real text: a new threshold and budget {command('plan', config, *AGAIN):.1f} s")
    for millions in (1, 10):
        (folder := bench.work / f"many-{millions}").mkdir()
        for index in range(millions):
            texts = pa.array(np.arange(index * 10**6, (index + 1) * 10**6)).cast(pa.string())
            pq.write_table(
                pa.table({"text": texts, "q": np.random.default_rng(index).random(10**6)}), folder / f"{index}.parquet"
            )
        config = bench.config(folder.name, folder, filter=BY_COLUMN, audit={})
        first, again = (
            _peak("plan", config, "corpus.dedup=exact"),
            command("plan", config, "corpus.dedup=exact", *AGAIN),
        )
        export = _peak("export", config, "corpus.dedup=exact", "export.threshold=0.5")
        print(f"{millions}M documents: a first plan {first}; a new threshold and budget {again:.1f} s; export {export}")


def large_files(bench: Bench) -> None:
    """100 MB of real text as one document, with an evaluation to look for in it; and then as the evaluation."""
    text = "\n".join(one["text"] for one in bench.records).encode()[: 10**8].decode(errors="ignore")
    large, news = (
        bench.corpus("large", [{"text": text}, *bench.records[:8]], 1),
        bench.data / "eval" / "bbc_news.jsonl.gz",
    )
    for name, corpus, target in (("document", large, news), ("evaluation", news, large)):
        config = bench.config(f"large-{name}", corpus, audit={}, eval={"target": str(target)})
        print(f"a plan with a 100 MB {name}: {_peak('plan', config)}")


def _corpora(bench: Bench) -> dict[str, tuple[list[dict], int]]:
    records = bench.records
    texts = [one["text"] for one in records]
    return {
        "a tenth": (records[::10], 8),
        "8 files": (records, 8),
        "1 file": (records, 1),
        "3,000 files": (records, 3000),
        "tiny documents": ([{"text": text[at : at + 120]} for text in texts for at in range(0, len(text), 120)], 8),
        "16 documents": ([{"text": "\n".join(texts[start::16])} for start in range(16)], 8),
    }


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def shapes(bench: Bench) -> None:
    """Each command finds the steps before it done, and so times start-up and one step more."""
    import keepline

    target = f"eval.news={bench.data / 'eval' / 'bbc_news.jsonl.gz'}"
    steps = {
        "score": ("plan",),
        "replan": ("plan", "filter.thresholds=[0.3, 20%]"),
        "audit": ("plan", "audit.documents=4000"),
        "near": ("plan", "corpus.dedup=near"),
        "substring": ("plan", "corpus.dedup=substring"),
        "overlap, export": ("export", target, "export.threshold=70%"),
        "fit, score": ("plan", "tokenizer=fit"),
    }

    def row(label: str, name: str, cell: Callable[..., str]) -> None:
        config = bench.config(label, bench.work / name)
        print(
            label,
            *(cell(verb, config, "corpus.dedup=exact", *rest) for verb, *rest in steps.values()),
            sep=" | ",
            flush=True,
        )

    def by_command(*words: object) -> str:
        before, seconds = _cpu_seconds(), command(*words)
        return f"{seconds:.1f} ({(_cpu_seconds() - before) / seconds / CORES:.0%})"

    print("seconds (cores busy)", *steps, sep=" | ")
    for name, (records, shards) in _corpora(bench).items():
        bench.corpus(name, records, shards)
        row(name, name, by_command)
    for name in ("a tenth", "8 files"):
        row(f"{name}, from Python", name, lambda verb, *rest: f"{timed(getattr(keepline, verb), *rest)[0]:.1f}")
