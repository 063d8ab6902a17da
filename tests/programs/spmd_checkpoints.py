"""Checkpoints in SPMD mode on four devices, and to and from the other layouts. Jobs are forks."""

import contextlib
import os
import signal
import threading
from unittest import mock

import fsspec
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from common import PLAN, Net, adam, batches, error_of, folder, loss_of, record, weights_of
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

import instep
import instep.compat
from instep._launch.spawning import spawn, use_spmd
from instep._runtime import spmd

# isort: split
import torch_xla.distributed.spmd as xs
from torch_xla.experimental.distributed_checkpoint import (
    CheckpointManager,
    SPMDLoadPlanner,
    SPMDSavePlanner,
    prime_optimizer,
)

# Three rows among four devices leave one with padding alone.
SPECS = {
    "rows": {"up.weight": (("a", "b"), None), "down.weight": (("b", "a"), None), "up.bias": ("a",)},
    "tiles": {"up.weight": ("b", "a"), "down.weight": (None, "a"), "down.bias": (None,)},
    "none": {},
}
LAYOUTS = {
    "data": ({"data": 2}, {}),
    "tensor": ({"tensor": 2}, {"plan": PLAN}),
    "sharded": ({"data": 2}, {"shard": "parameters"}),
    "single": ({"data": 1}, {}),
}
# Each takes one step, from what the one before has saved.
CHAIN = ["single", "rows", "tensor", "tiles", "sharded", "rows", "data", "none", "tiles", "single"]
STEPS = list(batches(3))[: len(CHAIN)]


def in_spmd_mode(work):
    def job():
        os.environ["CPU_NUM_DEVICES"] = "4"
        use_spmd()
        return work()

    return spawn(job, 1, "fork")[0]


def grid():
    return xs.Mesh(range(4), (2, 2), ("a", "b"))


def marked(specs, seed=0):
    model = Net(seed).to("xla")
    for name, spec in SPECS[specs].items():
        xs.mark_sharding(model.get_parameter(name), grid(), spec)
    return model


def marks_of(tensors):
    return [spmd.mark_of(x) for x in tensors]


def on_cpu(nest):
    return tree_map_only(torch.Tensor, lambda x: x.detach().to("cpu", copy=True), nest)


def train(model, optimizer, steps, dropout=0.0):
    for x, y in steps:
        loss_of(model, (F.dropout(x.to("xla"), dropout), y.to("xla"))).backward()
        optimizer.step()
        optimizer.zero_grad()


def chain():
    path = folder() / "chain"

    def link(step, model, rows=lambda x: x):
        state = {"model": model, "optimizer": adam(model.parameters())}
        if step:
            assert instep.load(path, **state) == {"step": step}
        train(*state.values(), [map(rows, STEPS[step])])
        instep.save(path, **state, step=step + 1)
        return instep.full_state_dict(model)

    def on_replica(step, sizes, options):
        mesh = instep.Mesh(**sizes)
        model = instep.parallelize(Net(step), mesh, **options)
        count = sizes.get("data", 1)
        return link(step, model, lambda x: x.chunk(count)[instep.ordinal() % count])

    for step, name in enumerate(CHAIN):
        if name in SPECS:
            end = in_spmd_mode(lambda: link(step, marked(name, step)))  # noqa: B023
        else:
            count = max(LAYOUTS[name][0].values())
            end = spawn(lambda: on_replica(step, *LAYOUTS[name]), count, "fork")[0]  # noqa: B023
    return end


def resumed():
    def start(seed):
        model = marked("rows", seed)
        optimizer = adam(model.parameters())
        torch.manual_seed(seed)
        train(model, optimizer, STEPS[:1], 0.5)
        xs.mark_sharding(optimizer.state[model.down.bias]["exp_avg"], grid(), ("b",))
        return {"model": model, "optimizer": optimizer}

    def marks(model, optimizer):
        return marks_of([*model.parameters(), optimizer.state[model.down.bias]["exp_avg"]])

    found, first = {}, start(0)
    for writers in "all", "first", "each":
        instep.save(folder() / writers, **first, writers=writers, wait=False)
    instep.save(folder() / "weights", model=first["model"], writers="first")
    opened = safetensors.torch.load_file(folder() / "weights"), weights_of(first["model"])
    train(*first.values(), STEPS[1:3], 0.5)
    for writers in "all", "first", "each":
        second = start(1)
        instep.load(folder() / writers, **second)
        kept = marks(**second)
        train(*second.values(), STEPS[1:3], 0.5)
        found[writers] = weights_of(second["model"]), kept
    return found, (weights_of(first["model"]), marks(**first)), opened


def planned():
    def state_of(specs, seed):
        model = marked(specs, seed) if specs else Net(seed)
        half = torch.full((5, 3), seed, dtype=torch.bfloat16).cumsum(0).to(model.up.bias.device)
        wrapped = xs.mark_sharding(half, grid(), ("a", "b")) if specs else half
        return {"model": model.state_dict(), "half": wrapped, "note": f"seed {seed}"}

    def plain(state):
        return on_cpu(state["model"]), state["half"].cpu(), state["note"]

    found, expected = {}, plain(state_of(None, 1))
    for source in "rows", None:
        path = folder() / f"planned-{source}"
        dcp.save(state_of(source, 1), checkpoint_id=path, planner=source and SPMDSavePlanner())
        for target in "rows", "tiles", "none", None:
            state = state_of(target, 2)
            tensors = list(state["model"].values()) if target else []
            before = marks_of(tensors)
            dcp.load(state, checkpoint_id=path, planner=target and SPMDLoadPlanner())
            found[source, target] = plain(state), marks_of(tensors) == before
    saved = dcp.FileSystemReader(folder() / "planned-rows").read_metadata().state_dict_metadata
    return found, expected, {name: len(saved[f"model.{name}"].chunks) for name in expected[0]}


def managed():
    def state_of(model, optimizer):
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    found = []
    for path in folder() / "managed", "memory://managed/run":
        manager, model = CheckpointManager(path, 2, max_pending_async=2), marked("rows")
        optimizer, gate, save = adam(model.parameters()), threading.Event(), manager._save
        # The writing starts only when training has gone on.
        manager._save = lambda *args, gate=gate, save=save: (gate.wait(), save(*args))
        answers = []
        for step, batch in enumerate(STEPS[:3], 1):
            train(model, optimizer, [batch])
            answers.append(manager.save_async(step, state_of(model, optimizer)))
        listed = manager.all_steps()
        gate.set()
        manager.join()
        model = marked("tiles", 1)
        optimizer = prime_optimizer(torch.optim.AdamW(model.parameters(), lr=9))
        manager = CheckpointManager(path, 2)
        manager.restore(2, state := state_of(model, optimizer))
        optimizer.load_state_dict(state["optimizer"])
        train(model, optimizer, STEPS[2:4])
        found.append((answers, listed, manager.all_steps(), weights_of(model)))
    return found


def restored(manager):
    """The value that each listed step holds."""
    states = {step: {"x": torch.zeros(4)} for step in manager.all_steps()}
    for step, state in states.items():
        manager.restore(step, state)
    return {step: state["x"][0].item() for step, state in states.items()}


def holding(value):
    return {"x": xs.mark_sharding(torch.full((4,), float(value)).to("xla"), grid(), ("a",))}


def kept():
    path = folder() / "kept"
    manager = CheckpointManager(path, 10, max_to_keep=2)
    for step in 10, 20, 30:
        manager.save(step, holding(step))
    (path / "20/notes.txt").write_text("mine")
    manager = CheckpointManager(path, 10, max_to_keep=2)
    manager.save(20, holding(21))
    manager.save(5, holding(5), force=True)
    found = {"oldest goes": restored(manager), "names": sorted(os.listdir(path))}
    with mock.patch.object(dcp.FileSystemWriter, "finish", side_effect=OSError("Disk full")):
        found["errors"] = [
            error_of(lambda step=x: manager.save(step, holding(0))) for x in (20, 40)
        ]
        manager.save_async(50, holding(0))
        manager._pending[0].thread.join()
    found["after failures"] = restored(CheckpointManager(path, 10))
    found["errors"].append(error_of(lambda: manager.save(60, holding(60))))
    found["after that"] = restored(manager)
    found["notes"] = os.listdir(path / "20") if (path / "20").exists() else None
    found["unknown"] = error_of(lambda: manager.restore(40, holding(0)))
    found["interval"] = error_of(lambda: CheckpointManager(path, 0))
    return found


class Killed(BaseException):
    pass


def killed():
    """What is left if a second save of a step stops before each change to the folder in turn."""
    found, local = [], type(fsspec.filesystem("file"))
    while not found or found[-1][0]:
        manager = CheckpointManager(folder() / f"killed-{len(found)}", 1, max_to_keep=1)
        manager.save(1, holding(1))
        allowed = iter(range(len(found)))

        def dying(original, allowed=allowed):
            def call(*args, **kwargs):
                if next(allowed, None) is None:
                    raise Killed
                return original(*args, **kwargs)

            return call

        changes = {x: dying(getattr(local, x)) for x in ("mv", "cp_file", "rm_file", "pipe_file")}
        was_killed = True
        with mock.patch.multiple(local, **changes), contextlib.suppress(Killed):
            manager._save(1, {"x": torch.full((4,), 2.0)})
            was_killed = False
        left = restored(manager)
        manager.save(1, holding(3))
        found.append((was_killed, left, restored(manager), os.listdir(manager.base_path)))
    return found


def preempted():
    manager, answers = CheckpointManager(folder() / "preempted", 100), []
    for step in 1, 2, 3:
        saved = manager.save(step, holding(step))
        if step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        answers.append((saved, manager.reached_preemption(step)))
    return answers, restored(manager)


if __name__ == "__main__":
    torch.set_num_threads(1)  # A pool of threads would not survive a fork.
    adam(Net().parameters())  # Which imports what all optimizers need.
    record([chain], 0)
    os.environ["CPU_NUM_DEVICES"] = "4"
    use_spmd()
    record([resumed, planned, managed, kept, killed, preempted], 1)
