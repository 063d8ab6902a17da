"""Random programs of collectives, and what they mean in one process."""

import functools
import random
from dataclasses import dataclass

import torch

import instep

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)

REDUCTIONS = {
    "sum": lambda stack: stack.sum(0, dtype=stack.dtype),
    "mean": lambda stack: stack.mean(0),
    "product": lambda stack: stack.prod(0, dtype=stack.dtype),
    "min": lambda stack: stack.amin(0),
    "max": lambda stack: stack.amax(0),
    "and": lambda stack: functools.reduce(torch.bitwise_and, stack),
    "or": lambda stack: functools.reduce(torch.bitwise_or, stack),
    "xor": lambda stack: functools.reduce(torch.bitwise_xor, stack),
}


def reference(name, xs, **options):
    """Every rank's result, from every rank's input."""
    size = len(xs)
    if name == "all_reduce":
        return [REDUCTIONS[options["op"]](torch.stack(xs))] * size
    if name == "all_gather":
        return [torch.cat(torch.atleast_1d(xs), options["dim"])] * size
    if name == "reduce_scatter":
        return REDUCTIONS[options["op"]](torch.stack(xs)).tensor_split(size, options["dim"])
    if name == "all_to_all":
        parts = [x.tensor_split(size, options["split_dim"]) for x in xs]
        return [torch.cat(column, options["concat_dim"]) for column in zip(*parts, strict=True)]
    if name == "broadcast":
        return [xs[options["source"]]] * size
    sources = {target: source for source, target in options["pairs"]}
    return [
        xs[sources[r]] if r in sources else xs[r].masked_fill(torch.tensor(True), 0)
        for r in range(size)
    ]


@dataclass
class Chain:
    """Collectives in a row on one group. Each rank has a list of tensors."""

    group: list
    inputs: list
    calls: list
    # For each call, the ordinals that read its result at once, and so cut their step there.
    readers: list


def draw_call(draw, shape, size, dtype):
    ops = ["sum", "min", "max"]
    ops += ["mean"] if dtype.is_floating_point else ["and", "or", "xor", "product"]
    dims = range(-len(shape), len(shape))
    divisible = [dim for dim in dims if shape[dim] % size == 0]
    ranks = draw.sample(range(size), draw.choice([size, draw.randint(0, size)]))
    calls = [
        ("all_reduce", {"op": draw.choice(ops + ["product"] * (dtype == torch.float64))}),
        ("all_gather", {"dim": draw.choice(dims or [0])}),
        ("broadcast", {"source": draw.randrange(size)}),
        ("permute", {"pairs": list(zip(ranks, draw.sample(range(size), len(ranks)), strict=True))}),
    ]
    if divisible:
        calls += [
            ("reduce_scatter", {"dim": draw.choice(divisible), "op": draw.choice(ops)}),
            ("all_to_all", {"split_dim": draw.choice(divisible), "concat_dim": draw.choice(dims)}),
        ] * 2
    return draw.choice(calls)


def draw_chain(draw, group):
    size = len(group)
    dtype = draw.choice(FLOATS + FLOATS[:2] + INTEGERS)
    shape = [draw.choice([size, size, 2 * size, 1, 3, 5]) for _ in range(draw.randint(0, 3))]
    if shape and draw.random() < 0.1:
        shape[-1] = 0
    generator = torch.Generator().manual_seed(draw.randrange(1 << 30))
    # Small integers, whose sums every dtype holds exactly.
    inputs = [
        [torch.randint(0, 3, shape, generator=generator).to(dtype) for _ in range(count)]
        for count in [draw.choice([1, 1, 2])] * size
    ]
    calls, xs = [], [tensors[0] for tensors in inputs]
    for _ in range(draw.randint(1, 3 if dtype in FLOATS[:2] else 2)):
        name, options = draw_call(draw, xs[0].shape, size, dtype)
        calls.append((name, options))
        xs = reference(name, xs, **options)
    readers = [[ordinal for ordinal in group if draw.random() < 0.1] for _ in calls]
    return Chain(group, inputs, calls, readers)


def draw_program(seed, replicas, length):
    draw, chains = random.Random(seed), []
    for _ in range(length):
        order = draw.sample(range(replicas), replicas)
        cut = draw.choice([replicas, replicas, replicas // 2, draw.randint(1, replicas)])
        chains += [draw_chain(draw, group) for group in (order[:cut], order[cut:]) if group]
    return chains


def strided(x):
    return torch.stack([x, x], -1)[..., 1]


def loss_of(x, ordinal):
    """It weighs each element differently, and differently on each replica."""
    weights = (torch.arange(x.numel()) + ordinal) % 3 - 1
    return (x * weights.view(x.shape).to(x)).sum()


def run(chains, device):
    """This replica's results and gradients, for each chain that it is in."""
    ordinal, outcomes = instep.ordinal(), {}
    for index, chain in enumerate(chains):
        if ordinal not in chain.group:
            continue
        leaves = [x.to(device, copy=True) for x in chain.inputs[chain.group.index(ordinal)]]
        xs = [strided(x.requires_grad_(x.is_floating_point())) for x in leaves]
        for (name, options), readers in zip(chain.calls, chain.readers, strict=True):
            xs = getattr(instep, name)(xs, group=chain.group, **options)
            if ordinal in readers:
                xs[0].cpu()
        if leaves[0].requires_grad:
            sum(loss_of(x, ordinal) for x in xs).backward()
        outcomes[index] = [x.detach() for x in xs], [x.grad for x in leaves]
    return outcomes


def expect(chains, replicas):
    outcomes = [{} for _ in range(replicas)]
    for index, chain in enumerate(chains):
        leaves = [
            [x.clone().requires_grad_(x.is_floating_point()) for x in row] for row in chain.inputs
        ]
        columns = list(zip(*leaves, strict=True))
        for name, options in chain.calls:
            columns = [reference(name, list(column), **options) for column in columns]
        rows = list(zip(*columns, strict=True))
        if leaves[0][0].requires_grad:
            losses = [
                loss_of(x, ordinal)
                for ordinal, row in zip(chain.group, rows, strict=True)
                for x in row
            ]
            # A rank whose input went nowhere has a gradient of zeros.
            (sum(losses) + sum(0 * x.sum() for row in leaves for x in row)).backward()
        for ordinal, row, own in zip(chain.group, rows, leaves, strict=True):
            outcomes[ordinal][index] = [x.detach() for x in row], [x.grad for x in own]
    return outcomes
