"""The benchmarks' model: pre-norm blocks, learned positions, a 4x GELU MLP and an untied head."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Size:
    width: int
    layers: int
    heads: int
    length: int
    batch: int
    vocabulary: int


SIZES = {
    "tiny": Size(width=64, layers=2, heads=4, length=64, batch=8, vocabulary=256),
    "small": Size(width=256, layers=4, heads=4, length=128, batch=8, vocabulary=256),
    "wide": Size(width=768, layers=2, heads=12, length=128, batch=4, vocabulary=4096),
    # For a GPU.
    "large": Size(width=1024, layers=8, heads=16, length=1024, batch=8, vocabulary=32768),
}


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.head_width = size.width // size.heads
        self.attention_norm = nn.LayerNorm(size.width)
        self.qkv = nn.Linear(size.width, 3 * size.width)
        self.out = nn.Linear(size.width, size.width)
        self.mlp_norm = nn.LayerNorm(size.width)
        self.up = nn.Linear(size.width, 4 * size.width)
        self.down = nn.Linear(4 * size.width, size.width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            part.unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(size.length, size.width)
        self.blocks = nn.Sequential(*(Block(size) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)

    def forward(self, rows: Tensor) -> Tensor:
        """The loss of predicting each token of `rows` from those before it."""
        places = torch.arange(rows.size(1) - 1, device=rows.device)
        x = self.blocks(self.tokens(rows[:, :-1]) + self.positions(places))
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), rows[:, 1:].flatten())


def random_rows(size: Size, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(size.vocabulary, (size.batch, size.length + 1), generator=generator)
