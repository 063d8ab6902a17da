"""What the device does with sharded tensors. It asks for SPMD mode by its variable."""

import os

import torch
from common import error_of, record
from torch.nn import functional as F

import instep
from instep._base.native import core
from instep._runtime import spmd

os.environ["XLA_USE_SPMD"] = "1"


def along(*axes):
    return spmd.Sharding((2, 2), (0, 1, 2, 3), axes)


def marked(x, *axes):
    x = x.to("xla")
    spmd.mark(x, along(*axes))
    return x


def counted(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).reshape(shape)


def collectives_of(work):
    """The kind, the bytes and the op of each, but for those of a check's verdict."""
    instep.sync()
    before = len(core.describe_partitioning())
    kept = work()  # noqa: F841
    instep.sync(wait=True)
    programs = core.describe_partitioning()[before:]
    assert programs
    return sorted(
        (kind, size, place.split()[0])
        for program in programs
        for kind, _, size, place in program["collectives"]
        if size > 8
    )


def reads():
    # Too large to have a copy on the host.
    x = marked(counted(301, 7, 45), (0,), (), (1,))
    return x.cpu(), x[299, 3, 44].item(), x[100:201, 2:5].cpu(), (x + 1).permute(2, 0, 1)[7].cpu()


def a_mark_through_writes():
    x, tiles = marked(counted(300, 400), (1,), (0,)), []
    for write in (
        lambda: x.copy_(counted(300, 400) * 2),
        lambda: x[5:9].mul_(3),
        lambda: x.copy_(marked(counted(120000), (0, 1)).view(300, 400) + x),
        lambda: x.t().add_(1),
    ):
        write()
        tiles.append(spmd.local_parts(x)[1].shape)
    return x.cpu(), tiles, spmd.local_parts(x)[1]


def a_bad_index():
    table, index = marked(counted(6, 4), (0,), ()), marked(counted(8), (0, 1)) * 1
    return error_of(lambda: F.embedding(index.long(), table).cpu())


def a_fallback():
    x = marked(counted(5, 3), (0,), (1,)) * 1
    return x[x > 11].cpu()


def shardings_in_the_key():
    counts = []
    for axes in ((0,), ()), ((0,), ()), ((), (1,)), ((0,), ()), ((), (1,)):
        before = instep.metrics()["compilations"]
        assert (marked(counted(6, 10), *axes) * 2).sum().item() == 3660
        counts.append(instep.metrics()["compilations"] - before)
    return counts


def manual_parts():
    parts = spmd.to_manual(marked(counted(5, 4), (), ()), along((0,), (1,)))
    sums = parts.sum(0, keepdim=True).expand(3, 2)
    whole = spmd.from_manual(sums, along((0,), (1,)), (5, 4))
    errors = error_of(sums.cpu), error_of(lambda: spmd.mark(parts + 1, along((0,), ())))
    instep.sync()
    doubled = parts * 2  # noqa: F841
    instep.sync()
    return whole.cpu(), errors, (counted(3, 2).to("xla") * 2).cpu()


def edge_values():
    x = counted(8, 3)
    x[7, 1] = torch.nan
    x = marked(x, (0, 1), ())
    row, column = torch.full((1, 8), 300.0), torch.tensor([[300.0]] * 4 + [[-300.0]] * 4)
    product = marked(row.half(), (), (0, 1)) @ marked(column.half(), (0, 1), ())
    return [each.cpu() for each in (x.amax(0), x.amin(0), *x.max(0), product)]


def what_follows_a_marked_weight():
    import torch_xla.distributed.spmd as xs

    layer = torch.nn.Embedding(8, 6).to("xla")
    xs.mark_sharding(layer.weight, xs.Mesh(range(4), (2, 2)), (1, 0))
    optimizer = torch.optim.AdamW(layer.parameters(), fused=True)
    for _ in range(2):
        layer(torch.arange(4).to("xla")).sum().backward()
        instep.sync()
    optimizer.step()
    weight = layer.weight.detach()
    followers = layer.weight.grad, optimizer.state[layer.weight]["exp_avg"], weight.bfloat16()
    return [spmd.sharding_of(each).axes for each in (*followers, weight.clone())]


def compiled_clones():
    call = torch.compile(lambda x: x.clone().mul_(2) + 1, backend="instep")
    found = []
    for i in range(5):
        x = torch.full((8, 8), float(i)).to("xla") + 0
        spmd.mark(x, along((0,), ()))
        found.append(call(x)[0, 0].item())
    return found


def a_refused_step_that_marks():
    x = marked(counted(7, 5), (0,), ()).add_(0)
    instep.sync(wait=True)
    spmd.mark(x, along((), (1,)))
    too_large = torch.ones(1 << 38, device="xla")  # noqa: F841
    return error_of(lambda: instep.sync(wait=True)), (x + 0).cpu(), spmd.local_parts(x)[0]


def kernels_on_parts():
    def new(*shape, axes):
        return marked(torch.randn(shape), *axes).requires_grad_()

    def attention():
        query, key = (new(4, heads, 8, 16, axes=((0,), (1,), (), ())) for heads in (4, 2))
        F.scaled_dot_product_attention(query, key, key, None, 0.1, enable_gqa=True).sum().backward()
        return query, key

    def layers():
        x = new(6, 10, 32, axes=((0,), (1,), ()))
        F.dropout(F.gelu(F.layer_norm(x, [32]))).softmax(2).topk(2).values.sum().backward()
        return x

    def products():
        x, up = new(8, 32, axes=((0,), ())), new(64, 32, axes=((1,), ()))
        return F.linear(F.linear(x, up), new(32, 64, axes=((), (1,))), new(32, axes=((),)))

    def convolution():
        x, weight = new(6, 3, 8, 8, axes=((0, 1), (), (), ())), new(5, 3, 3, 3, axes=((),) * 4)
        F.max_pool2d(F.conv2d(x, weight), 2).sum().backward()
        return x, weight

    return {
        each.__name__: collectives_of(each) for each in (attention, layers, products, convolution)
    }


def a_large_initialization():
    x = torch.empty(2048, 4096, device="xla")
    spmd.mark(x, along((0,), (1,)))
    x.normal_()
    instep.sync()
    return core.describe_partitioning()[-1]["whole_arrays"]


def a_large_whole_tensor():
    x = marked(torch.ones(2048, 4), (0, 1), ())
    spmd.mark(y := x @ x.t(), along((), ()))
    return y.sum().item()


record(
    [
        reads,
        a_mark_through_writes,
        a_bad_index,
        a_fallback,
        shardings_in_the_key,
        manual_parts,
        edge_values,
        what_follows_a_marked_weight,
        compiled_clones,
        a_refused_step_that_marks,
        kernels_on_parts,
        a_large_initialization,
        a_large_whole_tensor,
    ],
    0,
)
