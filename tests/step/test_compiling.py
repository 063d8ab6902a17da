"""When a step is compiled, in what pieces, and that its bits do not depend on either."""

import contextlib
import os
import pty
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import instep
from support import (
    INSTEP,
    WAYS,
    Job,
    assert_same_bits,
    compiling,
    counting,
    launch_by,
    write_script,
)

pytestmark = pytest.mark.timeout(240)
interprets = pytest.mark.cpu_only("only the CPU interprets")


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.dropout = nn.RMSNorm(width), nn.Dropout(dropout)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (6, -1)).transpose(1, 2).chunk(3, 1)
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.dropout(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.down(F.silu(self.up(x)))


class Decoder(nn.Module):
    def __init__(self, depth=2, width=16, dropout=0.0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.tokens, self.head = nn.Embedding(50, width), nn.Linear(width, 50)
            self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(depth)))

    def forward(self, ids):
        return F.cross_entropy(self.head(self.blocks(self.tokens(ids))).transpose(1, 2), ids)


def train(model, lengths, optimizer=None, way_of=lambda _: contextlib.nullcontext(), seed=0):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-3)
    losses = []
    for step, length in enumerate(lengths):
        ids = torch.randint(50, (2, length), generator=torch.Generator().manual_seed(seed + length))
        with way_of(step):
            loss = model(ids.to(model.head.weight.device))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@interprets
def test_new_lengths_compile_nothing_and_give_eagers_losses():
    lengths = range(3, 23)
    with counting() as counts:
        losses = train(Decoder().to("xla"), lengths)
    assert losses == pytest.approx(train(Decoder(), lengths), rel=1e-4)
    assert counts["compilations"] >= len(lengths)
    assert counts["executables"] == 0


@interprets
def test_a_loop_that_has_settled_is_compiled_though_other_programs_come_between():
    weight = nn.Parameter(torch.randn(1 << 23).to("xla"))
    optimizer = torch.optim.AdamW([weight])

    def steps(count):
        with counting() as counts:
            for _ in range(count):
                weight.square().mul(0.5).add(weight).abs().backward(weight.detach())
                optimizer.step()
                optimizer.zero_grad()
            instep.sync(wait=True)
        return counts["interpretations"], counts["executables"]

    assert steps(5) == (2, 1)
    for length in range(1, 600):
        (torch.ones(length).to("xla") * 1.5).sum().item()
    assert steps(2) == (0, 0)


@interprets
def test_a_loop_that_compiling_would_not_speed_up_is_never_compiled():
    with counting() as counts:
        train(Decoder().to("xla"), [5] * 100)
    assert counts["executables"] == 0


@interprets
def test_a_loop_that_writes_parts_of_a_large_tensor_is_not_compiled():
    bank, model = torch.zeros(1 << 16, 256, device="xla"), nn.Linear(256, 1).to("xla")
    optimizer = torch.optim.Adam(model.parameters())
    with counting() as counts:
        for step in range(150):
            bank[8 * step : 8 * step + 8] = torch.ones(8, 256).to("xla")
            model(bank[torch.randint(8 * step + 8, (64,)).to("xla")]).square().mean().backward()
            optimizer.step()
        assert bank.sum().item() == 150 * 8 * 256
    assert counts["executables"] == 0


@interprets
def test_small_results_that_last_do_not_break_up_the_memory_of_large_ones():
    lengths = range(1 << 20, 2 << 20, 1 << 16)
    instep.sync(wait=True)
    torch.xla.reset_peak_memory_stats()
    before = instep.metrics()["memory_bytes"]
    total = torch.stack([torch.ones(n, 8, device="xla").softmax(1).sum() for n in lengths]).sum()
    assert total.item() == pytest.approx(sum(lengths))
    assert instep.metrics()["peak_memory_bytes"] - before < 2.5 * 32 * max(lengths)


UNARY = [
    torch.neg, torch.abs, torch.exp, torch.tanh, torch.sigmoid, torch.erf, torch.sin, F.gelu,
    torch.square, torch.floor, lambda x: x.abs().sqrt(), lambda x: x.abs().add(1).rsqrt(),
    lambda x: x / 3, lambda x: x * 0.1 + 0.7, lambda x: x * 0, lambda x: F.dropout(x, 0.3),
    lambda x: x.softmax(-1), lambda x: x.cumsum(0), lambda x: x - x.mean(0), lambda x: x.flip(0),
    lambda x: x / x.norm().add(1), lambda x: x.t().contiguous().t(), lambda x: x.mul_(0.5),
 lambda x: x + x.t().reshape_as(x), lambda x: x.sort(1).values,
    lambda x: x.bfloat16().mul(3).to(x.dtype), lambda x: x + torch.randn_like(x),
]  # fmt: skip
BINARY = [
    torch.add, torch.sub, torch.mul, torch.maximum, lambda a, b: a / (b.abs() + 1),
    lambda a, b: a.lerp(b, 0.3), lambda a, b: a.addcmul(a, b, value=0.2),
    lambda a, b: torch.where(a > b, a, -b), lambda a, b: a @ b.t() @ a / 50,
    lambda a, b: a.add_(b[0].clone(), alpha=0.3), lambda a, b: a.sub_(b.t().reshape_as(a) * 2),
]  # fmt: skip


def random_arithmetic(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = draw.choice([(1, 1), (5, 7), (33, 33), (130, 130), (230, 230), (401, 100)])
    dtype = draw.choice([torch.float32] * 3 + [torch.float64, torch.bfloat16, torch.float16])
    tensors = [torch.randn(shape, dtype=dtype).to("xla") for _ in range(2)]
    for _ in range(25):
        ops, count = draw.choice([(UNARY, 1), (BINARY, 2)])
        tensors.append(draw.choice(ops)(*draw.choices(tensors[-4:], k=count)))
    del tensors[:-3]
    return [x.cpu() for x in tensors]


@interprets
@pytest.mark.parametrize("seed", range(24))
def test_random_arithmetic_has_the_same_bits_either_way(seed):
    with compiling("always"), counting() as counts:
        compiled = random_arithmetic(seed)
    assert counts["interpretations"] == 0
    with compiling("never"), counting() as counts:
        interpreted = random_arithmetic(seed)
    assert counts["interpretations"] == counts["executions"] > 0
    assert_same_bits(interpreted, compiled)


@interprets
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_special_values_have_the_same_bits_either_way(dtype):
    values = torch.tensor(
        [0, 1e-310, 1e-40, 1e-7, 1, 7e4, torch.inf, torch.nan], dtype=torch.float64
    )
    pairs = torch.cartesian_prod(*[torch.cat([values, -values]).to(dtype)] * 2)
    ops = [torch.add, torch.mul, torch.div, torch.maximum, torch.minimum, torch.lt]
    ops += [lambda a, b: torch.stack([a, b]).amax(0), lambda a, b: a.clamp(-1, 1) + b.relu()]
    ops += [lambda a, _: a.double().float(), lambda a, _: a.clamp(-1, 1), lambda a, _: a.sign()]

    def results(when):
        with compiling(when):
            a, b = (column.contiguous().to("xla") for column in pairs.unbind(1))
            return [x.cpu() for x in [op(a, b) for op in ops]]

    assert_same_bits(results("never"), results("always"))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_next_half_is_eagers(dtype):
    starts = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    targets = torch.tensor([[0.0], [-0.0], [1], [-torch.inf], [torch.nan]], dtype=dtype)
    assert_same_bits(starts.to("xla").nextafter(targets.to("xla")), starts.nextafter(targets))


@interprets
def test_an_expert_without_tokens_and_a_product_of_integers_compile_nothing(all_on_device):
    def results(device):
        torch.manual_seed(0)
        linear, convolution = nn.Linear(4, 3).to(device), nn.Conv2d(2, 3, 2).to(device)
        linear(torch.ones(0, 4).to(device)).sum().backward()
        convolution(torch.ones(0, 2, 4, 4).to(device)).sum().backward()
        counts = torch.arange(30, dtype=torch.int32).view(5, 6).to(device)
        return [x.cpu() for x in (linear.weight.grad, convolution.weight.grad, counts @ counts.T)]

    with counting() as counts:
        torch.testing.assert_close(results("xla"), results("cpu"))
    assert counts["executables"] == 0


@interprets
@pytest.mark.parametrize("depth", [2, 12], ids=["whole", "in pieces"])
def test_training_with_dropout_has_the_same_bits_either_way(depth):
    def weights(ways):
        torch.manual_seed(1)
        model = Decoder(depth, dropout=0.2).to("xla")
        train(model, [9] * 4, way_of=lambda step: compiling(ways[step]))
        return model.state_dict()

    compiled = weights(["always"] * 4)
    assert_same_bits(weights(["never"] * 4), compiled)
    assert_same_bits(weights(["never", "always", "always", "never"]), compiled)


def trained_replica(layout, ways):
    mesh = instep.Mesh(tensor=2) if layout == "tensor" else instep.Mesh(data=2)
    options = (
        {"plan": {"blocks.*.up": "column", "blocks.*.down": "row"}} if layout == "tensor" else {}
    )
    options |= {"shard": layout} if layout == "parameters" else {}
    torch.manual_seed(1)
    model = instep.parallelize(Decoder(10, dropout=0.2), mesh, **options)
    seed = 0 if layout == "tensor" else instep.ordinal()
    train(model, [9] * 3, way_of=lambda _: compiling(ways[instep.ordinal()]), seed=seed)
    return instep.full_state_dict(model)


def trained_both_ways(layouts):
    ways = ("always", "never"), ("never", "never")
    return [[trained_replica(layout, each) for layout in layouts] for each in ways]


@interprets
@pytest.mark.parametrize("way", WAYS[1:])
def test_replicas_stay_equal_though_one_compiles_and_the_other_does_not(way):
    layouts = ("data", "tensor", "parameters") if way == "shared memory" else ("data",)
    (mixed, interpreted), (others, _) = launch_by(way, trained_both_ways, layouts, replicas=2)
    assert_same_bits(mixed, interpreted)
    assert_same_bits(mixed, others)


def compiled_losses(depth):
    return train(Decoder(depth).to("xla"), [7] * 2)


def test_a_deep_model_compiles_little_more_than_a_shallow_one(tmp_path, monkeypatch):
    monkeypatch.setenv("INSTEP_COMPILE", "always")

    def compiled_bytes(depth):
        monkeypatch.setenv("INSTEP_CACHE", str(tmp_path / str(depth)))
        [losses] = instep.launch(compiled_losses, (depth,), 1)
        assert losses == pytest.approx(train(Decoder(depth), [7] * 2), rel=1e-4)
        return sum(file.stat().st_size for file in tmp_path.glob(f"{depth}/*"))

    assert 0 < compiled_bytes(48) < 2 * compiled_bytes(6)


def test_the_update_is_not_compiled_again_for_a_new_length():
    model = Decoder(depth=3, width=28).to("xla")
    optimizer = torch.optim.AdamW(model.parameters(), amsgrad=True)  # It has no fused kernel.
    with compiling("always"):
        with counting() as first:
            train(model, [5], optimizer)
        with counting() as second:
            train(model, [6], optimizer)
    assert first["executables"] > second["executables"] == 1


@pytest.mark.usefixtures("either_way")
def test_each_piece_gets_its_own_numbers_and_reports_its_own_check():
    def chain(device, bad_turn=None):
        x, kept = torch.arange(8.0).to(device), []
        for turn in range(150):
            index = (x * 0).long() + (9 if turn == bad_turn else turn % 8)
            x = (x + x[index] * (0.001 * turn)).cos()
            kept.append(x)
        return kept

    torch.testing.assert_close(torch.stack(chain("xla")).cpu(), torch.stack(chain("cpu")))
    kept = chain("xla", bad_turn=100)
    with pytest.raises(IndexError, match=r"test_compiling.py:\d+: index 9 "):
        kept[-1].cpu()
    torch.testing.assert_close(kept[99].cpu(), chain("cpu")[99])
    with pytest.raises(IndexError):
        kept[100].cpu()


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    "op",
    [
        lambda x, turn: x.roll((turn - 4, 7 * turn), (1, 3)),
        lambda x, turn: x.roll(3 * turn),
        lambda x, turn: F.scaled_dot_product_attention(x, x.sin(), x, scale=0.1 * turn + 0.1),
    ],
    ids=["shifts", "a flat shift", "a scale"],
)
def test_a_changing_argument_becomes_an_input(op):
    def results(device, turn):
        x = torch.linspace(-1, 1, 240).view(2, 3, 5, 8).to(device).requires_grad_()
        y = op(x, turn)
        return [each.cpu() for each in (y, *torch.autograd.grad(y, x, x.detach()))]

    with counting() as counts:
        for turn in range(10):
            torch.testing.assert_close(results("xla", turn), results("cpu", turn))
    assert counts["compilations"] <= 2


def test_a_bad_choice_of_when_to_compile_is_refused():
    code = "import instep, torch; torch.ones(1, device='xla')"
    job = Job(sys.executable, "-c", code, env={"INSTEP_COMPILE": "yes"}).finish()
    assert 'INSTEP_COMPILE is "yes". Set it to auto, always or never.' in job.stderr


def test_a_long_compilation_shows_on_a_terminal_alone(tmp_path):
    script = write_script(
        tmp_path,
        """
        import instep, torch
        count = 200
        while True:
            before = instep.metrics()["compile_seconds"]
            tensors = [torch.ones(count + i).to("xla") * 1.5 for i in range(count)]
            instep.sync(wait=True)
            if instep.metrics()["compile_seconds"] - before > 2.5:
                break
            count *= 2
        """,
    )
    variables = {"INSTEP_COMPILE": "always", "INSTEP_CACHE": ""}
    job = Job(*INSTEP, "run", script, env=variables)
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
        subprocess.run(
            [sys.executable, script], env=os.environ | variables, stderr=terminal, check=True
        )
        terminal.write(b"end")
        terminal.flush()
        shown = screen.read(1 << 16).decode()
    assert "instep: compiling a step of " in shown
    assert "ops, 2 s" in shown
    assert job.succeed().stderr == ""
