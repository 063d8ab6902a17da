"""A torch_xla script, for `instep run --replicas 2`."""

import os
import time
import warnings
from importlib.metadata import version

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
import torch_xla.utils.serialization as xser
from common import PLAN, Net, adam, batches, error_of, folder, loss_of, record, sgd, weights_of
from torch_xla import _missing
from torch_xla._internal import tpu
from torch_xla.amp import autocast, syncfree
from torch_xla.distributed import fsdp
from torch_xla.distributed.fsdp.wrap import always_wrap_policy
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer
from torch_xla.experimental.splash_attention import splash_attention
from torch_xla.utils.checkpoint import checkpoint

import instep
from instep._launch import spawning

SERIAL = xmp.MpSerialExecutor()


def own_batches():
    shares = [[part.chunk(2)[xm.get_ordinal()] for part in batch] for batch in batches()]
    return pl.MpDeviceLoader(shares, xm.xla_device())


def train(model, optimizer, step, steps=slice(None)):
    for batch in list(own_batches())[steps]:
        optimizer.zero_grad(set_to_none=True)
        loss_of(model, batch).backward()
        step(optimizer)


def own(*values):
    return torch.tensor(values, device=torch_xla.device()) + xr.global_ordinal()


def place():
    return xm.get_ordinal(), xm.xrt_world_size(), xm.is_master_ordinal(), xr.local_ordinal()


def tutorial_loop():
    model = xmp.MpModelWrapper(Net(seed=xm.get_ordinal())).to(xm.xla_device())
    xm.broadcast_master_param(model)
    optimizer, losses = sgd(model.parameters()), []
    for batch in own_batches():
        optimizer.zero_grad()
        loss = loss_of(lambda x: checkpoint(model, x), batch)
        loss.backward()
        xm.optimizer_step(optimizer)
        xm.add_step_closure(lambda value: losses.append(value.item()), (loss,))
    xm.save(model.state_dict(), folder() / "model.pt")
    xser.save({"model": model.state_dict(), "steps": 4}, folder() / "parts.pt")
    xm.rendezvous("saved")
    return weights_of(model), len(losses), xser.load(folder() / "parts.pt")


def collectives():
    in_place, sent, output = [own(1.0), own(2.0)], [own(5.0)], own(0.0, 0.0)
    xm.all_reduce(xm.REDUCE_SUM, in_place, scale=0.5)
    xm.collective_broadcast(sent, root_ordinal=1)
    xm.all_gather(own(3.0), output=output)
    dist.init_process_group("xla", init_method="xla://")
    dist.all_reduce(through_c10d := own(1.0))
    tensors = {
        "in place": torch.cat(in_place),
        "broadcast": sent[0],
        "gathered": output,
        "product": xm.all_reduce(xm.REDUCE_MUL, own(2.0)),
        "alone": xm.all_reduce("sum", own(2.0), groups=[[0], [1]]),
        "scattered": xm.reduce_scatter("sum", own(1.0, 5.0), 2.0, 0, 2),
        "exchanged": xm.all_to_all(own(0.0, 10.0), 0, 0, 2),
        "permuted": xm.collective_permute(own(7.0), [[0, 1], [1, 0]]),
        "c10d": through_c10d,
    }
    return {name: value.tolist() for name, value in tensors.items()} | {
        "rendezvous": xm.rendezvous("tag", b"x" * xm.get_ordinal()),
        "mesh": xm.mesh_reduce("tag", {"n": own(1)}, lambda all: [int(x["n"]) for x in all]),
        "chosen": xm.do_on_ordinals(lambda x: x.device.type, (own(1),), ordinals=(1,)),
    }


def compiled():
    @torch.compile(backend="openxla", fullgraph=True)
    def step(x):
        return xm.all_gather(x) + xm.all_reduce("sum", x)

    return step(own(1.0)).tolist()


def derivatives():
    def gradient(collective):
        x = own(2.0).requires_grad_()
        y = collective(x)
        (y * own(10.0, 20.0)[: len(y)]).sum().backward()
        return x.grad.item()

    return [
        gradient(xf.all_gather),
        *(gradient(lambda x, op=op: xf.all_reduce(op, x, 0.5)) for op in ("sum", "mul", "max")),
    ]


def batch_norm():
    norm = xf.SyncBatchNorm(4).to(xm.xla_device())
    return norm(next(iter(own_batches()))[0]).detach().cpu(), weights_of(norm)


def told():
    """What is said of the results that stay as wrong as torch_xla's."""
    _missing.say_once.cache_clear()
    x, model = own(1.0).requires_grad_(), Net().to(xm.xla_device())
    loss_of(model, next(iter(own_batches()))).backward()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            xf.all_reduce("sum", x)
            xf.all_gather(x)
            xm.reduce_gradients(adam(model.parameters()), groups=[[0], [1]])
    return [(str(each.message), each.filename == __file__) for each in caught]


def zero():
    def made(model):
        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, max_norm=0.2, lr=0.01)

    model = Net().to(xm.xla_device())
    first = made(model)
    train(model, first, lambda optimizer: optimizer.step(), slice(2))
    second = made(model)
    second.load_state_dict(first.state_dict())
    train(model, second, lambda optimizer: optimizer.step(), slice(2, None))
    return weights_of(model), second.state_dict()["base_state"][2]["exp_avg"].shape


def sharded():
    def wrap(module, **options):
        return fsdp.XlaFullyShardedDataParallel(fsdp.checkpoint_module(module), **options)

    def step(optimizer):
        model.clip_grad_norm_(0.2)
        xm.optimizer_step(optimizer)

    model = fsdp.XlaFullyShardedDataParallel(
        Net(), auto_wrap_policy=always_wrap_policy, auto_wrapper_callable=wrap
    )
    train(model, adam(model.parameters()), step)
    saved = {"model": model.state_dict(), "shard_metadata": model.get_shard_metadata()}
    xm.save(saved, folder() / f"shard-{xm.get_ordinal()}.pth", master_only=False)
    xm.rendezvous("saved")
    whole, _ = fsdp.consolidate_sharded_model_checkpoints(f"{folder()}/shard", save_model=False)
    return whole, sum(parameter.numel() for parameter in model.parameters())


def hybrid():
    """For 4 replicas: two copies of a model, each sharded over two."""
    within, between, k = [[0, 1], [2, 3]], [[0, 2], [1, 3]], xm.get_ordinal()

    def wrap(**options):
        return fsdp.XlaFullyShardedDataParallel(Net(), sharding_groups=within, **options)

    model = wrap(sharding_rank=k % 2, sharding_world_size=2)
    optimizer = sgd(model.parameters())
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, [part.chunk(4)[k].to(xm.xla_device()) for part in batch]).backward()
        xm.reduce_gradients(optimizer, groups=within)  # FSDP has done this.
        xm.reduce_gradients(optimizer, groups=between)
        model.clip_grad_norm_(0.3, groups=within)
        optimizer.step()
    refused = (
        lambda: xm.optimizer_step(optimizer),
        lambda: model.clip_grad_norm_(0.3, groups=between),
        lambda: wrap(sharding_rank=1 - k % 2),
        lambda: wrap(sharding_world_size=4),
    )
    errors = [error_of(call) for call in refused]
    return list(instep.full_state_dict(model).values()), errors


def on_a_mesh():
    """For 4 replicas too."""
    mesh = instep.Mesh(data=2, tensor=2)
    model = instep.parallelize(Net(), mesh, PLAN)
    optimizer = sgd(model.parameters())
    own = [part.chunk(2)[mesh["data"].rank].to(xm.xla_device()) for part in next(batches())]
    loss_of(model, own).backward()
    xm.optimizer_step(optimizer)
    return instep.full_state_dict(model)


def random_state():
    def draw():
        return torch.rand(2, device=xm.xla_device()).tolist()

    found = {}
    for seed in 5, 2**40, 2**64 - 1:
        torch.manual_seed(seed)
        unsaved = [draw(), draw()]
        torch.manual_seed(seed)
        saved = [(xm.get_rng_state(), draw()) for _ in range(2)]
        repeats = []
        for state, _ in saved:
            torch.manual_seed(0)
            xm.set_rng_state(state)
            repeats.append(draw())
        found[seed] = unsaved, saved, repeats
    return found


def mixed_precision():
    layer = torch.nn.Linear(1, 1).to(xm.xla_device())
    with autocast(xm.xla_device()):
        output = layer(own(1.0))
    output.backward()
    optimizer, weights = syncfree.SGD(layer.parameters(), lr=1.0), [layer.bias.item()]
    for overflow in 1.0, 0.0:
        optimizer.step(found_inf=torch.tensor(overflow, device=xm.xla_device()))
        weights.append(layer.bias.item())
    return output.dtype, weights


def narrowing():
    def third():
        value = torch.ones(1, device=xm.xla_device()) / 3
        return value.dtype, value.item()

    os.environ["XLA_USE_BF16"] = "1"
    narrow = third()
    del os.environ["XLA_USE_BF16"]
    return narrow, third()


def narrow_steps():
    weight = torch.ones(2, device=xm.xla_device(), requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.AdamW([weight], lr=0.01, fused=True)
    os.environ["XLA_USE_BF16"] = "1"
    xm.optimizer_step(optimizer)
    optimizer.state[weight]["step"].fill_(255)
    for _ in range(4):
        xm.optimizer_step(optimizer)
    del os.environ["XLA_USE_BF16"]
    xm.mark_step()
    return optimizer.state[weight]["step"].item(), weight.detach().cpu()


def metrics():
    x = torch.ones(17, device=xm.xla_device())
    xm.wait_device_ops()
    met.clear_all()
    for _ in range(3):
        x = x.sin()
        torch_xla.sync(wait=True)
    counts = [met.metric_data(name)[0] for name in ("CompileTime", "ExecuteTime")]
    return counts, met.counter_value("MarkStep"), met.metrics_report()


def one_at_a_time():
    def hold():
        start = time.time()
        time.sleep(0.2)
        return start, time.time()

    xm.rendezvous("together")
    return SERIAL.run(hold)


def refusals():
    @torch_xla.compile(full_graph=True)
    def reads():
        return own(1.0).exp() * own(1.0).exp().item()

    return [
        error_of(call)
        for call in (
            lambda: xs.mark_sharding(own(1.0), xs.get_1d_mesh(), (0,)),
            lambda: splash_attention(1, 2, 3),
            lambda: xm.all_reduce("mean", own(1.0)),
            lambda: xm.reduce_scatter("sum", own(1.0, 2.0), 1.0, 0, 8),
            lambda: xm.xla_device(5),
            lambda: xmp.spawn(print),
            reads,
        )
    ]


def replica(index):
    torch.set_num_threads(2)
    torch.rand(1 << 20).sin()
    torch.set_num_threads(1)
    cases = (
        place,
        tutorial_loop,
        collectives,
        derivatives,
        batch_norm,
        told,
        zero,
        sharded,
        random_state,
    )
    precisions = mixed_precision, narrowing, narrow_steps
    record([*cases, compiled, *precisions, metrics, one_at_a_time, refusals], index)


def before_spawn():
    started = torch_xla._XLAC._xla_runtime_is_initialized()
    return version("torch_xla"), COUNTED, THREADS_STARTED, started


def after_spawn():
    return xr.world_size(), tpu.num_available_devices(), xm.all_reduce("sum", own(3.0)).item()


def note_ordinal(index):
    (folder() / f"again-{index}-of-{xr.world_size()}").touch()


THREADS = len(os.listdir("/proc/self/task"))
COUNTED = tpu.num_available_devices(), xr.global_runtime_device_count(), str(xm.xla_device())
THREADS_STARTED = len(os.listdir("/proc/self/task")) - THREADS

if __name__ == "__main__":
    record([before_spawn], f"copy-{xr.global_ordinal()}")
    torch.set_num_threads(2)
    torch.rand(1 << 20).sin()  # OpenMP's threads start, and a fork has none of them.
    xmp.spawn(replica, start_method="fork")
    spawning.spawn(lambda: record([hybrid, on_a_mesh], f"of-4-{xm.get_ordinal()}"), 4, "fork")
    record([after_spawn], f"parent-{os.getpid()}")
    torch_xla.launch(note_ordinal)
