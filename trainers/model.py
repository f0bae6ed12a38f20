"""A small transformer: rotary positions, QK-norm, squared ReLU and an untied head.

In a stack, every weight has one more dimension in front, which counts its models, and so have the tokens.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from keepline.trainers.recipe import Recipe
from keepline.trainers.shapes import Shape

SHORT_CONTEXT = 256  # chosen: up to here, a forward pass's attention weights take a few megabytes


def _norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, (x.size(-1),), eps=1e-6)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    left, right = x.chunk(2, dim=-1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], dim=-1).type_as(x)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """Attention, causal without a `bias`. On a CPU in bf16, torch's fused backward pass would take half of a step."""
    length = q.size(-2)
    if q.device.type != "cpu" or q.dtype != torch.bfloat16 or length > SHORT_CONTEXT:
        return F.scaled_dot_product_attention(q, k, v, attn_mask=bias, is_causal=bias is None)
    if bias is None:
        bias = torch.full((length, length), -torch.inf).triu(1)
    return torch.softmax((q @ k.mT).float() * q.size(-1) ** -0.5 + bias, dim=-1).type_as(v) @ v


class Projection(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if (weight := self.weight.squeeze(0)).dim() == 2:
            return F.linear(x, weight)
        return torch.bmm(x.reshape(len(weight), -1, x.size(-1)), weight.mT).view(*x.shape[:-1], -1)


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.qkv = Projection(shape.width, 3 * shape.width)
        self.out = Projection(shape.width, shape.width)
        self.up = Projection(shape.width, 4 * shape.width)
        self.down = Projection(4 * shape.width, shape.width)
        # Each block starts as the identity.
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, bias: Tensor | None) -> Tensor:
        rows, length, width = x.shape
        q, k, v = self.qkv(_norm(x)).view(rows, length, 3, self.heads, -1).unbind(2)
        q, k = _rotate(_norm(q), cos, sin), _rotate(_norm(k), cos, sin)
        mixed = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias)
        x = x + self.out(mixed.transpose(1, 2).reshape(rows, length, width))
        return x + self.down(F.relu(self.up(_norm(x))).square())


class Transformer(nn.Module):
    """A decoder when `causal`, otherwise an encoder. `forward` gives hidden states; `head` gives logits."""

    cos: Tensor
    sin: Tensor

    def __init__(self, shape: Shape, context: int, causal: bool) -> None:
        super().__init__()
        self.shape, self.context, self.causal = shape, context, causal
        self.embed = nn.Embedding(shape.vocab, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.head = Projection(shape.width, shape.vocab)
        nn.init.zeros_(self.head.weight)
        pairs = shape.width // shape.heads // 2
        angles = torch.outer(torch.arange(context), 1000.0 ** (-torch.arange(pairs) / pairs))
        self.register_buffer("cos", angles.cos()[:, None], persistent=False)
        self.register_buffer("sin", angles.sin()[:, None], persistent=False)

    def forward(self, tokens: Tensor, lengths: Tensor | None = None) -> Tensor:
        """`lengths` hides right-hand padding from an encoder; a decoder never sees it."""
        length, table = tokens.size(-1), self.embed.weight
        if table.dim() == 3:
            tokens = tokens + self.shape.vocab * torch.arange(len(table), device=tokens.device)[:, None, None]
        x = _norm(F.embedding(tokens.flatten(0, -2), table.flatten(0, -2)))
        for layer, block in enumerate(self.blocks):
            bias = None if self.causal else self._nearness(layer, length, lengths)
            x = block(x, self.cos[:length], self.sin[:length], bias)
        return _norm(x).view(*tokens.shape, -1)

    def _nearness(self, layer: int, length: int, lengths: Tensor | None) -> Tensor:
        """An encoder's attention starts out favouring near tokens, as with ALiBi, less so in later heads and layers.

        Every masked position looks alike, so without this a small encoder idles at word frequencies for
        a stretch that depends on its seed, and that luck drowns the differences between arms.
        """
        places, heads = torch.arange(length, device=self.cos.device), self.shape.heads
        slopes = 2 ** -(layer * 4 / self.shape.layers + torch.arange(heads, device=places.device) * 6 / heads)
        bias = (-slopes[:, None, None] * (places[:, None] - places).abs())[None]
        return bias if lengths is None else bias.masked_fill((places >= lengths[:, None])[:, None, None], -torch.inf)


def build_model(shape: Shape, recipe: Recipe, seed: int) -> Transformer:
    with torch.random.fork_rng(devices=[]):
        torch.random.default_generator.manual_seed(seed)
        return Transformer(shape, recipe.context(shape), causal=recipe.objective == "causal")
