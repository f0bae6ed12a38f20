"""Evaluations that only ask a model for probabilities: held-out text, completions, choices and minimal pairs."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from keepline.trainers import objectives
from keepline.trainers.hardware import Hardware
from keepline.trainers.model import Transformer
from keepline.trainers.tasks import ChoiceTask, Ids, Metrics, TextTask

MASK_SEED = 0  # every arm and seed is asked about the same masked positions


@torch.inference_mode()
def score_text(model: Transformer, task: TextTask, hardware: Hardware) -> Metrics:
    """Bits per byte. For an encoder, the loss of the masked tokens is scaled up to all tokens."""
    end = model.shape.end_token
    tokens = torch.from_numpy(task.tokens.astype(np.int64))
    tokens = torch.cat([tokens, tokens.new_full((-len(tokens) % model.context,), end)])
    if model.causal:
        batch = objectives.next_token(tokens, model.shape, model.context)
    else:
        batch = objectives.masked(tokens, model.shape, model.context, MASK_SEED)
    losses = []
    for part in batch.map(lambda one: one.to(hardware.kind)).parts(
        max(1, hardware.scored_tokens // 2 // model.context)
    ):
        logits = model.head(part.select(model(part.inputs)))
        losses.append(cross_entropy(logits, part.targets.flatten(), ignore_index=end, reduction="sum"))
    nats = sum(torch.stack(losses).tolist())
    scored_share = int((batch.targets != end).sum()) / int((tokens != end).sum())
    return {"bits_per_byte": nats / scored_share / math.log(2) / task.text_bytes}


class _Window(NamedTuple):
    """The last `len(targets)` positions of `inputs[:stop]` predict `targets`."""

    request: int
    inputs: Ids
    stop: int
    targets: Ids


def _windows(model: Transformer, request: int, context: Ids, answer: Ids) -> Iterator[_Window]:
    whole, size = [*(context or [model.shape.end_token]), *answer], model.context
    first = len(whole) - len(answer)
    if model.causal:
        stride = size if len(answer) <= size else size // 2
        for start in range(first, len(whole), stride):
            stop = min(start + stride, len(whole))
            inputs = whole[max(0, stop - 1 - size) : stop - 1]
            yield _Window(request, inputs, len(inputs), whole[start:stop])
    else:  # pseudo-likelihood (Salazar et al. 2020): each token in turn is masked
        for place in range(first, len(whole)):
            start = max(0, min(place - size // 2, len(whole) - size))
            inputs = [*whole[start:place], model.shape.mask_token, *whole[place + 1 : start + size]]
            yield _Window(request, inputs, place - start + 1, [whole[place]])


def pad(rows: Sequence[Ids], device: str) -> tuple[Tensor, Tensor]:
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return ids.to(device), torch.tensor([len(row) for row in rows], device=device)


@torch.inference_mode()
def log_likelihoods(
    model: Transformer, requests: Sequence[tuple[Ids, Ids]], hardware: Hardware
) -> tuple[np.ndarray, np.ndarray]:
    """For each (context, answer): the answer's log-probability, and whether greedy decoding gives it."""
    windows = [window for index, request in enumerate(requests) for window in _windows(model, index, *request)]
    windows.sort(key=lambda window: -len(window.inputs))
    totals, misses, done = np.zeros(len(requests)), np.zeros(len(requests)), 0
    while done < len(windows):
        batch = windows[done : done + max(1, hardware.scored_tokens // len(windows[done].inputs))]
        hidden = model(*pad([window.inputs for window in batch], hardware.kind))
        scored = torch.cat([hidden[row, w.stop - len(w.targets) : w.stop] for row, w in enumerate(batch)])
        targets = torch.tensor([token for window in batch for token in window.targets], device=hardware.kind)
        owners = [window.request for window in batch for _ in window.targets]
        log_probs = model.head(scored).log_softmax(dim=1)
        np.add.at(totals, owners, log_probs.gather(1, targets[:, None])[:, 0].cpu().numpy())
        np.add.at(misses, owners, (log_probs.argmax(dim=1) != targets).cpu().numpy())
        done += len(batch)
    return totals, misses == 0


def score_choices(model: Transformer, task: ChoiceTask, hardware: Hardware) -> Metrics:
    """Bits per byte of the right answers, and the share of questions where the right one is the likeliest."""
    requests = [(question.context, answer) for question in task.questions for answer in question.answers]
    totals, greedy = log_likelihoods(model, requests, hardware)
    nats = correct = 0.0
    start = 0
    for question in task.questions:
        own = totals[start : start + len(question.answers)]
        nats -= own[question.right]
        best = own == own.max()
        correct += greedy[start] if len(own) == 1 else best[question.right] / best.sum()
        start += len(own)
    right_bytes = sum(question.right_bytes for question in task.questions)
    return {"bits_per_byte": float(nats / math.log(2) / right_bytes), "accuracy": float(correct / len(task.questions))}
