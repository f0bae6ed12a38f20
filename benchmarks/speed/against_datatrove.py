"""Scoring, near-duplicates and export. datatrove gets a process for each core, and none of its executor's overhead."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from timing import BY_COLUMN, CORES, SHARDS, Bench, command, on_every_core, timed

TOKENIZERS = {"gpt2": "openai-community/gpt2", "wordpiece": "google-bert/bert-base-uncased"}


def _rank(folder: Path, steps: Callable[[], list], rank: int) -> int:
    """The tokens, or else the documents, that come out of a reader and `steps`."""
    from datatrove.pipeline.readers import JsonlReader
    from loguru import logger

    logger.remove()
    os.environ["RAYON_NUM_THREADS"] = "1"
    stream = None
    for step in (JsonlReader(str(folder)), *steps()):
        stream = step(stream, rank, CORES)
    return sum(one.metadata.get("token_count", 1) for one in stream or ())


def datatrove(folder: Path, steps: Callable[[], list] = list) -> tuple[float, int]:
    seconds, counts = timed(on_every_core, partial(_rank, folder, steps))
    return seconds, sum(counts)


def compare(name: str, ours: float, our_start: float, theirs: float, their_start: float) -> None:
    print(
        f"{name}: {theirs / ours:.1f}x ({ours:.1f} s against {theirs:.1f} s); less start-up of {our_start:.1f} s "
        f"and {their_start:.1f} s, {(theirs - their_start) / (ours - our_start):.1f}x"
    )


def _counting(tokenizer: str) -> list:
    from datatrove.pipeline.filters import LambdaFilter
    from datatrove.pipeline.tokens import TokensCounter

    # The filter passes everything, so that the two totals can be compared.
    return [
        TokensCounter(tokenizer, batch_size=256),
        LambdaFilter(lambda one: one.metadata["token_count"] / len(one.text) <= 99),
    ]


def scoring(name: str, bench: Bench) -> None:
    """Under default settings. The audit reads a fixed number of documents, so a large corpus does not feel it."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    file, corpus = hf_hub_download(TOKENIZERS[name], "tokenizer.json"), bench.corpus()
    config = bench.config(name, corpus, tokenizer=file, audit={}, corpus={"path": str(corpus)})
    ours, unaudited = command("plan", config), "audit.documents=0"
    whole = command("plan", config, unaudited, f"out={name}-unaudited-study")
    our_start = command("plan", config, unaudited, f"corpus.path={bench.tiny}", f"out={name}-tiny-study")
    (theirs, tokens), (their_start, _) = (datatrove(one, partial(_counting, file)) for one in (corpus, bench.tiny))
    command("plan", config, "corpus.dedup=none")
    # datatrove also counts the tokens that the tokenizer puts around each document.
    tokens -= Tokenizer.from_file(file).num_special_tokens_to_add(False) * len(bench.records)
    assert tokens == bench.read(name, "plan.json")["arms"][0]["unique_tokens"]
    print(f"plan, {name}: {theirs / ours:.1f}x ({ours:.1f} s against {theirs:.1f} s)")
    compare("  without the audit", whole, our_start, theirs, their_start)


def _splitting(output: Path) -> list:
    from datatrove.pipeline.filters import LambdaFilter
    from datatrove.pipeline.writers import JsonlWriter

    dropped = JsonlWriter(str(output / "lower"))
    return [LambdaFilter(lambda one: one.metadata["q"] >= 0.5, dropped), JsonlWriter(str(output / "kept"))]


def export(bench: Bench) -> None:
    """Neither side caches text here, so the corpus is taken four times over to stand clear of start-up."""
    times, sizes = [], {"export": SHARDS, "export-one": 1}
    corpora = {name: bench.corpus(name, bench.records * 4, files) for name, files in sizes.items()}
    for name, corpus in (corpora | {"export-tiny": bench.tiny}).items():
        command("plan", config := bench.config(name, corpus, filter=BY_COLUMN))
        ours = command("export", config, "export.threshold=0.5")
        theirs, kept = datatrove(corpus, partial(_splitting, bench.work / f"{name}-datatrove"))
        assert kept == bench.read(name, "export/manifest.json")["tiers"]["kept"]["records"]
        times.append((ours, theirs))
    for files, (ours, theirs) in zip(sizes.values(), times, strict=False):
        compare(f"export, {files} files", ours, times[-1][0], theirs, times[-1][1])


def _minhash_settings() -> object:
    import xxhash
    from datatrove.pipeline.dedup.minhash import MinhashConfig
    from datatrove.utils.hashes import xxhash as their_hashes

    # datatrove hands xxhash a str, which xxhash 4 refuses.
    their_hashes.xxhash64 = lambda text: xxhash.xxh64_intdigest(text.encode())
    return MinhashConfig()


def _signing(folder: Path) -> list:
    from datatrove.pipeline.dedup import MinhashDedupSignature

    return [MinhashDedupSignature(str(folder / "signatures"), _minhash_settings())]


def _matching(folder: Path, rank: int) -> None:
    from datatrove.pipeline.dedup import MinhashDedupBuckets
    from loguru import logger

    logger.remove()
    settings = _minhash_settings()
    for bucket in range(rank, settings.num_buckets, CORES):
        step = MinhashDedupBuckets(str(folder / "signatures"), str(folder / "pairs"), config=settings)
        step.run(None, bucket, settings.num_buckets)


def _their_duplicates(corpus: Path, folder: Path) -> int:
    from datatrove.pipeline.dedup import MinhashDedupCluster
    from loguru import logger

    logger.remove()
    datatrove(corpus, partial(_signing, folder))
    on_every_core(partial(_matching, folder))
    MinhashDedupCluster(str(folder / "pairs"), str(folder / "removed")).run()
    return sum(file.stat().st_size // 4 for file in folder.glob("removed/*.remove"))


def minhash(bench: Bench) -> None:
    """A tenth of the text, with near copies planted. Both use 14 bands of 8; keepline's time includes scoring."""
    originals = bench.records[::10]
    copies = [one | {"text": one["text"] + " Read more."} for one in originals if len(one["text"]) > 3000][:200]
    times, found = [], []
    for name, corpus in (("near", bench.corpus("planted", originals + copies)), ("near-tiny", bench.tiny)):
        ours = command("plan", bench.config(name, corpus), "corpus.dedup=near")
        theirs, removed = timed(_their_duplicates, corpus, bench.work / f"{name}-datatrove")
        times.append((ours, theirs))
        found.append((bench.read(name, "plan.json")["records"]["duplicates"], removed))
    assert all(len(copies) <= count <= 1.1 * len(copies) for count in found[0]), found
    compare("near-duplicates", times[0][0], times[1][0], times[0][1], times[1][1])
    print(f"  {len(copies)} planted; keepline removes {found[0][0]}, datatrove {found[0][1]}")
