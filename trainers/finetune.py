"""GLUE-style evaluation: fine-tune a copy of the model on labelled sentences or pairs."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from keepline.trainers.hardware import Hardware
from keepline.trainers.likelihood import pad
from keepline.trainers.model import Transformer
from keepline.trainers.recipe import Recipe
from keepline.trainers.tasks import Example, FinetuneTask, Metrics

EPOCHS = 3
BATCH = 32


def _packed(example: Example, model: Transformer) -> list[int]:
    room = model.context // len(example.sentences) - 1
    return [token for sentence in example.sentences for token in (*sentence[:room], model.shape.end_token)]


def _logits(model: Transformer, head: torch.nn.Linear, examples: Sequence[Example], hardware: Hardware) -> Tensor:
    ids, lengths = pad([_packed(example, model) for example in examples], hardware.kind)
    present = torch.arange(ids.size(1), device=hardware.kind) < lengths[:, None]
    logits: Tensor = head((model(ids, lengths) * present[..., None]).sum(dim=1) / lengths[:, None])
    return logits


def matthews(truth: np.ndarray, predicted: np.ndarray, classes: int) -> float:
    """Matthews' correlation, CoLA's metric; zero when either side has one class only."""
    actual, guessed, total = (
        np.bincount(truth, minlength=classes),
        np.bincount(predicted, minlength=classes),
        len(truth),
    )
    spread = float(total**2 - actual @ actual) * float(total**2 - guessed @ guessed)
    return float(((truth == predicted).sum() * total - actual @ guessed) / spread**0.5) if spread else 0.0


def score_finetuned(pretrained: Transformer, task: FinetuneTask, seed: int, hardware: Hardware) -> Metrics:
    model = copy.deepcopy(pretrained)
    head = torch.nn.Linear(model.shape.width, task.classes, device=hardware.kind)
    for parameter in head.parameters():
        torch.nn.init.zeros_(parameter)
    rate = 0.1 / model.shape.width
    groups = [
        {"params": [*model.blocks.parameters(), *head.parameters()], "lr": rate},
        {"params": [model.embed.weight], "lr": 20 * rate},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.01, fused=True)
    order = np.random.default_rng(seed)
    batches = [
        [task.train[index] for index in indices.tolist()]
        for _ in range(EPOCHS)
        for indices in np.array_split(order.permutation(len(task.train)), -(-len(task.train) // BATCH))
    ]
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: Recipe().schedule((step + 0.5) / len(batches)))
    for batch in batches:
        labels = torch.tensor([example.label for example in batch], device=hardware.kind)
        torch.nn.functional.cross_entropy(_logits(model, head, batch, hardware), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        rates.step()
    with torch.inference_mode():
        parts = [_logits(model, head, task.dev[at : at + BATCH], hardware) for at in range(0, len(task.dev), BATCH)]
    predicted, truth = torch.cat(parts).argmax(dim=1).cpu().numpy(), np.array([example.label for example in task.dev])
    return {"accuracy": float((predicted == truth).mean()), "matthews": matthews(truth, predicted, task.classes)}
