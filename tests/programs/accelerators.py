"""Jobs on the mock plugin, which its test has installed as the GPU's and as the TPU's."""

import os
import pickle

import torch
import torch.distributed as dist
from common import PLAN, Net, batches, error_of, folder, loss_of, record, sgd

import instep
import instep.compat

# isort: split
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr


def train(tensor=1):
    mesh = instep.Mesh(data=instep.world_size() // tensor, tensor=tensor)
    model = instep.parallelize(Net(), mesh, PLAN if tensor > 1 else None)
    optimizer, data = sgd(model.parameters()), mesh["data"]
    for batch in batches():
        loss = loss_of(model, [x.chunk(data.size)[data.rank].to("xla") for x in batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if instep.ordinal() == 0:
            print(loss.exp().item())
    return instep.full_state_dict(model)


def on_each(work, name):
    """The results by ordinal, and what the plugin saw. Forks start sooner than interpreters."""
    log = folder() / f"{name}.log"
    os.environ["MOCK_LOG"] = str(log)
    torch_xla.launch(
        lambda index: (folder() / f"{name}-{index}").write_bytes(pickle.dumps(work())),
        start_method="fork",
    )
    results = [pickle.loads(path.read_bytes()) for path in sorted(folder().glob(f"{name}-*"))]
    return results, log.read_text().splitlines()


def gpus():
    os.environ.update(PJRT_DEVICE="CUDA", MOCK_NAME="cuda", PJRT_ALLOCATOR_FRACTION="0.5")
    return on_each(lambda: (train(), xr.device_type(), xm.get_memory_info()), "gpus")


def gpus_again():
    return on_each(train, "again")


def steps_on_a_slow_chip():
    def work():
        model = instep.parallelize(torch.nn.Embedding(9, 4), instep.Mesh(data=2))
        optimizer = sgd(model.parameters())
        for step in range(7):
            if step == 4:  # The weights have just been compared, and are next after the eighth.
                instep.sync(wait=True)
                os.environ["MOCK_FAULT"] = "slow"
            model(torch.tensor([step]).to("xla")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            instep.preempted()
        instep.sync(wait=True)
        del os.environ["MOCK_FAULT"]

    return on_each(work, "slow")


def a_bad_index_on_one_replica():
    def work():
        table = torch.ones(3).to("xla")
        index = (table[:1] * 3).long() if instep.ordinal() else torch.tensor([0]).to("xla")
        return error_of(instep.all_reduce(table[index.clone()]).tolist)

    error_of(lambda: on_each(work, "doubt"))
    return pickle.loads((folder() / "doubt-0").read_bytes())


def a_bad_index_beside_empty_ones():
    def work():
        table = torch.ones(3, 3).to("xla")
        rows = torch.zeros(0, dtype=torch.long).to("xla")
        picked = table[rows].sum() + table[(table[0] * 3).long()].sum()
        return error_of(picked.item)

    return on_each(work, "empty")[0][0]


def mixed_precision():
    from accelerate import Accelerator

    def work():
        accelerator = Accelerator(mixed_precision=precision)
        model = Net()
        model, optimizer = accelerator.prepare(model, sgd(model.parameters()))
        dtypes = []
        model.up.register_forward_hook(lambda *given: dtypes.append(given[-1].dtype))
        for batch in batches():
            accelerator.backward(
                loss_of(
                    model, [x.chunk(instep.world_size())[instep.ordinal()].to("xla") for x in batch]
                )
            )
            optimizer.step()
            optimizer.zero_grad()
        return dtypes[0], instep.full_state_dict(model)

    found = {}
    for platform, precision in ("CUDA", "bf16"), ("CUDA", "fp16"), ("TPU", "bf16"):
        os.environ.update(PJRT_DEVICE=platform, MOCK_NAME=platform.lower())
        found[platform, precision] = on_each(work, platform + precision)[0][0]
    return found


def one_replica_alone_uses_its_device():
    return on_each(
        lambda: instep.ordinal() or torch.ones(3, device="xla").exp().sum().item(), "one"
    )


def replicas_that_differ():
    def work():
        x = torch.ones(3, device="xla")
        return instep.all_reduce(x.sin() if instep.ordinal() else x.cos()).tolist()

    return on_each(work, "differ")


def a_step_in_pieces():
    def chain(bad_turn):
        x = torch.arange(4.0).to("xla")
        for turn in range(100):
            index = (x * 0).long() + (4 if turn == bad_turn else turn % 4)
            x = (0.2 * (x[index] + 2 * x)).cos()
        return x.tolist()

    def work():
        return chain(None), instep.metrics()["executables"], error_of(lambda: chain(70))

    return on_each(work, "pieces")[0][0]


def a_peer_that_fails_inside_a_program():
    def work():
        os.environ["MOCK_FAULT"] = "lost chip"
        return error_of(instep.all_reduce(torch.ones(3, device="xla")).tolist)

    # The first replica's device stays stuck, so it fails again as it leaves.
    return error_of(lambda: on_each(work, "lost")), pickle.loads((folder() / "lost-0").read_bytes())


def a_plugin_that_does_not_join_processes():
    os.environ["MOCK_FAULT"] = "one device"
    try:
        return error_of(lambda: on_each(instep.barrier, "apart"))
    finally:
        del os.environ["MOCK_FAULT"]


def tpus():
    os.environ.update(PJRT_DEVICE="TPU", MOCK_NAME="tpu")
    return on_each(lambda: (train(tensor=2), dict(os.environ)), "tpus")


def messages():
    def work():
        dist.init_process_group("xla")
        own, got = torch.full((2, 3), float(instep.ordinal())).to("xla"), torch.ones(6).to("xla")
        if instep.ordinal() in (1, 3):
            other = 4 - instep.ordinal()
            for work in dist.isend(own.exp(), other), dist.irecv(got, other):
                work.wait()
        return instep.all_gather(got[:1]).tolist(), instep.metrics()["fallbacks"]

    return on_each(work, "messages")


def after_the_device_has_started():
    torch.ones(1, device=instep.device())
    held = error_of(lambda: instep.launch(print))
    os.environ["PJRT_DEVICE"] = "CPU"
    return held, error_of(instep.device)


if __name__ == "__main__":
    cases = [gpus, gpus_again, one_replica_alone_uses_its_device, replicas_that_differ]
    cases += [a_peer_that_fails_inside_a_program, a_plugin_that_does_not_join_processes]
    cases += [steps_on_a_slow_chip, a_bad_index_on_one_replica, a_step_in_pieces, mixed_precision]
    cases += [a_bad_index_beside_empty_ones]
    record([*cases, tpus, messages, after_the_device_has_started], 0)
