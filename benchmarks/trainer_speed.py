"""Wall time to one held-out loss: keepline's trainer against the transformers Trainer, each on one core.

    python benchmarks/trainer_speed.py DATA [PARAMS ...]

The Trainer gets TOKENS and the best of three learning rates. keepline then gets ever more tokens until it
matches that loss. Both read the same token stream, in the precision that is fast on this machine.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import keepline
from keepline.filtering.encoders import load_encoder
from keepline.filtering.rules import Rule, Tier
from keepline.filtering.staging import PoolOrder, stage
from keepline.filtering.tokenizer_files import shrink
from keepline.filtering.user_code import load_function
from keepline.sweep.config import EvalSettings
from keepline.sweep.evaluations import load_evaluation
from keepline.sweep.ladder import Rung
from keepline.trainers import hardware, loop
from keepline.trainers.likelihood import score_text
from keepline.trainers.recipe import Recipe
from keepline.trainers.shapes import nearest_shape
from keepline.trainers.stream import Feed, Pool, Stream
from keepline.trainers.tasks import TextTask

TOKENS = 600_000
EXAMPLE = Path(__file__).parents[1] / "examples" / "transformers_trainer.py"


def compare(data: Path, work: Path, params: float) -> None:
    shape, recipe, machine = nearest_shape(params), Recipe(), hardware.detect()
    config = {"out": work, "corpus": {"path": data / "web" / "c4.jsonl.gz"}, "budget": {"flops": 1e12}}
    scored = keepline.plan(config, "audit.documents=0").scored
    order = PoolOrder(
        Rule(), Tier.KEPT, 1, shrink(scored.tokenizer, shape.vocab - 2), shape.end_token, work / str(shape.vocab)
    )
    stage(scored.corpus, scored.views, [order])
    news = load_evaluation("news", EvalSettings(path=str(data / "eval" / "bbc_news.jsonl.gz")))
    texts = [item["text"] for item in news.items[:60]]
    held_out = TextTask(load_encoder(order.tokenizer).encode(texts)[0].astype(np.uint16), len("".join(texts).encode()))

    def feed(wanted: float) -> Feed:
        tokens = Rung.of(shape, wanted, recipe).tokens
        return Feed([(Stream(Pool.open(order.folder), tokens, 256, seed=0), tokens)])

    whole = feed(TOKENS)
    whole.read(0, whole.tokens).tofile(work / "train.bin")
    held_out.tokens.tofile(work / "news.bin")
    trial = {
        "token_file": work / "train.bin",
        "seed": 0,
        "folder": str(work),
        "weight_decay": 0.0,
        "end_token": shape.end_token,
    }
    trial |= {"width": shape.width, "layers": shape.layers, "vocab_size": shape.vocab}
    trial |= {"sequence_length": recipe.context(shape), "batch_tokens": recipe.batch(shape, whole.tokens)}
    trial |= {"evaluations": {"news": {"token_file": work / "news.bin", "bytes": held_out.text_bytes}}}
    peer, tried = load_function(f"{EXAMPLE}:train", "benchmark"), []
    for rate in (0.003, 0.008, 0.02):
        started = time.perf_counter()
        tried.append((peer(trial | {"learning_rate": rate})["news"], time.perf_counter() - started, rate))
    goal, theirs, rate = min(tried)

    for share in (0.35, 0.5, 0.6, 0.7, 0.85, 1.0):
        started = time.perf_counter()
        trained = loop.train(feed(share * TOKENS), shape, recipe, 0, machine)
        loss, ours = score_text(trained.model, held_out, machine)["bits_per_byte"], time.perf_counter() - started
        if loss <= goal:
            break
    print(
        f"{shape.params:,} parameters, {machine.label}: {theirs / ours:.1f}x. "
        f"The Trainer (rate {rate}) reached {goal:.3f} in "
        f"{theirs:.0f} s at {whole.tokens / theirs:,.0f} tokens/s; keepline {loss:.3f} in {ours:.0f} s at "
        f"{trained.tokens / ours:,.0f} tokens/s. Runs this short are not compiled."
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for size in sys.argv[2:] or (115_000, 460_000):
            compare(Path(sys.argv[1]).resolve(), Path(scratch), float(size))
