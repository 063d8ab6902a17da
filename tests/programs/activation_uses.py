"""What a model that was written for one device does with its activations."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WORDS, WIDTH, HEADS = 11, 8, 2
PLAN = {
    **dict.fromkeys(("words", "head"), "vocabulary"),
    **{"qkv": "column:3", "out": "row", "up": "column", "down": "row", "blocks.*": "block"},
}
SITES = ("heads", "stream", "gate", "hidden", "between", "logits")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.router = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x, use):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = use.at("heads", F.scaled_dot_product_attention(q, k, v, is_causal=True).clone())
        x = use.at("stream", x + self.out(mixed.transpose(1, 2).flatten(2)))
        return x + use.run_mlp(lambda x: self.mlp(x, use), x)

    def mlp(self, x, use):
        gate = use.at("gate", self.router(x).softmax(-1).clone())
        return self.down(use.at("hidden", F.gelu(self.up(x * self.gain)))) * gate[..., :1]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
            self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, ids, use):
        use.model, use.penalty = self, 0
        x = self.words(ids[:, : use.length])
        for block in self.blocks:
            x = use.at("between", use.run_block(block, x))
        return use.at("logits", self.head(x))


class Use:
    length = 4

    def __init__(self, **by_site):
        self.by_site = by_site

    def at(self, site, x):
        for each in self.by_site.get(site, ()):
            if each in READS:
                self.penalty = self.penalty + 0.1 * READS[each](x, self.model)
            else:
                x = WRITES[each](x, self.model)
        return x

    def run_block(self, block, x):
        return block(x, self)

    def run_mlp(self, mlp, x):
        return mlp(x)

    def loss(self, logits, ids):
        labels = ids[:, : self.length].roll(1, 1)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + self.penalty

    def outcome(self, model, ids):
        loss = self.loss(model(ids, self), ids)
        loss.backward()
        return [loss.detach()]


def ramp(x):
    return torch.linspace(0.5, 1.5, x.numel(), device=x.device).view(x.shape)


def zero_a_column(x, _):
    x[..., 1] = 0
    return x


def add_in_place(x, _):
    whole = ramp(x)
    whole += x
    return whole


def clamp_a_weight(x, model):
    with torch.no_grad():
        model.head.bias.clamp_(-0.2, 0.2)
    return x


def scale_its_gradient(x, _):
    x.register_hook(lambda grad: grad * ramp(grad))
    return x


READS = {
    "mean": lambda x, _: x.square().mean(),
    "sum": lambda x, _: x.abs().sum() / x.numel(),
    "norm": lambda x, _: x.norm(),
    "balance": lambda x, _: x.flatten(0, -2).mean(0).square().sum(),
    "spread": lambda x, _: x.var(-1).mean() + x.std(-2).mean(),
    "largest": lambda x, _: x.amax(),
    "last": lambda x, _: x[:, -1].sin().sum(),
    "target": lambda x, _: F.mse_loss(x, ramp(x)),
    "z": lambda x, _: x.logsumexp(-1).square().mean(),
    "gram": lambda x, _: (x.mT @ x).mean(),
    "on_the_host": lambda x, _: x.detach().cpu().flatten()[-1].item(),
    "weight": lambda x, model: x.mean() * model.blocks[0].up.weight.norm(),
    "whole_weight": lambda x, model: (x[..., :3] * model.blocks[1].gain[:3]).mean(),
}
WRITES = {
    "softmax": lambda x, _: x.softmax(-1),
    "centre": lambda x, _: x - x.mean(-2, keepdim=True),
    "normalize": lambda x, _: F.layer_norm(x, x.shape[-1:]),
    "cap": lambda x, _: 3 * (x / 3).tanh(),
    "ramp": lambda x, _: x * ramp(x),
    "running": lambda x, _: x.cumsum(1) / 2,
    "shift": lambda x, _: torch.cat([x[..., 1:], x[..., :1]], -1),
    "in_place": lambda x, _: x.mul_(0.5),
    "zero_a_column": zero_a_column,
    "add_in_place": add_in_place,
    "clamp_a_weight": clamp_a_weight,
    "hook": scale_its_gradient,
}


class CalledTwice(Use):
    def run_block(self, block, x):
        return block(block(x, self), self)


class ByForward(Use):
    def run_block(self, block, x):
        return block.forward(x, self)


class Reentrant(Use):
    def run_mlp(self, mlp, x):
        return checkpoint(mlp, x, use_reentrant=True)


class Offloaded(Use):
    def run_block(self, block, x):
        with torch.autograd.graph.save_on_cpu():
            return checkpoint(block, x, self, use_reentrant=False)


class OddLength(Use):
    length = 3


class GradientOfLogits(Use):
    def outcome(self, model, ids):
        seen, logits = [], model(ids, self)
        loss = self.loss(logits, ids)
        logits.register_hook(seen.append)
        (asked,) = torch.autograd.grad(loss, logits, retain_graph=True)
        logits.retain_grad()
        loss.backward()
        return [loss.detach(), asked, seen[-1], logits.grad]


class ShiftedLogits(Use):
    def loss(self, logits, ids):
        return F.cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:], label_smoothing=0.1)


def drawn(seed):
    """Three reads or writes at drawn places, under a drawn way of calling."""
    choose = random.Random(seed).choice
    by_site = {}
    for _ in range(3):
        by_site.setdefault(choose(SITES), []).append(choose([*READS, *WRITES]))
    return choose([Use, CalledTwice, ByForward, OddLength])(**by_site)


USES = {
    "router_mean": Use(gate=["mean", "balance"]),
    "column_penalty": Use(hidden=["mean", "sum"], heads=["norm"]),
    "hidden_states": Use(between=["target", "last"]),
    "called_twice": CalledTwice(),
    "by_forward": ByForward(),
    "reentrant": Reentrant(),
    "offloaded": Offloaded(),
    "odd_length": OddLength(),
    "gradient_of_logits": GradientOfLogits(),
    "shifted_logits": ShiftedLogits(logits=["cap"]),
}
# The data axis, what is sharded along it, and whether tokens are split.
LAYOUTS = {
    "tensor": (1, None, False),
    "sequence": (1, None, True),
    "data": (2, None, True),
    "optimizer": (2, "optimizer", False),
    "parameters": (2, "parameters", True),
}
CASES = {f"{name}-sequence": ("sequence", use) for name, use in USES.items()}
CASES |= {f"{x}-tensor": ("tensor", USES[x]) for x in ("column_penalty", "gradient_of_logits")}
CASES |= {f"drawn_{seed}-{x}": (x, drawn(seed)) for seed, x in enumerate([*LAYOUTS] * 2)}


def batch(ranks):
    return torch.randint(WORDS, (ranks, 2, 4), generator=torch.Generator().manual_seed(1))
