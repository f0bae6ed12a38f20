"""Wall time to one held-out loss: keepline's trainer against the transformers Trainer, each on one core.

The Trainer gets a fixed number of tokens and the best of four learning rates. keepline trains whole schedules of a
few lengths, and the time at which it matches that loss is interpolated. Both read one token stream.
"""

import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from unittest import mock

import numpy as np
from timing import CORES, Bench, timed

# By parameters: the Trainer's tokens, and its learning rates.
SIZES = {115_000: (2_300_000, (0.003, 0.006, 0.012, 0.024))}
SHARES = (0.45, 0.75, 1.0, 1.45)
EXAMPLE = Path(__file__).parents[2] / "examples" / "transformers_trainer.py"


def _inputs(data: Path, work: Path, shape: object) -> tuple[Path, object]:
    import keepline
    from keepline.filtering.text.encoders import load_encoder
    from keepline.filtering.text.tokenizer_files import shrink
    from keepline.filtering.writers.staging import StagingOrder, stage
    from keepline.rules import Portion, Rule
    from keepline.sweep.config.settings import EvalSettings
    from keepline.sweep.evaluations.sets import load_evaluation
    from keepline.trainers.tasks import TextTask
    from keepline.workers import LocalWorkers

    files = [data / "web" / f"{name}.jsonl.gz" for name in ("c4", "scrapinghub", "dclm_labelled")]
    config = {"out": work, "corpus": {"path": files}, "budget": {"flops": 1e12}}
    scored = keepline.plan(config, "audit.documents=0", "tokenizer.vocab_size=4096").scored
    tokenizer, end = shrink(scored.tokenizer, shape.vocab - 2), shape.end_token
    order = StagingOrder(Portion(Rule(dedup="none")), 1, tokenizer, end, np.dtype("<u2"), work / "pool")
    stage(LocalWorkers(), scored.shard_tables, [order])
    news = load_evaluation("news", EvalSettings(path=str(data / "eval" / "bbc_news.jsonl.gz")))
    texts = [item["text"] for item in news.items[:100]]
    tokens, _ = load_encoder(order.tokenizer).encode_ended(texts, shape.end_token, np.uint16)
    return order.folder, TextTask(tokens, len("".join(texts).encode()))


@dataclass
class Contest:
    shape: object
    tokens: int
    pool: Path
    held_out: object

    def feed(self, wanted: float) -> object:
        from keepline.sweep.method.ladder import Rung
        from keepline.trainers.recipe import Recipe
        from keepline.trainers.stream import Feed, StagedText, Stream

        tokens = Rung.of(self.shape, wanted, Recipe()).tokens
        return Feed([(Stream(StagedText.open(self.pool), tokens, 256, seed=0), tokens)])

    def theirs(self, rate: float) -> tuple[float, float]:
        from keepline.trainers.recipe import Recipe
        from keepline.user_code import load_function

        shape, whole, work = self.shape, self.feed(self.tokens), self.pool.with_name(f"rate-{rate}")
        work.mkdir()
        whole.read(0, whole.tokens).tofile(work / "train.bin")
        self.held_out.tokens.tofile(work / "news.bin")
        trial = {
            "token_file": work / "train.bin",
            "token_dtype": "<u2",
            "seed": 0,
            "folder": str(work),
            "weight_decay": 0.0,
        }
        trial |= {"width": shape.width, "layers": shape.layers, "vocab_size": shape.vocab, "end_token": shape.end_token}
        trial |= {"sequence_length": Recipe().context(shape), "batch_tokens": Recipe().batch(shape, whole.tokens)}
        trial |= {"evaluations": {"news": {"token_file": work / "news.bin", "bytes": self.held_out.text_bytes}}}
        seconds, metrics = timed(load_function(f"{EXAMPLE}:train", "benchmark"), trial | {"learning_rate": rate})
        return seconds, metrics["news"]

    def ours(self) -> list[tuple[float, float, float]]:
        """For each share of the tokens: the seconds to train and evaluate, the loss, and the seconds to compile."""
        from keepline.trainers import hardware, likelihood, loop, recipe

        shape, machine, runs = self.shape, hardware.detect(), []
        hardware.COMPILE_FROM_TOKENS["cpu"] = 0
        for feed in (self.feed(share * self.tokens) for share in SHARES):
            batch = recipe.Recipe().batch(shape, feed.tokens)
            one_step = [loop.Run(self.feed(batch), 0)], shape, recipe.Recipe(batch_tokens=batch), machine
            compiling, _ = timed(loop.train, *one_step)
            training, (trained,) = timed(loop.train, [loop.Run(feed, 0)], shape, recipe.Recipe(), machine)
            scoring, metrics = timed(likelihood.score_text, trained.model, self.held_out, machine)
            runs.append((training + scoring, metrics["bits_per_byte"], compiling))
        return runs


def compare(params: int, bench: Bench) -> None:
    """A run to each core, and for both trainers the allocator settings that keepline's workers get."""
    from keepline.sweep.execution.ray_backend import LOCAL_ENVIRONMENT
    from keepline.trainers.shapes import nearest_shape

    shape, (tokens, rates) = nearest_shape(params), SIZES[params]
    contest = Contest(shape, tokens, *_inputs(bench.data, bench.work / f"trainer-{params}", shape))
    environment = mock.patch.dict(os.environ, LOCAL_ENVIRONMENT | {"OMP_NUM_THREADS": "1"})
    with environment, ProcessPoolExecutor(CORES, get_context("spawn")) as pool:
        runs = pool.submit(contest.ours)
        tried = list(pool.map(contest.theirs, rates))
    (theirs, goal), (seconds, losses, compiling) = min(tried, key=lambda run: run[1]), np.array(runs.result()).T
    print(f"The Trainer by rate: {[round(loss, 3) for _, loss in tried]}; keepline by length: {losses.round(3)}")
    assert losses[-1] <= goal < min(tried[0][1], tried[-1][1]), "the Trainer's best rate must lie inside its range"
    share, taken = (np.exp(np.interp(-goal, -losses, np.log(column))) for column in (SHARES, seconds))
    print(
        f"{shape.params:,} parameters: {theirs / taken:.1f}x. The Trainer reached {goal:.3f} in {theirs:.0f} s at "
        f"{tokens / theirs:,.0f} tokens/s; keepline in {taken:.0f} s at {share * tokens / taken:,.0f} tokens/s, "
        f"on {share:.0%} of the tokens. Compiling took {compiling.max():.0f} s more."
    )
