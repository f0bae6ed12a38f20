"""Every scorer in one real sweep on web text.

python benchmarks/scorers.py DATA WORK
"""

import gzip
import json
import logging
import math
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

from whole_documents import write_scored

import keepline
from keepline.sweep.reporting.sentences import gain_text


def letters(text: str) -> float:
    return sum(map(str.isalpha, text)) / len(text)


def records_in(*files: Path) -> list[dict]:
    return [json.loads(line) for file in files for line in gzip.decompress(file.read_bytes()).splitlines()]


def write_models(web: list[dict], wikipedia: list[dict], work: Path) -> None:
    """A fastText classifier of Wikipedia against the web, and a word-frequency model of Wikipedia for KenLM."""
    classes = {"hq": wikipedia[:1500], "cc": web[-1500:]}
    lines = [
        f"__label__{label} {' '.join(one['text'][:2000].split())}\n"
        for label, records in classes.items()
        for one in records
    ]
    random.Random(0).shuffle(lines)
    (work / "train.txt").write_text("".join(lines))
    train = "from fasttext import train_supervised as fit; fit('train.txt', dim=16, thread=12).save_model('ft.bin')"
    subprocess.run([sys.executable, "-c", train], cwd=work, check=True)
    counts = Counter(word for one in wikipedia[:1500] for word in one["text"].split() if word.isalpha())
    total = counts.total()
    words = [f"{math.log10(count / total):.4f}\t{word}\t0" for word, count in counts.most_common(20_000)]
    words += ["-7\t<unk>\t0", "-99\t<s>\t0", "-2\t</s>\t0"]
    head = f"\\data\\\nngram 1={len(words)}\nngram 2=1\n\n\\1-grams:\n"
    (work / "wiki.arpa").write_text(head + "\n".join(words) + "\n\n\\2-grams:\n-0.6\tof the\n\n\\end\\\n")


def write_sample(records: list[dict], file: Path) -> None:
    file.write_text("".join(json.dumps(one) + "\n" for one in records))


def sweep(data: Path, work: Path, web: list[dict]) -> None:
    """The two transformer models are slow on a CPU, so this is a sample, and they read the start of each page."""
    if not (work / "wiki.arpa").exists():
        write_models(web, records_in(data / "curated" / "wikipedia_en.jsonl.gz"), work)
    sample = [one | {"line_length": len(one["text"]) / (1 + one["text"].count("\n"))} for one in web[:350]]
    write_sample(sample, work / "sample.jsonl")
    write_scored(work / "sample.jsonl", data / "curated", "whole_documents", work / "sample.jsonl")
    (work / "attributes").mkdir(exist_ok=True)
    stops = [{"id": one["id"], "attributes": {"stops": one["text"].count(". ") / len(one["text"])}} for one in sample]
    write_sample(stops, work / "attributes" / "sample.jsonl")
    sentiment = {
        "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "label": "POSITIVE",
        "max_tokens": 48,
    }
    others = [
        {"score": {"column": "line_length"}, "keep": "above"},
        {"score": {"side_file": {"path": work / "attributes", "name": "stops"}}, "keep": "above"},
        {"score": {"fasttext": work / "ft.bin"}},
        {"score": {"classifier": data / "curated"}},
        {"score": {"column": "whole_documents"}, "keep": "above"},
        {"score": {"huggingface": sentiment}},
        {"score": {"perplexity": {"model": "distilbert/distilgpt2", "max_tokens": 48}}},
        {"score": {"kenlm": work / "wiki.arpa"}},
        {"score": {"python": f"{Path(__file__).resolve()}:letters"}, "keep": "above"},
        {"score": "random"},
    ]
    outcome = keepline.run(
        {
            "out": work / "sweep",
            "corpus": {"path": work / "sample.jsonl"},
            "filter": {"thresholds": "60%", "compare": [one | {"thresholds": "60%"} for one in others]},
            "budget": {"params": "37k", "tokens": "400k"},
            "eval": {"news": data / "eval" / "bbc_news.jsonl.gz"},
            "sweep": {"seeds": 2, "confirm": 1, "map": False},
        }
    )
    for one in outcome.decision.arms:
        print(f"{one.arm.id}: {one.score:.3f}, gain {gain_text(one.proxy_gain)}")
    print(*outcome.summary, sep="\n")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("keepline").setLevel(logging.INFO)
    data, work = (Path(word).resolve() for word in sys.argv[1:3])
    work.mkdir(exist_ok=True)
    web = records_in(*sorted((data / "web").iterdir()))
    random.Random(0).shuffle(web)
    sweep(data, work, web)
