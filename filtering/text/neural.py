"""Run a Hugging Face model over rows of token ids: in batches of like length, on every GPU, in half precision there."""

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from keepline.devices import usable

BATCH_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 32_768}
CHUNK_LOGITS = 2**26

# Gives one score for each row of right-padded ids, from a model, the ids and their mask.
Score = Callable[[Any, Tensor, Tensor], Tensor]


def on_every_device(model: Any) -> list[Any]:
    device = usable()
    others = [copy.deepcopy(model).to(f"{device.kind}:{index}").eval() for index in range(1, device.count)]
    return [model.to(device.kind).eval(), *others]


def _batches(rows: Sequence[Sequence[int]], waiting: Sequence[int], tokens: int) -> Iterator[Sequence[int]]:
    waiting = sorted(waiting, key=lambda index: -len(rows[index]))
    done = 0
    while done < len(waiting):
        yield (batch := waiting[done : done + max(1, tokens // len(rows[waiting[done]]))])
        done += len(batch)


@torch.inference_mode()
def score_rows(models: Sequence[Any], rows: Sequence[Sequence[int]], score: Score) -> list[float]:
    """An empty row has no score. Half precision is float16, since bf16 would tie scores that differ by 0.4%.

    Some models overflow it, so a row that it gives no finite score is scored again in full precision.
    """
    kind, scores = models[0].device.type, torch.full((len(rows),), torch.nan)
    for halved in (True, False) if kind != "cpu" else (False,):
        waiting, found = [index for index in (~scores.isfinite()).nonzero()[:, 0].tolist() if rows[index]], []
        for batch, model in zip(_batches(rows, waiting, BATCH_TOKENS[kind]), cycle(models)):
            tensors = [torch.tensor(rows[index]) for index in batch]
            ids = torch.nn.utils.rnn.pad_sequence(tensors, True, model.config.pad_token_id or 0)
            mask = torch.arange(ids.size(1)) < torch.tensor(list(map(len, tensors)))[:, None]
            with torch.autocast(kind, torch.float16, enabled=halved):
                found.append((batch, score(model, ids.to(model.device), mask.long().to(model.device))))
        for batch, own in found:  # read last, so that no GPU waits for another
            scores[batch] = own.float().cpu()
    return scores.tolist()


def perplexities(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    """The output layer sees a few positions at a time, so no table of all logits is made."""
    head, held = model.get_output_embeddings(), []

    def hold_back(module: Any, inputs: tuple[Tensor]) -> Tensor:
        held.append(inputs[0])
        return inputs[0][:, :1]

    with head.register_forward_pre_hook(hold_back):
        first = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
    # Some models scale or cap what their output layer gives. They are asked for their logits a document at a time.
    if torch.equal(first.float(), head(held[0][:, :1]).float()):
        rows = max(1, CHUNK_LOGITS // first.size(-1))
        logits = (head(part) for part in held[0].flatten(0, 1).split(rows))
    else:
        logits, rows = (model(input_ids=row[None], use_cache=False).logits[0] for row in ids), ids.size(1)
    parts = zip(logits, ids.roll(-1, 1).flatten().split(rows), strict=True)
    losses = torch.cat([cross_entropy(own.float(), targets, reduction="none") for own, targets in parts])
    scored = mask[:, 1:].bool()
    return (losses.view_as(ids)[:, :-1].where(scored, 0).sum(dim=1) / scored.sum(dim=1)).exp()
