"""The fixed grid of model sizes. Parameter counts include both embedding matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    """One model size. The last two ids of the vocabulary are the mask and end-of-text tokens."""

    width: int
    layers: int
    vocab: int

    @property
    def params(self) -> int:
        return 12 * self.layers * self.width**2 + 2 * self.vocab * self.width

    @property
    def heads(self) -> int:
        return max(1, self.width // 64)

    @property
    def end_token(self) -> int:
        return self.vocab - 1

    @property
    def mask_token(self) -> int:
        return self.vocab - 2


# Chosen. The vocabulary grows with the model, so that a tiny model is not all embeddings.
GRID = (
    Shape(32, 1, 384),
    Shape(32, 2, 512),
    Shape(48, 2, 384),
    Shape(48, 3, 512),
    Shape(64, 2, 1024),
    Shape(64, 4, 2048),
    Shape(96, 4, 2048),
    Shape(128, 5, 4096),
    Shape(192, 6, 4096),
    Shape(256, 8, 8192),
    Shape(384, 8, 8192),
    Shape(512, 10, 16384),
    Shape(640, 10, 16384),
    Shape(768, 11, 32768),
    Shape(1024, 16, 32768),
    Shape(1280, 22, 32768),
    Shape(1792, 24, 32768),
)


def nearest_shape(params: float, shapes: Sequence[Shape] = GRID) -> Shape:
    """The size closest to `params` on a log scale."""
    return min(shapes, key=lambda shape: abs(math.log(shape.params / params)))
