"""Exercises the torch.distributed backend. Every launcher runs this same file."""

import contextlib
import copy

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import instep


def check(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False, check_dtype=False)


def check_collectives(device, group=None):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    ranks, options = range(size), {"group": group}

    def of(rank, length=None):
        return (torch.arange(2 * size if length is None else length) + 10.0 * rank).to(device)

    def blank(length=2 * size):
        return torch.full((length,), -1.0, device=device)

    total, everything = sum(of(r) for r in ranks), torch.cat([of(r) for r in ranks])
    part, checks = slice(2 * rank, 2 * rank + 2), []
    for op, expected in (
        (dist.ReduceOp.SUM, total),
        (dist.ReduceOp.AVG, total / size),
        (dist.ReduceOp.MAX, of(size - 1)),
    ):
        work = dist.all_reduce(x := of(rank), op, async_op=True, **options)
        work.wait()
        checks += [(x, expected), (work.get_future().wait()[0], expected)]
    dist.broadcast(x := of(rank), group_src=1, **options)
    checks.append((x, of(1)))
    dist.reduce(x := of(rank), group_dst=1, **options)
    checks.append((x, total if rank == 1 else of(rank)))

    dist.all_gather(xs := [blank() for _ in ranks], of(rank), **options)
    checks.append((xs, [of(r) for r in ranks]))
    dist.all_gather(xs := [blank(r) for r in ranks], of(rank, rank), **options)
    checks.append((xs, [of(r, r) for r in ranks]))
    dist.all_gather_single(x := blank(2 * size * size).view(size, -1), of(rank), **options)
    checks.append((x.flatten(), everything))
    dist.reduce_scatter(x := blank(2), list(of(rank).chunk(size)), **options)
    checks.append((x, total[part]))
    dist.reduce_scatter_single(x := blank(2), of(rank), **options)
    checks.append((x, total[part]))

    dist.all_to_all_single(x := blank(), of(rank), **options)
    checks.append((x, torch.cat([of(r)[part] for r in ranks])))
    dist.all_to_all(xs := [blank(2) for _ in ranks], list(of(rank).chunk(size)), **options)
    checks.append((xs, [of(r)[part] for r in ranks]))
    sent = torch.cat([of(rank, r) for r in ranks])
    dist.all_to_all_single(x := blank(rank * size), sent, [rank] * size, list(ranks), **options)
    checks.append((x, torch.cat([of(r, rank) for r in ranks])))

    xs = [blank() for _ in ranks] if rank == 1 else None
    dist.gather(of(rank), xs, group_dst=1, **options)
    checks.append((xs, [of(r) for r in ranks] if rank == 1 else None))
    dist.scatter(
        x := blank(), [of(r) for r in ranks] if rank == 0 else None, group_src=0, **options
    )
    checks.append((x, of(rank)))

    dist.all_reduce_coalesced(xs := [of(rank), of(rank, 1)], **options)
    checks.append((xs, [total, total[:1]]))
    dist.all_gather_coalesced(
        rows := [[blank(), blank(1)] for _ in ranks], [of(rank), of(rank, 1)], **options
    )
    checks.append((rows, [[of(r), of(r, 1)] for r in ranks]))
    gathered, scattered = [blank(2 * size * size) for _ in range(2)], [blank(2), blank(2)]
    for call, outputs in (
        (dist.all_gather_single, gathered),
        (dist.reduce_scatter_single, scattered),
    ):
        with dist._coalescing_manager(group):
            for output in outputs:
                call(output, of(rank), **options)
    checks += [(gathered, [everything] * 2), (scattered, [total[part]] * 2)]

    # A ring in which all send first, with more than the channels hold.
    after, before, long = (rank + 1) % size, (rank - 1) % size, 300_000
    works = [dist.isend(x := of(rank, long), group_dst=after, **options)]
    x.zero_()
    works.append(dist.irecv(x := blank(long), group_src=before, **options))
    for work in works:
        work.wait()
    checks.append((x, of(before, long)))
    ops = [dist.P2POp(dist.irecv, x := blank(), group_peer=after, **options)]
    ops.append(dist.P2POp(dist.isend, of(rank), group_peer=before, **options))
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    checks.append((x, of(after)))
    if rank == 0:
        dist.send(of(7), group_dst=1, tag=3, **options)
    elif rank == 1:
        dist.recv(x := blank(), group_src=0, tag=3, **options)
        checks.append((x, of(7)))

    dist.barrier(**options)
    for actual, expected in checks:
        check(actual, expected)


def check_objects():
    rank, size = dist.get_rank(), dist.get_world_size()
    dist.all_gather_object(everyones := [None] * size, {"rank": "x" * rank})
    assert everyones == [{"rank": "x" * r} for r in range(size)]
    dist.broadcast_object_list(objects := [rank, str(rank)], src=1)
    assert objects == [1, "1"]
    dist.gather_object(rank, gathered := [None] * size if rank == 0 else None)
    assert rank != 0 or gathered == list(range(size))
    dist.scatter_object_list(own := [None], [f"for {r}" for r in range(size)])
    assert own == [f"for {rank}"]
    if rank < 2:
        (dist.recv_object_list if rank else dist.send_object_list)(objects := [rank], 1 - rank)
        assert objects == [0]


def check_gradients(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    weight_sum = size * (size + 1) / 2
    for collective, gradient in [
        (differentiable.all_reduce, weight_sum),
        (lambda x: torch.cat(differentiable.all_gather(x)), weight_sum),
        (lambda x: differentiable.broadcast(x, 0), weight_sum * (rank == 0)),
        (lambda x: differentiable.reduce_scatter(x.new_empty(1), list(x.chunk(size))), None),
        (lambda x: differentiable.all_to_all_single(torch.empty_like(x), x), None),
    ]:
        x = torch.ones(size, device=device, requires_grad=True)
        (collective(x) * (rank + 1)).sum().backward()
        check(
            x.grad,
            torch.arange(1.0, size + 1) if gradient is None else torch.full((size,), gradient),
        )


class Model(nn.Module):
    def __init__(self, has_spare):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        self.spare = nn.Linear(4, 2) if has_spare else None
        self.register_buffer("shift", torch.randn(2))

    def forward(self, x):
        return (self.layers(x) + self.shift).square().mean()


def check_ddp(has_spare, micro_batches):
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    oracle, data = Model(has_spare), torch.randn(6, micro_batches, size, 3, 4)
    model = copy.deepcopy(oracle) if rank == 0 else Model(has_spare)
    ddp = DistributedDataParallel(model.to(instep.device()), find_unused_parameters=has_spare)
    optimizers = [torch.optim.AdamW(each.parameters(), lr=0.01) for each in (ddp, oracle)]
    for batches in data:
        before = instep.metrics()
        for index, batch in enumerate(batches):
            with ddp.no_sync() if index < micro_batches - 1 else contextlib.nullcontext():
                ddp(batch[rank].to(instep.device())).backward()
            oracle(batch).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    after = instep.metrics()
    assert after["executions"] - before["executions"] == micro_batches + has_spare
    assert (after["compilations"], after["fallbacks"]) == (before["compilations"], {})
    check(model.state_dict(), oracle.state_dict())


def main():
    dist.init_process_group("xla")
    assert (dist.get_rank(), dist.get_world_size()) == (instep.ordinal(), instep.world_size())
    last_two = dist.new_group([instep.world_size() - 2, instep.world_size() - 1])
    for device in instep.device(), "cpu":
        check_collectives(device)
        if instep.ordinal() >= instep.world_size() - 2:
            check_collectives(device, last_two)
        check_gradients(device)
    check_objects()
    for has_spare, micro_batches in (False, 1), (False, 2), (True, 1):
        check_ddp(has_spare, micro_batches)
    dist.destroy_process_group()
    print("passed")
    return "passed"


if __name__ == "__main__":
    main()
