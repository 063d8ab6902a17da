"""A small training run that can be put in any layout, saved and resumed."""

import itertools
import os
import re

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import instep

PLAN = {"up": "column", "down": "row"}
GLOBAL_BATCH = 8
SPLIT = (2, 2, "parameters")


class Net(nn.Module):
    def __init__(self, dropout=0.0, hidden=12, seed=0):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.up = nn.Linear(6, hidden)
        self.down = nn.Linear(hidden, 6)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight
        self.dropout = dropout
        generator = torch.Generator().manual_seed(seed)  # Threads share the global one.
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5, generator=generator)

    def forward(self, tokens):
        x = self.embed(tokens)
        hidden = F.dropout(self.up(x).tanh(), self.dropout)
        return self.head(x + F.dropout(self.down(hidden), self.dropout))


class Run:
    """With no `layout`, it is plain PyTorch on the CPU. An epoch is three steps."""

    def __init__(self, layout=None, dropout=0.0, seed=0):
        data, tensor, shard = layout or (1, 1, None)
        self.model = Net(dropout, seed=seed)
        rows = torch.randint(11, (24, 5), generator=torch.Generator().manual_seed(1))
        order = torch.Generator().manual_seed(seed)
        self.loader = DataLoader(rows, GLOBAL_BATCH // data, shuffle=True, generator=order)
        if layout:
            torch.xla.manual_seed(seed)
            mesh = instep.Mesh(data=data, tensor=tensor)
            instep.parallelize(self.model, mesh, plan=PLAN if tensor > 1 else None, shard=shard)
            self.loader = instep.loader(self.loader, mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.02)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 50)
        self._batches = (rows for _ in itertools.count() for rows in self.loader)

    @property
    def state(self):
        return {name: getattr(self, name) for name in ("model", "optimizer", "schedule", "loader")}

    def step(self):
        rows = next(self._batches)
        loss = F.cross_entropy(self.model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        mean = instep.all_reduce(loss.detach(), "mean") if loss.is_xla else loss
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        return mean.item()

    def steps(self, count):
        return [self.step() for _ in range(count)]


def on_device(**options):
    return Net(**options).to(instep.device())


def names_in(folder):
    return sorted(without_locks(os.listdir(folder)))


def without_locks(paths):
    """A process keeps them until it ends."""
    return [path for path in map(str, paths) if not re.search(r"\.(lock|lease)\b", path)]


def on_threads(replicas, fn, *args):
    return instep.launch(fn, args, replicas, threads=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
