"""How a model is trained: one recipe, shared by every arm of a study."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

from keepline.trainers.shapes import Shape

# Part of every trial's key. Raise it when a change to the trainer alters results.
TRAINER_VERSION = 1
DECAY = 0.7


@dataclass(frozen=True)
class Recipe:
    """A field left at None is derived from the model size or the length of the run. `decay` is the last share of
    the run, over which the rate falls."""

    objective: Literal["causal", "mlm"] = "causal"
    optimizer: Literal["muon", "adamw"] = "muon"
    learning_rate: float | None = None
    weight_decay: float = 0.0
    sequence_length: int | None = None
    batch_tokens: int | None = None
    decay: float = DECAY

    @property
    def identity(self) -> dict[str, Any]:
        """Part of every stored trial's key, so `decay` shows only where it is not the usual."""
        return {name: value for name, value in asdict(self).items() if (name, value) != ("decay", DECAY)}

    def context(self, shape: Shape) -> int:
        if self.sequence_length:
            return self.sequence_length
        if self.objective == "mlm":
            return 128  # cited: Geiping and Goldstein 2023
        return min(1024, max(64, 2 ** int(math.log2(shape.width * 1.5))))

    def batch(self, shape: Shape, tokens: float) -> int:
        """Tokens per step: a whole number of sequences, near the square root of the run's length."""
        context = self.context(shape)
        wanted = self.batch_tokens or 2 ** round(math.log2(1.2 * math.sqrt(tokens)))
        return max(1, wanted // context) * context

    def rate(self, shape: Shape) -> float:
        """Peak learning rate of the hidden matrices."""
        if self.learning_rate:
            return self.learning_rate
        if self.optimizer == "muon":
            return 0.02
        return min(4e-3, 0.5 / shape.width)

    def schedule(self, progress: float) -> float:
        """Share of the peak rate: a 2% warm-up, then flat, then linearly down to zero."""
        return min(progress / 0.02, 1.0, (1 - progress) / self.decay)
