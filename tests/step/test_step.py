"""Where steps end, what compiles, and what it costs."""

import gc
import os
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import instep
from support import Job, counting, write_script


def mlp(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))


def resident_bytes():
    gc.collect()
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    "make",
    [lambda p: torch.optim.SGD(p, 0.1, momentum=0.5, weight_decay=0.1), torch.optim.AdamW],
    ids=["SGD", "AdamW"],
)
def test_no_learning_rate_recompiles_or_makes_text(make):
    def train(device):
        torch.manual_seed(0)
        model, x = mlp().to(device), torch.randn(4, 8).to(device)
        optimizer, steps = make(model.parameters()), []
        for rate in 0.1, 0.2, 0.5, 0.0, 1.0, 0.03:
            with counting() as counts:
                optimizer.param_groups[0]["lr"] = rate
                model(x).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
            steps.append([counts[name] for name in ("compilations", "lowerings", "executions")])
        return [p.detach().cpu() for p in model.parameters()], steps

    weights, steps = train("xla")
    torch.testing.assert_close(weights, train("cpu")[0], rtol=1e-4, atol=1e-5)
    assert steps[2:] == [[0, 0, 1]] * 4


def test_a_moving_offset_stops_compiling():
    def run(device):
        data, out = torch.arange(40.0).to(device), torch.zeros(8, 30, device=device)
        for i in range(30):
            if i == 3:
                settled = instep.metrics()["compilations"]
            out[:, i] = data[i : i + 8] * 2
            instep.sync()
        assert instep.metrics()["compilations"] == settled
        return out.cpu()

    assert torch.equal(run("xla"), run("cpu"))


def test_reads_of_masks_and_lengths_do_not_end_the_step():
    mask = torch.tensor([[1, 1, 0], [1, 1, 1]]).to("xla")
    with counting() as counts:
        pending = torch.ones(2, 3, device="xla") * mask
        positions = mask.cumsum(-1) - 1 + torch.arange(3, device="xla")
        assert not (mask == 1).all()
        assert positions.max().item() == 4
        assert mask.sum(1).tolist() == [2, 3]
    assert (counts["executions"], counts["fallbacks"]) == (0, {})
    assert pending.sum().item() == 5


def test_nested_optimizers_end_one_step():
    class Halving(torch.optim.SGD):
        def step(self):
            inner.step()
            with torch.no_grad():
                model[0].weight.mul_(0.5)

    model = mlp().to("xla")
    inner, outer = torch.optim.SGD(model.parameters(), 0.1), Halving(model.parameters(), 0.1)
    with counting() as counts:
        model(torch.ones(8, device="xla")).sum().backward()
        outer.step()
        model[0].weight.cpu()
    assert counts["executions"] == 1


@pytest.mark.cpu_only("it counts the pages of the CPU's buffers")
@pytest.mark.usefixtures("either_way")
def test_accumulation_keeps_the_memory_and_programs_of_one_micro_batch():
    model, x = mlp(64).to("xla"), torch.randn(4096, 64).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def accumulate(count):
        torch.xla.synchronize()
        torch.xla.reset_peak_memory_stats()
        before = instep.metrics()
        for _ in range(count):
            model(x).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.xla.synchronize()
        after = instep.metrics()
        compilations = after["compilations"] - before["compilations"]
        return after["peak_memory_bytes"] - before["memory_bytes"], compilations

    (one, _), _, (sixteen, compilations) = accumulate(1), accumulate(3), accumulate(16)
    assert 0 < sixteen <= 1.1 * one
    assert compilations == 0


@pytest.mark.usefixtures("either_way")
def test_memory_is_flat_over_500_steps():
    model = nn.Sequential(nn.Embedding(500, 64), nn.Dropout(), nn.Linear(64, 500)).to("xla")
    optimizer, samples = torch.optim.AdamW(model.parameters()), {}
    for step in range(551):
        tokens = torch.randint(500, (256,)).to("xla")
        F.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (50, 550):
            instep.sync(wait=True)
            samples[step] = resident_bytes(), instep.metrics()["memory_bytes"]
    assert samples[550][1] == samples[50][1]
    # One leaked activation a step would be 250 MB.
    assert samples[550][0] - samples[50][0] < 4 << 20


@pytest.mark.usefixtures("either_way")
def test_a_chain_of_100_000_ops_is_cut_into_a_few_programs_that_repeat():
    def run(x):
        for _ in range(50_000):
            x = (x * 0.999) + 0.5
        return x.cpu()

    x = torch.linspace(0, 1, 8)
    instep.sync()
    with counting() as counts:
        assert torch.equal(run(x.to("xla")), run(x))
    assert counts["executions"] >= 50
    assert counts["compilations"] <= 2


@pytest.mark.usefixtures("either_way")
def test_ops_that_feed_each_other_crosswise_match_eager():
    """XLA would copy each into all of its readers, and compile for minutes."""

    def run(lanes):
        for i in range(400):
            lanes[i % 16] = (lanes[(5 * i + 1) % 16] + lanes[(7 * i + 3) % 16]) * 0.5
        return torch.stack(lanes).cpu()

    x = torch.rand(16, 8)
    assert torch.equal(run([row.to("xla") for row in x]), run(list(x)))


@pytest.mark.parametrize("names", ["exp tanh log rsqrt sigmoid sin cos expm1 atan", "erf", "tan"])
@pytest.mark.usefixtures("either_way")
def test_bits_are_the_same_in_a_step_that_repeats_its_ops(names):
    """Such a step is compiled by other emitters."""
    x = y = torch.rand(999).to("xla")
    alone = torch.stack([getattr(x, name)() for name in names.split()]).cpu()
    for _ in range(200):
        y = -y
    assert torch.equal(torch.stack([getattr(y, name)() for name in names.split()]).cpu(), alone)


@pytest.mark.parametrize("kind", ["AdamW", "RMSprop", "NAdam", "Adadelta", "SGD"])
@pytest.mark.usefixtures("either_way")
def test_bits_are_the_same_in_a_step_that_overwrites_much(kind):
    """Such a step is compiled by other emitters."""
    start, *grads = torch.randn(4, 1 << 21)

    def trained(count):
        weight = start[:count].to("xla")
        optimizer = getattr(torch.optim, kind)([weight], lr=0.1, weight_decay=0.1)
        for grad in grads:
            weight.grad = grad[:count].to("xla")
            optimizer.step()
        return weight[:999].cpu()

    assert torch.equal(trained(1 << 21), trained(999))


BRIEF_STEPS = """
import os, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import pytest, torch, instep

table = torch.ones(4).to("xla")

def step(index):
    table.add_(table[torch.tensor([index]).to("xla")] * 0)
    instep.sync()

for pass_time in (lambda: time.sleep(0.01), lambda: sum(range(1000))):
    for _ in range(3):
        step(0)
        instep.sync(wait=True)
    # A peer may need a step that nobody here waits for.
    before = instep.metrics()["execute_seconds"]
    step(0)
    while instep.metrics()["execute_seconds"] == before:
        pass_time()

with pytest.raises(IndexError, match="index 7"):
    for index in [7] + [0] * 17:
        step(index)
assert table.tolist() == [1] * 4
"""


@pytest.mark.parametrize("cores", [1, 2])
def test_brief_steps_run_unasked_and_report_errors_within_a_burst(cores):
    Job(sys.executable, "-c", BRIEF_STEPS, cores).succeed()


@pytest.mark.cpu_only("it counts the pages of the CPU's buffers")
def test_a_loop_that_never_syncs_has_bounded_memory():
    total, batch = torch.zeros((), device="xla"), torch.ones(1 << 23)
    torch.xla.synchronize()
    torch.xla.reset_peak_memory_stats()
    before = instep.metrics()["memory_bytes"]
    for _ in range(64):
        total += batch.to("xla")[0]
    assert total.item() == 64
    # Two steps are in flight while a third is recorded. In all, 2 GiB were sent.
    assert instep.metrics()["peak_memory_bytes"] - before < 1 << 30
    torch.xla.empty_cache()


@pytest.mark.cpu_only("it counts the pages of the CPU's buffers")
@pytest.mark.usefixtures("either_way")
def test_dropped_gradients_are_freed_before_the_next_step_runs():
    model, x = mlp(2048).to("xla"), torch.randn(64, 2048).to("xla")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def peak_of(steps):
        torch.xla.synchronize()
        torch.xla.reset_peak_memory_stats()
        for _ in range(steps):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.xla.synchronize()
        return instep.metrics()["peak_memory_bytes"]

    peak_of(2)
    alone = peak_of(1)
    assert peak_of(60) < alone + model[0].weight.nbytes / 2


def test_an_optimizer_has_one_program_from_its_first_step():
    model, x = mlp(7).to("xla"), torch.randn(4, 7).to("xla")
    optimizer = torch.optim.AdamW(model.parameters())
    instep.sync()
    with counting() as counts:
        for _ in range(3):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert counts["compilations"] == 1


def test_other_ops_run_on_the_cpu_counted_and_warned_of_once():
    x = torch.randn(4, 4, dtype=torch.float64)
    with counting() as counts, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [(x.to("xla") - 2).unique().cpu() for _ in range(3)]
    assert torch.equal(results[0], (x - 2).unique())
    assert counts["fallbacks"] == {"aten::_unique2": 3}
    assert len(caught) == 1
    assert "_unique2 at " + __file__ in str(caught[0].message)


@pytest.mark.filterwarnings("ignore:.*ran on the CPU")
def test_a_model_of_ops_that_fall_back_trains_as_in_eager():
    def train(device):
        torch.manual_seed(0)
        layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.MaxPool2d(2), nn.Flatten()
        model, x = nn.Sequential(*layers).to(device), torch.randn(4, 2, 6, 6).to(device)
        for mode in True, False:
            model.train(mode)(x).sort().values[:, ::2].sum().backward()
        return [each.cpu() for each in (*model.buffers(), *(p.grad for p in model.parameters()))]

    torch.testing.assert_close(train("xla"), train("cpu"))


def test_a_step_that_runs_out_of_memory_spares_the_process():
    kept = torch.ones(3, device="xla")
    instep.sync()
    huge = torch.ones(1 << 45, device="xla")
    with pytest.raises(torch.OutOfMemoryError, match="run out of memory"):
        instep.sync(wait=True)
    with pytest.raises(torch.OutOfMemoryError):
        huge + 1
    assert kept.sum().item() == 3


def test_the_disk_cache_serves_another_process_and_survives_a_cut_file(tmp_path):
    script = write_script(
        tmp_path, "import instep, torch; print((torch.ones(3, device='xla') * 2).sum().item())"
    )
    environment = {"INSTEP_CACHE": str(tmp_path / "cache"), "INSTEP_DUMP": str(tmp_path / "dump")}
    environment["INSTEP_COMPILE"] = "always"

    def run():
        assert Job(sys.executable, script, env=environment).succeed().stdout == "6.0\n"
        [entry] = (tmp_path / "cache").iterdir()
        return entry, entry.read_bytes()

    entry, stored = run()
    assert entry.stat().st_mode & 0o077 == 0
    entry.write_bytes(stored[:-100])
    assert len(run()[1]) > len(stored) - 100
    assert f"// {script}:1" in next((tmp_path / "dump").iterdir()).read_text()


def test_a_step_ends_once_for_nested_optimizers_even_after_one_has_raised():
    class Wrapper(torch.optim.SGD):
        def step(self, fails=False):
            inner.step(lambda: 1 / (not fails))
            self.param_groups[0]["params"][0].data.mul_(2)

    weight = torch.ones(2, device="xla", requires_grad=True)
    inner, outer = torch.optim.SGD([weight], 1.0), Wrapper([weight])
    for optimizer in outer, inner:
        with pytest.raises(ZeroDivisionError):
            outer.step(fails=True)
        weight.sum().backward()
        with counting() as counts:
            optimizer.step()
        assert counts["executions"] == 1
    assert weight.tolist() == [-2, -2]
