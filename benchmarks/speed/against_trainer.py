"""Wall time to one held-out loss: keepline's trainer against the transformers Trainer, each on one core.

The Trainer gets TOKENS and the best of three learning rates. keepline trains whole schedules of a few lengths, and
the time at which it matches that loss is interpolated. Both read one token stream, in this machine's fast precision.
"""

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from timing import CORES, Bench, on_every_core, timed

TOKENS = 2_300_000
RATES = {115_000: (0.005, 0.01, 0.02), 460_000: (0.002, 0.004, 0.008)}
EXAMPLE = Path(__file__).parents[2] / "examples" / "transformers_trainer.py"


def _inputs(data: Path, work: Path, shape: object) -> tuple[Path, object]:
    import keepline
    from keepline.filtering.encoders import load_encoder
    from keepline.filtering.rules import Rule, Tier
    from keepline.filtering.staging import PoolOrder, stage
    from keepline.filtering.tokenizer_files import shrink
    from keepline.sweep.config import EvalSettings
    from keepline.sweep.evaluations import load_evaluation
    from keepline.trainers.tasks import TextTask

    config = {"out": work, "corpus": {"path": data / "web" / "c4.jsonl.gz"}, "budget": {"flops": 1e12}}
    scored = keepline.plan(config, "audit.documents=0", "tokenizer.vocab_size=4096").scored
    order = PoolOrder(Rule(), Tier.KEPT, 1, shrink(scored.tokenizer, shape.vocab - 2), shape.end_token, work / "pool")
    stage(scored.corpus, scored.views, [order])
    news = load_evaluation("news", EvalSettings(path=str(data / "eval" / "bbc_news.jsonl.gz")))
    texts = [item["text"] for item in news.items[:100]]
    tokens, _ = load_encoder(order.tokenizer).encode_ended(texts, shape.end_token, np.uint16)
    return order.folder, TextTask(tokens, len("".join(texts).encode()))


def _compare(data: Path, work: Path, params: int) -> None:
    import torch

    from keepline.filtering.user_code import load_function
    from keepline.sweep.ladder import Rung
    from keepline.trainers import hardware, loop
    from keepline.trainers.likelihood import score_text
    from keepline.trainers.recipe import Recipe
    from keepline.trainers.shapes import nearest_shape
    from keepline.trainers.stream import Feed, Pool, Stream

    torch.set_num_threads(1)
    shape, recipe, machine = nearest_shape(params), Recipe(), hardware.detect()
    pool, held_out = _inputs(data, work, shape)

    def feed(wanted: float) -> Feed:
        tokens = Rung.of(shape, wanted, recipe).tokens
        return Feed([(Stream(Pool.open(pool), tokens, 256, seed=0), tokens)])

    whole = feed(TOKENS)
    whole.read(0, whole.tokens).tofile(work / "train.bin")
    held_out.tokens.tofile(work / "news.bin")
    trial = {"token_file": work / "train.bin", "seed": 0, "folder": str(work), "weight_decay": 0.0}
    trial |= {"width": shape.width, "layers": shape.layers, "vocab_size": shape.vocab, "end_token": shape.end_token}
    trial |= {"sequence_length": recipe.context(shape), "batch_tokens": recipe.batch(shape, whole.tokens)}
    trial |= {"evaluations": {"news": {"token_file": work / "news.bin", "bytes": held_out.text_bytes}}}
    peer = load_function(f"{EXAMPLE}:train", "benchmark")
    tried = {rate: timed(peer, trial | {"learning_rate": rate}) for rate in RATES[params]}
    rate = min(tried, key=lambda rate: tried[rate][1]["news"])
    theirs, goal = tried[rate][0], tried[rate][1]["news"]

    def ours(tokens: float) -> float:
        return score_text(loop.train(feed(tokens), shape, recipe, 0, machine).model, held_out, machine)["bits_per_byte"]

    loop.COMPILE_FROM_TOKENS, runs, compiling = 0, {}, []
    for tokens in (share * TOKENS for share in (0.35, 0.55, 0.8, 1.0)):
        batch = recipe.batch(shape, tokens)
        compiling.append(timed(loop.train, feed(batch), shape, Recipe(batch_tokens=batch), 0, machine)[0])
        runs[tokens] = timed(ours, tokens)
        if runs[tokens][1] <= goal:
            break
    seconds, losses = np.array(list(runs.values())).T
    assert losses[-1] <= goal, (losses, goal)
    needed, taken = (np.exp(np.interp(-goal, -losses, np.log(column))) for column in (list(runs), seconds))
    print(
        f"{shape.params:,} parameters, {machine.label}: {theirs / taken:.1f}x. The Trainer reached {goal:.3f} in "
        f"{theirs:.0f} s at {whole.tokens / theirs:,.0f} tokens/s; keepline in {taken:.0f} s at {needed / taken:,.0f} "
        f"tokens/s, on {needed / TOKENS:.0%} of the tokens. Compiling took {max(compiling):.0f} s more.\n"
        f"  The Trainer by rate: { {rate: round(found['news'], 3) for rate, (_, found) in tried.items()} }; "
        f"keepline by tokens: { {round(tokens): round(loss, 3) for tokens, (_, loss) in runs.items()} }",
        flush=True,
    )


def _rank(data: Path, rank: int) -> None:
    for params in list(RATES)[rank::CORES]:
        with tempfile.TemporaryDirectory() as scratch:
            _compare(data, Path(scratch), params)


def both_sizes(bench: Bench) -> None:
    """A core for each size, and for both trainers the allocator settings that keepline's workers get."""
    from unittest import mock

    from keepline.sweep.ray_backend import LOCAL_ENVIRONMENT

    with mock.patch.dict(os.environ, LOCAL_ENVIRONMENT | {"OMP_NUM_THREADS": "1"}):
        on_every_core(partial(_rank, bench.data))
