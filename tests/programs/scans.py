"""torch_xla's loops and its attention kernel, on one device and then in SPMD mode on four."""

import copy
import os

import torch
from common import error_of, record
from functorch.compile import default_partition, min_cut_rematerialization_partition
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import instep
import instep.compat
from instep._launch.spawning import spawn, use_spmd
from instep._runtime import spmd

# isort: split
import torch_xla.distributed.spmd as xs
from torch_xla.experimental import custom_kernel
from torch_xla.experimental.custom_kernel import flash_attention
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers

PARTITIONS = default_partition, min_cut_rematerialization_partition


def outcome(function, inputs, device, modules=()):
    """The results, and the gradients of the inputs and the modules' weights."""
    inputs = tree_map_only(
        torch.Tensor,
        lambda x: x.to(device, copy=True).requires_grad_(x.is_floating_point()),
        inputs,
    )
    modules = [copy.deepcopy(each).to(device) for each in modules]
    leaves = tree_leaves(inputs) + [x for each in modules for x in each.parameters()]
    for x in leaves if device == "xla" and spmd.is_on() else ():
        if x.dim() == 2:
            xs.mark_sharding(x, xs.get_global_mesh(), (None, "model"))
    results = function(*modules, *inputs)
    sum(x.square().mean() for x in tree_leaves(results) if x is not None).backward()
    instep.sync()
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().cpu(), (results, [x.grad for x in leaves])
    )


def of_nests():
    def step(carry, x):
        state = (carry["state"] * x[0] + x[1].sum()).sin()
        return {"state": state, "count": carry["count"] + 1}, (state, None, {"x": x[1]})

    def by_hand(carry, slices):
        states = []
        for x in zip(*slices, strict=True):
            carry, _ = step(carry, x)
            states.append(carry["state"])
        return carry, (torch.stack(states), None, {"x": slices[1]})

    start = {"state": torch.randn(6), "count": torch.zeros(())}
    inputs = start, (torch.randn(3, 6), torch.randn(3, 2, 2))
    found = [outcome(lambda *x, by=by: scan(step, *x, by), inputs, "xla") for by in PARTITIONS]
    return found, outcome(by_hand, inputs, "cpu")


class Pair(nn.Linear):
    def forward(self, x, y):
        return super().forward(x).tanh() + y, x * y


def of_layers():
    def by_hand(layers, *carry):
        for layer in layers:
            carry = layer(*carry)
        return carry

    def scanning(by):
        return lambda layers, *carry: scan_layers(iter(layers), carry, by)

    stack = [nn.ModuleList(Pair(6, 6) for _ in range(3))]
    inputs = torch.randn(4, 6), torch.randn(4, 6)
    found = [outcome(scanning(by), inputs, "xla", stack) for by in PARTITIONS]
    return found, outcome(by_hand, inputs, "cpu", stack)


def formula(q, k, v, causal=False, q_segment_ids=None, kv_segment_ids=None, sm_scale=1.0, ab=0):
    scores = (q @ k.mT + ab) * sm_scale
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -torch.inf)
    if q_segment_ids is not None:
        apart = q_segment_ids.unsqueeze(-1) != kv_segment_ids.unsqueeze(-2)
        scores = scores.masked_fill(apart.unsqueeze(-3), -torch.inf)
    return scores.softmax(-1) @ v


def attention(batch, keys, causal=False, segments=False, bias=False, **options):
    tensors = {name: torch.randn(*batch, 2, 6 if name == "q" else keys, 8) for name in "qkv"}
    if segments:
        ids = torch.randint(3, (*batch, keys)).sort().values
        tensors |= {"q_segment_ids": ids[..., :6], "kv_segment_ids": ids}
    if bias:
        tensors["ab"] = torch.randn(*batch, 2, 6, keys)
    spec = (*[None] * (len(batch) - 1), "data", "model", None, None)

    def ours(given):
        return flash_attention(**given, causal=causal, partition_spec=spec, **options)

    expected = outcome(lambda given: formula(**given, causal=causal, **options), [tensors], "cpu")
    return [outcome(ours, [tensors], "xla")], expected


def as_an_op():
    inputs = torch.randn(3, 1, 2, 4, 8).unbind()
    found = outcome(lambda *x: torch.ops.xla.flash_attention(*x, True), inputs, "xla")
    return [found], outcome(lambda *x: formula(*x, True), inputs, "cpu")


def compared():
    found = {
        "nests": of_nests(),
        "layers": of_layers(),
        "plain attention": attention([2], 9),
        "causal attention": attention([2], 9, causal=True, sm_scale=0.3),
        "segments": attention([2], 6, segments=True),
        "everything": attention([3, 2], 9, True, True, True, sm_scale=0.3),
        "op": as_an_op(),
    }
    return found, instep.metrics()["fallbacks"]


def alone():
    return spawn(compared, 1, "fork")[0]


def in_spmd_mode():
    os.environ["CPU_NUM_DEVICES"] = "4"
    use_spmd()
    xs.set_global_mesh(xs.Mesh(range(4), (2, 2), ("data", "model")))
    return compared()


def gradient_tiles():
    layers, mesh = [nn.Linear(4, 4).to("xla") for _ in range(2)], xs.get_global_mesh()
    slices = torch.ones(2, 4, 4, device="xla", requires_grad=True)
    leaves = [slices, *(layer.weight for layer in layers)]
    for x in leaves:
        xs.mark_sharding(x, mesh, (None, "model", "data")[-x.dim() :])
    carry, _ = scan(lambda carry, x: (carry @ x, None), torch.ones(4, 4, device="xla"), slices)
    scan_layers(layers, carry).sum().backward()
    return [spmd.sharding_of(x.grad).tiles for x in leaves]


def recomputed():
    def calls(by):
        layer, seen = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), []
        layer.register_forward_pre_hook(lambda *_: seen.append(1))
        scan_layers([layer] * 3, torch.ones(2), by).sum().backward()
        return len(seen)

    return list(map(calls, (None, *PARTITIONS)))


def refusals():
    x, q = torch.ones(3, 2, device="xla"), torch.ones(2, 2, 4, 8, device="xla")
    calls = {
        "no function": lambda: scan(1, x, x),
        "lengths": lambda: scan(lambda *both: both, x, (x, x[:2])),
        "nothing": lambda: scan(lambda *both: both, x, ()),
        "no pair": lambda: scan(lambda carry, _: carry, x[:2], x),
        "growing carry": lambda: scan(lambda carry, x: (carry + x, x), x[0, 0], x),
        "write": lambda: scan(lambda carry, x: (carry.add_(x), x), x[0], x),
        "other names": lambda: scan_layers([nn.Linear(2, 2), nn.Linear(2, 2, bias=False)], x),
        "other shapes": lambda: scan_layers([nn.Linear(2, 2), nn.Linear(2, 3)], x),
        "heads": lambda: flash_attention(q, q[:, :1], q[:, :1]),
        "one side's segments": lambda: flash_attention(q, q, q, q_segment_ids=q[:, 0, :, 0]),
        "other kernel": lambda: custom_kernel.paged_attention(q),
    }
    return {name: error_of(call) for name, call in calls.items()}, x.cpu()


if __name__ == "__main__":
    torch.set_num_threads(1)  # A pool of threads would not survive a fork.
    torch.manual_seed(0)
    record([alone, in_spmd_mode, gradient_tiles, recomputed, refusals], 0)
