"""What programs do with a model's parameters. Each use also runs on one CPU device."""

import copy
import functools
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.optim import swa_utils

PLAN = {"tokens": "vocabulary", "up": "column:2", "down": "row", "head": "vocabulary"}
WORDS = 7


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 8), nn.Linear(4, 3)
        self.in_forward = lambda _block: None

    def forward(self, x):
        self.in_forward(self)
        gate, value = self.up(x).chunk(2, -1)
        return x + self.down(gate.tanh() * value)


class Model(nn.Module):
    """Its sizes need padding along both axes."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.tokens, self.blocks = nn.Embedding(WORDS, 3), nn.ModuleList([Block()])
            self.head = nn.Linear(3, WORDS)

    def forward(self, ids):
        return self.head(self.blocks[0](self.tokens(ids)))


class Run:
    """A model, and this replica's share of the data."""

    def __init__(self, model, rank=0, ranks=1, mean=lambda x: x):
        self.model, self.block, self.mean = model, model.blocks[0], mean
        self.device = model.head.weight.device
        self.ids = torch.arange(16).remainder(WORDS).view(8, 2).chunk(ranks)[rank].to(self.device)

    def loss(self, model=None):
        return F.cross_entropy(
            (model or self.model)(self.ids).flatten(0, 1), self.ids.flip(1).flatten()
        )

    def step(self, loss=None, optimizer=None):
        optimizer = optimizer or torch.optim.SGD(self.model.parameters(), lr=0.3)
        (loss := self.loss() if loss is None else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return self.mean(loss.detach())

    def outcome(self, use):
        """What it returns, and the weights after one more step."""
        found = use(self)
        values = [*(found if isinstance(found, list) else [found]), self.step()]
        values += [x for _, x in sorted(self.model.state_dict().items())]
        return [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in values]


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def sizes(run):
    found = [(*x.shape, x.numel(), len(x), x.size(-1)) for x in run.model.parameters()]
    return [found, all(isinstance(x, nn.Parameter) for x in run.model.parameters())]


def penalties(run):
    weights = list(run.model.parameters())
    norms = sum(x.norm() for x in weights)
    others = (
        weights[0].abs().sqrt().mean() + weights[1].square().sum() + weights[1].norm(dim=0).max()
    )
    return [norms, others, run.step(run.loss() + norms + others)]


def gradient_norms(run):
    run.loss().backward()
    grads = [x.grad.detach() for x in run.model.parameters()]
    norms = [nn.utils.get_total_norm(grads), torch.cat([x.flatten() for x in grads]).norm()]
    nn.utils.clip_grad_norm_(run.model.parameters(), 0.1, foreach=True)
    nn.utils.clip_grad_value_(run.model.parameters(), 0.01)
    return norms


def head_by_hand(run):
    hidden = run.block(run.model.tokens(run.ids))
    logits = hidden @ run.model.head.weight.T + run.model.head.bias
    return run.step(logits.square().mean())


def block_by_forward(run):
    hidden = run.block.forward(run.model.tokens.forward(run.ids))
    return run.step(run.model.head.forward(hidden).square().mean())


def gradients_by_hand(run):
    weights = list(run.model.parameters())
    run.loss().backward(inputs=weights[:2])
    found = [x.grad.norm() for x in weights[:2]]
    weights[1].register_hook(lambda grad: grad * drawn(8, 3).to(run.device))
    for x, grad in zip(weights, torch.autograd.grad(run.loss(), weights), strict=True):
        x.grad = 2 * grad
    torch.optim.SGD(weights, lr=0.1).step()
    run.model.zero_grad()
    return found


def writes_in_forward(run):
    def clamp(block):
        with torch.no_grad():
            block.up.weight.add_(0.1)
        block.down.weight.data.clamp_(-0.2, 0.2)
        block.up.bias.data = block.up.bias.data / 2

    run.block.in_forward = clamp
    return [run.step(), run.step()]


def steps_inside_a_call(run):
    optimizer = torch.optim.SGD(run.model.parameters(), lr=0.3)

    def train_twice(_ids):
        del run.model.forward
        losses = [run.step(optimizer=optimizer) for _ in range(2)]
        return [*losses, run.model.head.weight.sum()]

    run.model.forward = train_twice
    return run.model(run.ids)


def initializers(run):
    run.block.up.reset_parameters()
    nn.init.orthogonal_(run.block.down.weight, generator=torch.Generator(run.device).manual_seed(1))
    up, down = run.block.up.weight.detach(), run.block.down.weight.detach()
    facts = [up.cpu().unique().numel(), up.abs().max() <= 3**-0.5, down @ down.T]
    nn.init.eye_(run.block.up.weight)
    nn.init.constant_(run.block.up.bias, 0.5)
    run.block.down.weight.data.copy_(drawn(3, 4))
    return facts


def views(run):
    with torch.no_grad():
        row = run.model.tokens.weight[5]
        run.model.tokens.weight.mul_(2)
        seen, before = row.clone(), run.model.tokens.weight.clone()
        row.zero_()
        is_equal = torch.equal(before, run.model.tokens.weight)
        torch._foreach_addcmul_(*[list(run.block.parameters())[:2]] * 3, torch.tensor([1.0, 2]))
        run.model.head.weight.data.t()[1, 2:] += 1
        run.block.up.weight.view(-1)[::5].fill_(0.25)
        run.block.up.bias[run.block.up.bias < 0] = 0
    return [seen, is_equal]


def flat_vector(run):
    vector = nn.utils.parameters_to_vector(run.model.parameters())
    nn.utils.vector_to_parameters(vector.detach().flip(0), run.model.parameters())


def pruning(run):
    prune.l1_unstructured(run.block.up, "weight", 0.5)
    prune.l1_unstructured(run.model.head, "weight", 3)
    losses = [run.step(), run.step()]
    prune.remove(run.block.up, "weight")
    return losses


def moving_average(run):
    average = swa_utils.AveragedModel(run.model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
    for _ in range(2):
        run.step()
        average.update_parameters(run.model)
    return [run.mean(run.loss(average).detach()), *average.module.parameters()]


def trained_copy(run):
    twin = copy.deepcopy(run.model)
    run.step(run.loss(twin), torch.optim.AdamW(twin.parameters(), eps=1e-4))
    return list(twin.parameters())


def loading(run):
    earlier = copy.deepcopy(run.model.state_dict())
    run.model.load_state_dict({k: drawn(*x.shape) for k, x in earlier.items()}, assign=True)
    loss = run.step()
    run.model.load_state_dict(earlier)
    return loss


def optimizer_state(run):
    first, second = (torch.optim.AdamW(run.model.parameters(), fused=True, eps=1e-4) for _ in "12")
    run.step(optimizer=first)
    state = first.state_dict()
    state["state"] = {
        i: {k: x.cpu() for k, x in each.items()} for i, each in state["state"].items()
    }
    second.load_state_dict(state)
    run.step(optimizer=second)
    return [each["exp_avg"] for each in second.state.values()]


def adafactor(run):
    optimizer = torch.optim.Adafactor(run.block.up.parameters(), lr=0.1)
    return [run.step(optimizer=optimizer) for _ in range(2)]


def muon(run):
    """It orthogonalizes in bf16, so the steps are small enough to hide that rounding."""
    before = run.block.up.weight.detach().clone()
    run.step(optimizer=torch.optim.Muon([run.block.up.weight], lr=1e-3, weight_decay=0))
    return (run.block.up.weight - before).norm() > 1e-3


def _write(draw, x):
    other = drawn(*x.shape).to(x.device)
    return draw.choice(
        [
            lambda: x.mul_(0.5).add_(other, alpha=0.1),
            lambda: x.data.lerp_(x.data.sigmoid(), 0.5),
            lambda: x.copy_(x.flip(0)),
            lambda: x[-1:].sub_(1),
            lambda: x.div_(x.norm()),
            lambda: x.masked_fill_(other > 0, 0.1),
            lambda: setattr(x, "data", x.data.roll(1, 0) + other[:1]),
            lambda: torch._foreach_add_([x, x.data], 0.125),
            lambda: torch.tanh(other, out=x.data),
        ]
    )()


def _read(draw, x):
    other = drawn(*x.shape).to(x.device)
    return draw.choice(
        [
            lambda: (x * other).sum(),
            lambda: x.exp().mean(),
            lambda: x.softmax(0).square().sum(),
            lambda: x[1::2].norm(1),
            lambda: x.clone().index_fill_(0, torch.tensor([0], device=x.device), 2).cos().sum(),
            lambda: (x - x.detach().mean()).square().sum(),
        ]
    )()


def _drawn_use(seed, run):
    draw, weights = random.Random(seed), list(run.model.parameters())
    with torch.no_grad():
        for x in draw.sample(weights, 3):
            _write(draw, x)
    return run.step(run.loss() + sum(_read(draw, x) for x in draw.sample(weights, 3)))


USES = {
    each.__name__: each
    for each in (
        sizes,
        penalties,
        gradient_norms,
        head_by_hand,
        block_by_forward,
        gradients_by_hand,
        writes_in_forward,
        steps_inside_a_call,
        initializers,
        views,
        flat_vector,
        pruning,
        moving_average,
        trained_copy,
        loading,
        optimizer_state,
        adafactor,
        muon,
    )
}
# Each use compiles several programs, so a layout gets those that it treats in a way of its own.
_NAMES = {
    "tensor": [name for name in USES if name != "steps_inside_a_call"],
    "parameters": list(USES),
    "optimizer": ["penalties", "writes_in_forward", "steps_inside_a_call", "views", "loading"],
    "both": ["penalties", "head_by_hand", "block_by_forward", "writes_in_forward"],
}
CASES = {
    f"{layout}-{name}": (layout, USES[name]) for layout, names in _NAMES.items() for name in names
} | {
    f"{layout}-drawn-{seed}": (layout, functools.partial(_drawn_use, seed))
    for seed, layout in enumerate([*_NAMES, "tensor", "parameters", "optimizer"])
}
