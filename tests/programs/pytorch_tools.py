"""PyTorch's own distributed tools on four replicas, written as for any accelerator."""

import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from common import Net, batches, error_of, folder, loss_of, record, samples, sgd
from llama import STEPS, llama, optimizer_of, take_step, tokens
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.data import DataLoader

import instep

RANK = int(os.environ["LOCAL_RANK"])
DEVICE = torch.device(torch.accelerator.current_accelerator().type, RANK)
WHOLE = states.StateDictOptions(full_state_dict=True)


def mesh_of(**axes):
    return init_device_mesh(DEVICE.type, tuple(axes.values()), mesh_dim_names=tuple(axes))


def weights_of(model):
    found = states.get_model_state_dict(model, options=WHOLE)
    return {name: x.cpu() for name, x in found.items()}


def split(model, mesh):
    columns = "self_attn.[qkv]_proj", "mlp.gate_proj", "mlp.up_proj"
    rows = "self_attn.o_proj", "mlp.down_proj"
    plan = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in rows}
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(model, mesh, plan)
    # The norms' weights must be DTensors too, for the sake of clipping.
    for module in model.modules():
        if "RMSNorm" in type(module).__name__:
            distribute_module(
                module,
                mesh,
                input_fn=lambda _, xs, mesh: dtensor.DTensor.from_local(xs[0], mesh),
                output_fn=lambda _, y, _mesh: y.to_local(),
            )
    return model


def shard(model, mesh, **options):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def train(model, optimizer, steps, rank=RANK, ranks=4):
    """Also what the last step cost."""
    for step in steps:
        instep.sync(wait=True)
        before = instep.metrics()
        take_step(model, optimizer, tokens(step).chunk(ranks)[rank].to(DEVICE))
    instep.sync(wait=True)
    after = instep.metrics()
    cost = {name: after[name] - before[name] for name in ("executions", "compilations")}
    return {"weights": weights_of(model), **cost, "fallbacks": after["fallbacks"]}


def fresh(model, **where):
    return train(model, optimizer_of(model), range(STEPS), **where)


def sharded():
    return fresh(shard(llama(), mesh=None))


def split_in_pairs():
    return fresh(split(llama(), mesh_of(copies=2, tp=2)["tp"]), rank=0, ranks=1)


def both_and_resumed():
    mesh = mesh_of(dp=2, tp=2)
    model = shard(split(llama(), mesh["tp"]), mesh["dp"])
    optimizer, where = optimizer_of(model), {"rank": mesh["dp"].get_local_rank(), "ranks": 2}
    train(model, optimizer, range(2), **where)
    state = dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))
    dcp.async_save(state, checkpoint_id=folder() / "dcp").result()
    both = train(model, optimizer, range(2, STEPS), **where)

    model = shard(llama(seed=1), mesh_of(dp=4))
    optimizer = optimizer_of(model)
    state = dict(zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder() / "dcp")
    states.set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return both, train(model, optimizer, range(2, STEPS))


def train_net(model, accumulate=1):
    optimizer = sgd(model.parameters())
    for index, batch in enumerate(batches(), 1):
        if accumulate > 1:
            model.set_requires_gradient_sync(index % accumulate == 0)
        (loss_of(model, [x.chunk(4)[RANK].to(DEVICE) for x in batch]) / accumulate).backward()
        if index % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return weights_of(model)


def shard_net(model, **options):
    fully_shard([model.up], **options)
    return fully_shard(model, **options)


def hybrid():
    return train_net(shard_net(Net(), mesh=mesh_of(replicate=2, shard=2)))


def resharded_in_pairs():
    return train_net(shard_net(Net(), reshard_after_forward=2))


def offloaded():
    return train_net(shard_net(Net(), offload_policy=CPUOffloadPolicy()))


def accumulated():
    return train_net(shard_net(Net()), accumulate=2)


def divided_by_eight():
    model = fully_shard(Net())
    model.set_gradient_divide_factor(8)
    return train_net(model)


def mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
    model, seen = fully_shard(Net(), mp_policy=policy), set()
    model.up.register_forward_hook(lambda _, _x, y: seen.add(y.dtype))
    return train_net(model), seen


def from_meta():
    with torch.device("meta"):
        model = shard_net(Net())
    model.to_empty(device=DEVICE)
    model.up.reset_parameters()
    drawn = model.up.weight.full_tensor().cpu()
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, Net().state_dict() if RANK == 0 else {}, options=options)
    return drawn, train_net(model)


def first_fsdp():
    return train_net(FullyShardedDataParallel(Net(), device_id=DEVICE))


def first_fsdp_nested():
    policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy([nn.Linear])
    return train_net(
        FullyShardedDataParallel(Net().to(DEVICE), auto_wrap_policy=policy, use_orig_params=True)
    )


def replicated():
    model = Net().to(DEVICE)
    train_net(nn.parallel.DistributedDataParallel(model, device_ids=[RANK], output_device=RANK))
    return weights_of(model)


def left_to_cut():
    """The programs that still hold a whole weight, after each tool has sharded one."""
    tools = [
        fully_shard,
        lambda layer: parallelize_module(layer, mesh_of(tp=4), ColwiseParallel()),
        lambda layer: FullyShardedDataParallel(layer, device_id=DEVICE),
    ]
    layers, counts = [], []
    for tool in tools:
        layers.append(tool(nn.Linear(1024, 1024, bias=False)))
        launched = instep.metrics()["executions"]
        instep.sync(wait=True)
        counts.append(instep.metrics()["executions"] - launched)
    return counts


def gradients(run, inputs, place):
    """Those of `run` on the CPU, and of its inputs as `place` distributes them."""
    found = []
    for each in inputs, place(inputs):
        each = [x.detach().requires_grad_(x.is_floating_point()) for x in each]
        result = run(*each)
        result.square().sum().backward()
        tensors = [result.detach(), *(x.grad for x in each if x.grad is not None)]
        found.append([(x.full_tensor() if hasattr(x, "full_tensor") else x).cpu() for x in tensors])
    return found


def parallel_loss():
    mesh, (x, labels) = mesh_of(tp=4), samples()[:8]

    def place(inputs):
        return [
            distribute_tensor(x, mesh, [y])
            for x, y in zip(inputs, [Shard(1), Replicate()], strict=True)
        ]

    with loss_parallel():
        on_device = [x.requires_grad_(x.is_floating_point()) for x in place([x, labels])]
        (loss := F.cross_entropy(*on_device)).backward()
    return loss.full_tensor().cpu(), on_device[0].grad.full_tensor().cpu()


def attention():
    mesh, generator = mesh_of(dp=2, tp=2), torch.Generator().manual_seed(0)
    inputs = [torch.randn(2, heads, 5, 8, generator=generator) for heads in (4, 2, 2)]
    mask = torch.rand(2, 1, 5, 5, generator=generator) > 0.3

    def place(inputs):
        heads = [Shard(1)] * 3 + [Replicate()]
        return [
            distribute_tensor(x, mesh, [Shard(0), y]) for x, y in zip(inputs, heads, strict=False)
        ]

    def causal(*inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

    def masked(*inputs):
        return F.scaled_dot_product_attention(*inputs, enable_gqa=True)

    placements = causal(*place(inputs)).placements
    return gradients(causal, inputs, place), gradients(masked, [*inputs, mask], place), placements


def split_sequence():
    torch.manual_seed(0)
    mesh, x = mesh_of(tp=4), torch.randn(2, 8, 4)
    model = parallelize_module(
        nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)),
        mesh,
        {
            "0": SequenceParallel(),
            "1": ColwiseParallel(input_layouts=Shard(1)),
            "3": RowwiseParallel(output_layouts=Shard(1)),
        },
    )
    plain = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    plain.load_state_dict(weights_of(model))
    plain(x).square().sum().backward()
    model(x.chunk(4, 1)[RANK].to(DEVICE)).square().sum().backward()
    return [x.grad.full_tensor().cpu() for x in model.parameters()], [
        x.grad for x in plain.parameters()
    ]


def redistributed():
    mesh, whole = mesh_of(a=2, b=2), torch.arange(35.0).view(5, 7)
    x, found = distribute_tensor(whole, mesh, [Shard(0), Shard(1)]), []
    for placements in [Shard(1), Shard(0)], [Shard(0), Shard(0)], [Replicate(), Shard(1)]:
        x = x.redistribute(mesh, placements)
        found.append(x.full_tensor().cpu())
    return found, (x @ x.T).full_tensor().cpu()


def random_numbers():
    torch.manual_seed(3)
    mesh, placements = mesh_of(copies=2, parts=2), [Replicate(), Shard(0)]
    drawn = [dtensor.rand(4, 32, device_mesh=mesh, placements=placements) for _ in range(2)]
    drawn.append(F.dropout(dtensor.ones(4, 32, device_mesh=mesh, placements=placements)))
    return [x.to_local().cpu() for x in drawn]


def meshes():
    converted = instep.Mesh(data=2, tensor=2).to_device_mesh()
    back = instep.Mesh.from_device_mesh(mesh_of(dp=2, tp=2), names=("data", "tensor"))
    return {
        "groups": [dist.get_process_group_ranks(converted.get_group(x)) for x in back.axes],
        "ours": [list(back[x].ordinals) for x in back.axes],
        "slice": error_of(lambda: instep.Mesh.from_device_mesh(converted["tensor"])),
    }


def generic_code():
    module = torch.get_device_module()
    start, end = module.Event(enable_timing=True), module.Event(enable_timing=True)
    start.record()
    with module.stream(side := module.Stream()):
        x = torch.ones(512, 512, device=DEVICE).exp()
    torch.accelerator.current_stream().wait_stream(side)
    end.record()
    torch.accelerator.synchronize()
    loader = DataLoader(range(4), batch_size=2, pin_memory=True, num_workers=RANK % 2)
    compiled = torch.compile(lambda x: x.sin() * 2, backend="instep")
    return {
        "device": x.device,
        "milliseconds": start.elapsed_time(end),
        "bytes": torch.accelerator.memory_allocated(),
        "batches": [batch.to(DEVICE, non_blocking=True).tolist() for batch in loader],
        "compiled": [compiled(torch.zeros(2, device=DEVICE) + i).sum().item() for i in range(3)],
        "another": error_of(lambda: torch.accelerator.set_device_index(RANK + 1)),
    }


CASES = [
    sharded,
    split_in_pairs,
    both_and_resumed,
    hybrid,
    resharded_in_pairs,
    offloaded,
    accumulated,
    divided_by_eight,
    mixed_precision,
    from_meta,
    first_fsdp,
    first_fsdp_nested,
    replicated,
    left_to_cut,
    parallel_loss,
    attention,
    split_sequence,
    redistributed,
    random_numbers,
    meshes,
    generic_code,
]

if __name__ == "__main__":
    torch.accelerator.set_device_index(RANK)
    dist.init_process_group(device_id=DEVICE)
    record(CASES, RANK)
    dist.destroy_process_group()
