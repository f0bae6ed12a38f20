"""Measure the trainer and the neural scorers on a GPU.

    PYTHONPATH=src python benchmarks/gpu.py [PART ...]

It needs only torch 2.11 or later and numpy, so keepline need not be installed. The scorers' part needs transformers
too. The text and the scorers' weights are made up, which changes no timing.
"""

import argparse
import importlib.util
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from keepline.filtering.text import neural
from keepline.trainers import checkup
from keepline.trainers.hardware import Hardware, detect
from keepline.trainers.loop import Run, Trained, train
from keepline.trainers.recipe import Recipe
from keepline.trainers.shapes import Shape, nearest_shape

ROUND = 10  # five arms by two seeds


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - started, result


def curves(hardware: Hardware) -> None:
    for machine in dict.fromkeys([replace(hardware, dtype=torch.float32), hardware]):
        print(f"{machine.label}: within {max(checkup.curve_errors(machine).values()):.5f} nats of the stored curves")


def mfu(hardware: Hardware) -> None:
    for params, models in ((8e6, ROUND), (124e6, 1)):
        shape = nearest_shape(params)
        taken, pace = timed(checkup.tokens_per_second, shape, Recipe(), 20 * shape.params, models, hardware, 3)
        flops, peak = pace * checkup.flops_per_token(shape, Recipe()), checkup.peak_flops(hardware)
        used = f", MFU {flops / peak:.1%}" if peak else ""
        print(f"{models} of {shape.params:,}: {pace:,.0f} tokens/s, {flops / 1e12:.0f} TFLOP/s{used} ({taken:.0f} s)")


def whole_runs(shape: Shape, models: int, hardware: Hardware) -> tuple[float, list[Trained]]:
    batch = Recipe().batch(shape, 20 * shape.params)
    runs = [Run(checkup.made_up_feed(shape, 20 * shape.params // batch * batch, seed), seed) for seed in range(models)]
    return timed(train, runs, shape, Recipe(), hardware)


def stacking(hardware: Hardware) -> None:
    """Whole runs of 20 tokens a parameter, start-up included. One run alone stands for each of the round's."""
    for shape in map(nearest_shape, (115e3, 460e3, 2e6)):
        (alone, (single,)), (together, stacked) = (whole_runs(shape, models, hardware) for models in (1, ROUND))
        ends = [trained.curve[-1][1] for trained in (single, *stacked)]
        print(
            f"{ROUND} of {shape.params:,}: {ROUND * alone / together:.1f}x ({together:.1f} s against {ROUND} times "
            f"{alone:.1f} s); last loss {ends[1]:.4f} stacked and {ends[0]:.4f} alone; "
            f"seeds deviate by {np.std(ends[1:]):.4f}"
        )


def scorers(hardware: Hardware) -> None:
    """Against the same model used directly: full precision, and batches of 32 in the order of the documents."""
    if not importlib.util.find_spec("transformers"):
        print("left out: transformers is not installed")
        return
    import transformers

    def regress(model: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, attention_mask=mask).logits[:, 0]

    def whole_table(model: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        logits = model(input_ids=ids, attention_mask=mask).logits[:, :-1]
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
        return ((losses.view(len(ids), -1) * mask[:, 1:]).sum(1) / mask[:, 1:].sum(1)).exp()

    @torch.inference_mode()
    def direct(model: Any, score: neural.Score) -> list[float]:
        scores = []
        for start in range(0, len(rows), 32):
            ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows[start : start + 32])), True)
            scores += score(model, ids.to(model.device), (ids > 0).long().to(model.device)).tolist()
        return scores

    generator = np.random.default_rng(0)
    rows = [generator.integers(1, 30_000, min(512, 8 + int(size))).tolist() for size in generator.lognormal(6, 1, 2000)]
    bert = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=1))
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    for name, model, ours, theirs in (
        ("BERT", bert, regress, regress),
        ("GPT-2", gpt2, neural.perplexities, whole_table),
    ):
        models = neural.on_every_device(model)
        for _ in range(2):  # the first pass loads the kernels
            (mine, found), (other, wanted) = timed(neural.score_rows, models, rows, ours), timed(direct, model, theirs)
            error = np.abs(np.subtract(found, wanted)).max() / np.std(wanted)
            print(
                f"{name}: {other / mine:.1f}x, {sum(map(len, rows)) / mine:,.0f} tokens/s; "
                f"scores differ by at most {error:.3f} of their deviation"
            )


def main() -> None:
    parts = {part.__name__: part for part in (curves, stacking, mfu, scorers)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    chosen, hardware = parser.parse_args().parts or parts, detect()
    print(f"{hardware.label}, torch {torch.__version__}")
    for name in chosen:
        print(f"\n{name}", flush=True)
        parts[name](hardware)


if __name__ == "__main__":
    main()
