"""One suite for the three ways that collectives travel."""

import functools

import collective_programs as programs
import pytest
import torch
import torch.nn.functional as F

import instep
from support import WAYS, launch_by

PROGRAM_LENGTH = 10
# The number of replicas that also run the scenarios which take long to compile.
TRAINED_SIZE = 3
# Several messages long, and divisible by no group's size.
LONG = 200_003
TWICE_DIFFERENTIATED = [
    ("all_reduce", {"op": "mean"}),
    ("all_reduce", {"op": "product"}),
    ("all_gather", {"dim": 1}),
    ("reduce_scatter", {"dim": 0, "op": "sum"}),
    ("all_to_all", {"split_dim": 0, "concat_dim": 1}),
    ("broadcast", {"source": 1}),
    ("permute", {"pairs": [(0, 1)]}),
]


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def clip_loss(weights, images, texts, gather, first=0):
    images, texts = (
        F.normalize(x @ w, dim=1) for x, w in zip((images, texts), weights, strict=True)
    )
    labels = first + torch.arange(len(images), device=images.device)
    pairs = (images, gather(texts)), (texts, gather(images))
    return sum(F.cross_entropy(10 * own @ every.T, labels) for own, every in pairs)


def second_derivatives(xs, collect):
    """Of a function that is not linear in any collective's result."""
    xs = [x.requires_grad_() for x in xs]
    loss = sum(
        (y**3).sum() for name, options in TWICE_DIFFERENTIATED for y in collect(name, xs, **options)
    )
    slopes = torch.autograd.grad(loss, xs, create_graph=True)
    return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), xs)


def every_scenario():
    rank, size, device = instep.ordinal(), instep.world_size(), instep.device()
    chains = programs.draw_program(size, size, PROGRAM_LENGTH)
    results = {"device": programs.run(chains, device), "cpu": programs.run(chains, "cpu")}

    long = noise(rank, LONG).to(device)
    special = torch.tensor([-0.0, torch.nan if rank == 1 else 1.0]).to(device)
    results["long"] = [instep.all_reduce([long, long[:5].bfloat16()])[0] for _ in range(2)]
    results["long gathered"] = instep.all_gather(long)[:: LONG // 7].clone()
    results["special"] = instep.all_reduce(special, "max"), instep.broadcast(special, 1)
    results["complex"] = instep.all_reduce(torch.tensor([1 + 2j]).to(device))
    if size != TRAINED_SIZE:
        return results

    weights = noise(0, 2, 6, 4).to(device).requires_grad_()
    images, texts = noise(1, 2, 3 * size, 6)[:, 3 * rank : 3 * rank + 3].to(device)
    clip_loss(weights, images, texts, instep.all_gather, 3 * rank).backward()
    results["clip"] = instep.all_reduce(weights.grad, "mean")

    def collect(name, xs, **options):
        return getattr(instep, name)(xs, **options)

    results["second"] = second_derivatives([noise(rank, size, 2).double().to(device)], collect)[0]
    return results


@functools.cache
def outcomes_of(way, replicas):
    return launch_by(way, every_scenario, replicas=replicas)


def jobs(*counts):
    """Tests of one job share its launch, so they must share a worker."""
    strict = {4: pytest.mark.cpu_only("strict mode refuses what it does")}
    return [
        pytest.param((way, n), id=f"{way}-{n}", marks=strict.get(n, ()))
        for way in WAYS
        for n in counts
    ]


@pytest.fixture(params=jobs(2, 3, 4, 8))
def outcomes(request):
    return outcomes_of(*request.param)


@pytest.fixture(params=jobs(TRAINED_SIZE))
def trained(request):
    return outcomes_of(*request.param)


@pytest.mark.parametrize("place", ["device", "cpu"])
def test_random_programs_match_one_process(outcomes, place):
    size = len(outcomes)
    expected = programs.expect(programs.draw_program(size, size, PROGRAM_LENGTH), size)
    torch.testing.assert_close([each[place] for each in outcomes], expected)


def test_long_reductions_give_the_same_bits_everywhere_and_every_time(outcomes):
    inputs = [noise(rank, LONG) for rank in range(len(outcomes))]
    first = outcomes[0]["long"][0]
    torch.testing.assert_close(first, sum(inputs))
    for each in outcomes:
        assert all(torch.equal(again, first) for again in each["long"])
        assert torch.equal(each["long gathered"], torch.cat(inputs)[:: LONG // 7])


def test_special_values_survive(outcomes):
    for each in outcomes:
        for zero, nan in each["special"]:
            assert zero.signbit()
            assert nan.isnan()
        assert each["complex"].item() == (1 + 2j) * len(outcomes)


def test_a_contrastive_loss_has_one_devices_gradients(trained):
    weights = noise(0, 2, 6, 4).requires_grad_()
    clip_loss(weights, *noise(1, 2, 3 * len(trained), 6), gather=lambda x: x).backward()
    for each in trained:
        torch.testing.assert_close(each["clip"], weights.grad, rtol=0, atol=1e-5)


def test_second_derivatives(trained):
    size = len(trained)
    expected = second_derivatives(
        [noise(r, size, 2).double() for r in range(size)], programs.reference
    )
    torch.testing.assert_close([each["second"] for each in trained], list(expected))


def test_every_dtype_and_reduction_on_both_kinds_of_program():
    def inputs(rank):
        return [
            (noise(rank, 6) * 2).round().abs().to(dtype)
            for dtype in programs.FLOATS + programs.INTEGERS
        ]

    def suited(op, xs):
        floats = {"mean": [True], "and": [False], "or": [False], "xor": [False]}.get(
            op, [True, False]
        )
        return [x for x in xs if x.is_floating_point() in floats]

    def work():
        xs = [x.to(instep.device()) for x in inputs(instep.ordinal())]
        return [instep.all_reduce(suited(op, xs), op) for op in programs.REDUCTIONS]

    expected = [
        [
            reduce(torch.stack(column))
            for column in zip(*(suited(op, inputs(r)) for r in range(2)), strict=True)
        ]
        for op, reduce in programs.REDUCTIONS.items()
    ]
    for way in WAYS[:2]:
        torch.testing.assert_close(launch_by(way, work, replicas=2), [expected] * 2)


def test_a_dropped_collective_still_runs_in_order():
    def work():
        x = torch.ones(2, device=instep.device())
        kept = instep.all_reduce(x)
        if instep.ordinal() == 0:
            return kept.tolist(), instep.all_gather(x).tolist()
        del kept
        instep.all_gather(x)

    assert launch_by("threads", work, replicas=2) == [([2.0] * 2, [1.0] * 4), None]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: instep.reduce_scatter(x), r"dim 0 of shape \[3, 4\] does not divide among 2"),
        (lambda x: instep.all_gather(x, 2), r"shape \[3, 4\] has no dim 2"),
        (lambda x: instep.all_reduce(x, "avg"), 'no reduction "avg". Choose from sum, mean'),
        (lambda x: instep.all_reduce(x.long(), "mean"), '"mean" is not defined for int64'),
        (lambda x: instep.all_reduce(x, "or"), '"or" is not defined for float32'),
        (lambda x: instep.all_reduce(x, group=[0, 5]), "distinct ordinals from 0 to 1"),
        (lambda x: instep.all_reduce(x, group=[1 - instep.ordinal()]), "is not in the group"),
        (lambda x: instep.all_reduce(x, group="data"), r'like mesh\["data"\]'),
        (lambda x: instep.all_reduce([x, x.cpu()]), "all on instep.device"),
        (lambda x: instep.all_reduce(x, torch.distributed.ReduceOp.SUM), 'a name, such as "sum"'),
        (lambda x: instep.all_reduce(3.0), "takes a tensor or a list"),
        (lambda x: instep.broadcast(x, 2), "no rank 2 in a group of 2"),
        (lambda x: instep.permute(x, [(0, 1), (0, 0)]), "repeats a source or a target"),
        (lambda x: instep.Mesh(data=3), "has 3 places, but the job has 2 replicas"),
    ],
)
def test_bad_arguments_raise_at_the_call(call, message):
    with pytest.raises(instep.ReplicaError, match=message):
        launch_by("threads", lambda: call(torch.ones(3, 4, device=instep.device())), replicas=2)


def test_the_last_axis_of_a_mesh_varies_fastest():
    def groups():
        mesh = instep.Mesh(data=2, tensor=2)
        return [(mesh[axis].ordinals, mesh[axis].rank) for axis in ("data", "tensor")]

    assert launch_by("threads", groups, replicas=4)[2] == [((0, 2), 1), ((2, 3), 0)]
