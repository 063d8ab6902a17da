"""Takes one training step in each parallel layout, on 8 replicas, and calls each collective."""

import torch
import torch.nn.functional as F
from torch import nn

import instep

PLAN = {"tokens": "vocabulary", "up": "column", "down": "row", "head": "vocabulary"}
LAYOUTS = {
    "data": (1, {}),
    "tensor": (8, {}),
    "sequence": (8, {"sequence_parallel": True}),
    "zero-1": (1, {"shard": "optimizer"}),
    "fsdp": (1, {"shard": "parameters"}),
    "mixed": (2, {"shard": "parameters", "sequence_parallel": True}),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(F.dropout(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(21, 8)  # The last replicas' shards are padded.
        self.blocks = nn.Sequential(Block())
        self.head = nn.Linear(8, 21, bias=False)

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids)))


def train(tensor, options):
    mesh = instep.Mesh(data=8 // tensor, tensor=tensor)
    plan = PLAN | {"blocks.*": "block"} if tensor > 1 else None
    model = instep.parallelize(Model(), mesh, plan, **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ids = torch.randint(21, (2, 8)).to("xla")
    F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
    instep.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return optimizer


def call_each_collective():
    pairs = instep.Mesh(data=4, tensor=2)["tensor"]
    results = []
    for dtype in torch.bfloat16, torch.float64, torch.int64, torch.bool:
        x = torch.ones(8, 8, dtype=dtype).to("xla")
        results += [instep.all_reduce(x), instep.all_reduce(x, "max", pairs), instep.all_gather(x)]
        results += [instep.reduce_scatter(x), instep.all_to_all(x, 0, 1), instep.broadcast(x, 3)]
        results += [instep.reduce_scatter(x, op="max")]
        results += [instep.permute(x, [(i, (i + 1) % 8) for i in range(8)])]
    instep.sync()


if __name__ == "__main__":
    optimizers = [train(*layout) for layout in LAYOUTS.values()]
    call_each_collective()
