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


# Chosen: 37k to 1.4B parameters, each about 1.5 times the last. The vocabulary grows with the model, so that a tiny
# one is not all embeddings. Measured on web text: at 115k parameters, a narrow and deep model with a larger
# vocabulary ranks filters most like one four times its size. A smaller vocabulary overrates strict filters.
GRID = (
    Shape(24, 2, 480),
    Shape(24, 3, 640),
    Shape(24, 4, 1024),
    Shape(32, 4, 1024),
    Shape(40, 4, 1024),
    Shape(48, 4, 1024),
    Shape(48, 4, 2048),
    Shape(64, 4, 2048),
    Shape(80, 4, 2048),
    Shape(96, 5, 2048),
    Shape(96, 5, 4096),
    Shape(128, 5, 4096),
    Shape(160, 5, 4096),
    Shape(192, 6, 4096),
    Shape(192, 7, 8192),
    Shape(256, 7, 8192),
    Shape(320, 7, 8192),
    Shape(384, 8, 8192),
    Shape(384, 10, 16384),
    Shape(512, 9, 16384),
    Shape(576, 11, 16384),
    Shape(640, 10, 32768),
    Shape(768, 11, 32768),
    Shape(896, 13, 32768),
    Shape(1024, 16, 32768),
    Shape(1152, 19, 32768),
    Shape(1280, 23, 32768),
    Shape(1536, 23, 32768),
    Shape(1792, 24, 32768),
    Shape(2048, 25, 32768),
)


def nearest_shape(params: float, shapes: Sequence[Shape] = GRID) -> Shape:
    """The size closest to `params` on a log scale."""
    return min(shapes, key=lambda shape: abs(math.log(shape.params / params)))
