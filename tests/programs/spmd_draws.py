"""Programs drawn from a seed: chains of ops, views and writes, with marks anywhere among them."""

import random

import torch
from torch.nn import functional as F


def written_in_part(x, new, draw):
    x = x.clone()
    dim = draw.randrange(3)
    x.narrow(dim, 0, (x.size(dim) + 1) // 2).mul_(new())
    x.select(dim, -1).add_(1)
    return x


def attended(x, new, draw):
    batch, length, width = x.shape
    heads = draw.choice([2, 4, 6])
    query, key, value = (
        (x @ new(width, count * 4) / width).unflatten(2, (count, 4)).transpose(1, 2)
        for count in (heads, *[draw.choice([1, 2, heads])] * 2)
    )
    bias = draw.choice([None, (length, length), (batch, 1, length, length), (heads, 1, length)])
    options = {"attn_mask": new(*bias)} if bias else {"is_causal": True}
    y = F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
    return y.transpose(1, 2).flatten(2)


def convolved(x, new, draw):
    channels, groups = x.size(1), draw.choice([1, x.size(1)])
    call = draw.choice([F.conv2d, F.conv_transpose2d])
    weight = new(channels, channels // groups, 3, 3) / channels
    y = call(x.unsqueeze(3).expand(-1, -1, -1, 3), weight, new(channels), padding=1, groups=groups)
    return F.max_pool2d(y, (1, 3)).squeeze(3)


def looked_up(x, new, draw):
    index = torch.tensor([draw.randrange(7) for _ in range(x.size(0) * x.size(1))])
    return x + F.embedding(index.view(x.shape[:2]).to(x.device), new(7, x.size(2)))


def indexed(x, new, draw):
    dim, length = draw.randrange(3), draw.randint(2, 7)
    shape = [length if each == dim else size for each, size in enumerate(x.shape)]
    generator = torch.Generator().manual_seed(draw.randrange(99))
    index = torch.randint(x.size(dim), shape, generator=generator).to(x.device)
    vector = index.movedim(dim, 0)[:, 0, 0]
    y = x.scatter_add(dim, index, x.gather(dim, index) * new(*shape))
    y = y.index_add(dim, vector, y.index_select(dim, vector) * new(*shape))
    return y.scatter(dim, index.narrow(dim, 0, 1), new(*shape).narrow(dim, 0, 1))


def judged(x, new, draw):
    labels = torch.tensor([draw.randrange(x.size(2)) for _ in range(x.size(0) * x.size(1))])
    return x + F.cross_entropy(x.flatten(0, 1), labels.to(x.device))


def linear(x, new, draw):
    width = draw.randint(2, 12)
    return F.linear(x, new(width, x.size(2)), new(width)) / x.size(2)


OPS = [
    written_in_part,
    attended,
    convolved,
    looked_up,
    indexed,
    judged,
    linear,
    lambda x, new, draw: x @ new(x.size(0), x.size(2), 5) / x.size(2),
    lambda x, new, draw: F.layer_norm(x + new(*x.shape), x.shape[2:], *new(2, x.size(2))),
    lambda x, new, draw: F.batch_norm(x + new(*x.shape), None, None, new(x.size(1)), training=True),
    lambda x, new, draw: F.group_norm(x + new(*x.shape), 1, *new(2, x.size(1))),
    lambda x, new, draw: F.gelu(x) * new(x.size(1), 1),
    lambda x, new, draw: x.softmax(draw.randrange(3)),
    lambda x, new, draw: x.permute(draw.sample(range(3), 3)),
    lambda x, new, draw: x.reshape(draw.sample(x.shape, 3)),
    lambda x, new, draw: torch.cat([x[:, 1:], new(*x.shape)[:, :2]], 1),
    lambda x, new, draw: x.flip(draw.randrange(3)).roll(1, draw.randrange(3)),
    lambda x, new, draw: x.cumsum(draw.randrange(3)) - x.amax(draw.randrange(3), True),
    lambda x, new, draw: (x + new(*x.shape)).topk(2, draw.randrange(3)).values,
    lambda x, new, draw: (x + new(*x.shape)).sort(draw.randrange(3)).values,
    lambda x, new, draw: F.pad(x, (2, 1))[..., ::2],
    lambda x, new, draw: x * (x.flatten()[-1].item() > 1e9 or 0.5),
]
RANDOM_OPS = [
    lambda x, new, draw: F.dropout(x, 0.3),
    lambda x, new, draw: x + torch.randn_like(x) * torch.randint_like(x, 3, dtype=torch.long),
    lambda x, new, draw: F.scaled_dot_product_attention(x, x, x, dropout_p=0.25),
]


def drawn_sharding(draw, rank, order=0):
    """Most have their devices in the order of that seed."""
    from instep._runtime import spmd

    left, shape = spmd.device_count(), []
    while left > 1:
        shape.append(draw.choice([size for size in range(2, left + 1) if left % size == 0]))
        left //= shape[-1]
    devices = list(range(spmd.device_count()))
    if order := draw.choices([order, draw.random()], [5, 1])[0]:
        random.Random(order).shuffle(devices)
    dims = {axis: draw.randint(0, rank) for axis in draw.sample(range(len(shape)), len(shape))}
    axes = tuple(tuple(axis for axis in dims if dims[axis] == dim) for dim in range(rank))
    return spmd.Sharding(tuple(shape), tuple(devices), axes)


def seeds(devices):
    return range(100 * devices, 100 * devices + 24)


def has_random_ops(seed):
    return seed % 4 == 0


def run(seed, device, marks=False):
    """Its result, and the gradients of all that it made."""
    from instep._runtime import spmd

    draw, for_marks, leaves = random.Random(seed), random.Random(-seed), []
    generator = torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)

    def perhaps_marked(x, chance):
        if marks and for_marks.random() < chance:
            spmd.mark(x, drawn_sharding(for_marks, x.dim(), order=seed % 3))
        return x

    def new(*shape):
        leaves.append(torch.randn(shape, generator=generator).to(device).requires_grad_())
        return perhaps_marked(leaves[-1], 0.8)

    x = new(*(draw.randint(2, 9) for _ in range(3)))
    for op in draw.choices(OPS, k=4) + draw.choices(RANDOM_OPS, k=2 * has_random_ops(seed)):
        x = perhaps_marked(op(x, new, draw), 0.4)
    (x * new(*x.shape)).mean().backward()
    return [each.detach().cpu() for each in (x, *(leaf.grad for leaf in leaves))]
