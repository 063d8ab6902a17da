"""Saves of replicas that differ, for `instep run`. A job of 4 loads what a job of 2 has saved."""

import itertools
import random

import numpy as np
import torch
from common import PLAN, Net, batches, eager, error_of, folder, loss_of, record, weights_of
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

import instep
from instep import model_parallel

WRITERS = "all", "first"


class Meter:
    def __init__(self, total=0):
        self.total = total

    def state_dict(self):
        return {"names": set("abcdefgh"), "best": float("nan"), "total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def with_buffer():
    model = Net()
    model.register_buffer("seen", torch.zeros(1))
    return model


def parallel(model, tensor=1, shard=None):
    mesh = instep.Mesh(data=instep.world_size() // tensor, tensor=tensor)
    return instep.parallelize(model, mesh, PLAN if tensor > 1 else None, shard)


def backward(model, batch):
    own = [part.chunk(instep.world_size())[instep.ordinal()] for part in batch]
    dtype = model.up.weight.dtype
    loss_of(model, (own[0].to(instep.device(), dtype), own[1].to(instep.device()))).backward()


def train(model, optimizer, start, stop):
    for batch in itertools.islice(batches(), start, stop):
        backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def folds():
    model = Net(seed=instep.ordinal()).to(instep.device())
    errors = [
        error_of(lambda w=writers: instep.save(folder() / "folds" / w, model=model, writers=w))
        for writers in WRITERS
    ]
    is_untouched = not (folder() / "folds").exists()
    path, loaded = folder() / f"fold-{instep.ordinal()}", Net(seed=9)
    instep.save(path, model=model, writers="each")
    instep.load(path, model=loaded)
    return errors, is_untouched, weights_of(loaded)


def moments():
    model = Net().to(instep.device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    train(model, optimizer, 0, 1)
    return error_of(lambda: instep.save(folder() / "moments", model=model, optimizer=optimizer))


def one_file_for_two():
    error = error_of(lambda: instep.save(folder() / "both", own=instep.ordinal(), writers="each"))
    instep.barrier()
    return error, instep.load(folder() / "both")["own"]


def own_state():
    own, found = instep.ordinal() + 1, {}
    for writers in WRITERS:
        path, model = folder() / f"own-{writers}", parallel(with_buffer())
        model.seen.fill_(own)
        extra = {"step": 5, "loss": torch.tensor(own / 2, device=instep.device())}
        extra |= {"rows": np.arange(own), f"only_{own}": own}
        instep.save(path, model=model, meter=Meter(own), alike=Meter(7), writers=writers, **extra)
        model, meter = parallel(with_buffer()), Meter()
        extra = instep.load(path, model=model, meter=meter)
        extra |= {"loss": extra["loss"].item(), "rows": extra["rows"].tolist()}
        found[writers] = model.seen.item(), meter.total, extra
    return found


def of_fairscale():
    """A layer whose shards are plain tensors, with a gradient."""
    if not model_parallel.model_parallel_is_initialized():
        model_parallel.initialize_model_parallel(instep.world_size())
    torch.manual_seed(0)
    layer = model_parallel.ColumnParallelLinear(4, 6).to(instep.device())
    layer(next(batches())[0].to(instep.device())).square().mean().backward()
    return layer


def copies_of_bare_shards():
    path, model, average = folder() / "copies", of_fairscale(), torch.nn.Module()
    best = {name: x.clone() for name, x in model.state_dict().items()}
    average.register_buffer("weight", best["weight"])
    errors = [
        error_of(lambda given=given: instep.save(path, **given))
        for given in (
            {"best": best},
            {"model": model, "best": best},
            {"model": model, "best": best, "writers": "first"},
            {"model": model, "average": average},
        )
    ]
    return errors, path.exists()


def flattened_shards():
    path, model = folder() / "flattened", parallel(Net(), shard="parameters")
    flat = model.up.weight.detach().to_local().cpu().flatten()
    instep.save(path, model=model, flat=flat)
    is_own = instep.load(path, model=model)["flat"].equal(flat)
    others = {"model": parallel(Net())}, {"model": parallel(Net(), tensor=2)}, {}
    return is_own, [error_of(lambda given=g: instep.load(path, **given)["flat"]) for g in others]


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def seed(of_torch, of_others):
    torch.default_generator.manual_seed(of_torch)
    random.seed(of_others)
    np.random.seed(of_others)


def resumed_draws(name, tensor, script_seed):
    model = parallel(Net(), tensor)
    seed(script_seed, script_seed)
    instep.load(folder().parent / "2" / name, model=model)
    return draws()


def saved_streams():
    found = {}
    for name, tensor, seeds in (
        ("apart", 1, (instep.ordinal(), instep.ordinal())),
        ("torch apart", 1, (instep.ordinal(), 5)),
        ("peers", 2, (3, 3)),
    ):
        model = parallel(Net(), tensor)
        seed(*seeds)
        instep.save(folder() / name, model=model)
        found[name] = draws()
    return found


def resumed_streams():
    return {
        "2 x 2": resumed_draws("apart", 2, 0),
        "4": resumed_draws("apart", 1, 0),
        "torch apart": resumed_draws("torch apart", 1, instep.ordinal()),
        "peers, one seed": resumed_draws("peers", 1, 0),
        "peers, seeded by rank": resumed_draws("peers", 1, instep.ordinal()),
    }


def zero_of(seed=0, dtype=torch.float32):
    model = Net(seed).to(instep.device(), dtype)
    options = {"lr": 0.01, "grad_clipping": False}
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **options)
    return {"model": model, "optimizer": optimizer}


def zero_round_trip():
    found = {}
    for dtype, writers in (torch.float32, "all"), (torch.bfloat16, "first"):
        path = folder() / f"zero-{writers}"
        unbroken, resumed = zero_of(0, dtype), zero_of(1, dtype)
        train(*unbroken.values(), 0, 2)
        instep.save(path, **unbroken, writers=writers)
        instep.load(path, **resumed)
        found[dtype] = [train(*each.values(), 2, 4) for each in (resumed, unbroken)]
    return found


def zero_on_more_replicas():
    resumed = zero_of(1)
    instep.load(folder().parent / "2" / "zero-all", **resumed)
    return train(*resumed.values(), 2, 4)


def zero_after_writes():
    loaded, written = zero_of(1), zero_of(1)
    loaded["model"].load_state_dict(Net().state_dict())
    for own, new in zip(written["model"].parameters(), Net().parameters(), strict=True):
        own.data.copy_(new.data)
    return [train(*each.values(), 0, 4) for each in (loaded, written)]


class Normalized(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1, by_norm=False):
        super().__init__(params, {"lr": lr})
        self.by_norm = by_norm

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                by_norm = self.by_norm or group.get("by_norm")
                parameter.sub_(parameter.grad * group["lr"] / (parameter.grad.norm() ** by_norm))


class Unbuildable(Normalized):
    def __init__(self, params, by_norm):
        super().__init__(params, by_norm=by_norm)


def optimizers_of_bare_shards():
    makers = {
        "unbuildable": lambda p: Unbuildable(p, True),
        "by an attribute": lambda p: Normalized(p, by_norm=True),
        "by a group": lambda p: Normalized([{"params": p, "by_norm": True}]),
        "in a warm-up": lambda p: Normalized([{"params": p, "by_norm": True}], lr=0.0),
        "elementwise": lambda p: Normalized([{"params": p, "by_norm": False}]),
    }
    parameters = list(of_fairscale().parameters())
    return {name: error_of(lambda m=make: m(parameters).step()) for name, make in makers.items()}


def by_norm(parameters):
    return Normalized(parameters, by_norm=True)


def optimizers_of_shards():
    model = parallel(Net(), shard="optimizer")
    error = error_of(lambda: ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD))
    return error, train(model, by_norm(model.parameters()), 0, 4), eager(batches(), by_norm)


if __name__ == "__main__":
    of_two = folds, moments, one_file_for_two, own_state, flattened_shards, saved_streams
    of_two += zero_round_trip, zero_after_writes, optimizers_of_shards
    of_two += copies_of_bare_shards, optimizers_of_bare_shards
    of_four = resumed_streams, zero_on_more_replicas
    record(of_two if instep.world_size() == 2 else of_four, instep.ordinal())
