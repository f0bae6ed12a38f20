"""Several models of one shape, trained as one. They share every kernel and no number.

A small model's step is hundreds of kernels, each too small to fill a GPU. A stack makes the kernels larger, and a
CUDA graph launches them all at once.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, nn

from keepline.trainers import head_loss
from keepline.trainers.hardware import Hardware
from keepline.trainers.model import Transformer, build_model
from keepline.trainers.objectives import Batch
from keepline.trainers.optimizers import build_optimizers
from keepline.trainers.recipe import Recipe
from keepline.trainers.shapes import Shape

STEPS_BEFORE_RECORDING = 2


@cache
def _compiled_errors() -> head_loss.Errors:
    return torch.compile(head_loss.errors, dynamic=False)


@cache
def _side_stream() -> torch.cuda.Stream:
    """One for all stacks, since cuBLAS keeps a workspace for each stream that it has met."""
    return torch.cuda.Stream()


class Stack:
    """Compiled code is cached by shape, so all layers share it, and so do a worker's later stacks."""

    def __init__(self, shape: Shape, recipe: Recipe, seeds: Sequence[int], hardware: Hardware, compiled: bool) -> None:
        self._hardware = hardware
        # On a CPU, torch's own softmax is faster than a compiled one.
        self._errors = _compiled_errors() if compiled and not hardware.device.is_cpu else head_loss.errors
        self._members = [build_model(shape, recipe, seed) for seed in seeds]
        self._model = build_model(shape, recipe, 0)
        for name, module in self._model.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                weights = [member.get_parameter(f"{name}.weight").detach() for member in self._members]
                module.weight = nn.Parameter(torch.stack(weights))
        self._model.to(hardware.kind)
        if compiled:
            torch._dynamo.config.recompile_limit = 64
            torch._dynamo.config.suppress_errors = True  # a compiler without Python's headers means eager, not failure
            for block in self._model.blocks:
                block.compile(dynamic=False)
        self._optimizers = build_optimizers(self._model, recipe, hardware.dtype)
        self._share, self._done = torch.zeros(2, device=hardware.kind).unbind()
        self._recording: tuple[torch.cuda.CUDAGraph, Batch, Tensor] | None = None
        self._steps = 0

    def state(self, member: int) -> list[Tensor]:
        """Views of one model's weights, and then of the optimisers' state for it."""
        tensors = [*self._model.parameters(), *(one for optimizer in self._optimizers for one in optimizer.state)]
        return [tensor.detach()[member] for tensor in tensors]

    def model(self, member: int) -> Transformer:
        model = self._members[member].to(self._hardware.kind)
        for param, trained in zip(model.parameters(), self.state(member), strict=False):
            param.detach().copy_(trained)
        return model

    def _learn(self, batch: Batch) -> Tensor:
        model, hardware = self._model, self._hardware
        members, count = len(self._members), batch.targets[0].numel()
        head = model.head.weight.detach().to(hardware.dtype)
        losses, for_head = torch.zeros(members, device=hardware.kind), torch.zeros_like(model.head.weight)
        for part in batch.parts(max(1, hardware.micro_tokens(model.shape) // members // model.context)):
            with hardware.autocast():
                hidden = part.select(model(part.inputs)).to(hardware.dtype)
            found = head_loss.head_gradients(hidden.detach(), head, part.targets.flatten(1), self._errors)
            hidden.backward(found[1] / count)
            losses += found[0]
            for_head += found[2]
        model.head.weight.grad = for_head / count
        with torch.no_grad():
            for optimizer in self._optimizers:
                optimizer.step(self._share, self._done)
        model.zero_grad()
        return losses / count

    def step(self, batch: Batch, share: float, done: int) -> Tensor:
        """Learn from `batch` at `share` of the peak rate. The models' losses are valid until the next step."""
        self._share.fill_(share)
        self._done.fill_(done)
        self._steps += 1
        if self._hardware.kind != "cuda":
            return self._learn(batch)
        if self._steps <= STEPS_BEFORE_RECORDING:
            _side_stream().wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(_side_stream()):
                losses = self._learn(batch)
            torch.cuda.current_stream().wait_stream(_side_stream())
            return losses
        if not self._recording:
            graph, slots = torch.cuda.CUDAGraph(), batch.map(torch.clone)
            with torch.cuda.graph(graph, stream=_side_stream()):
                self._recording = graph, slots, self._learn(slots)
        graph, slots, losses = self._recording
        for slot, tensor in zip(slots.tensors, batch.tensors, strict=True):
            slot.copy_(tensor)
        graph.replay()
        return losses
