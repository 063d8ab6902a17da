"""The parts of PyTorch around its ops work on the device as on the CPU."""

import copy
import io
import pickle
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import instep
from support import Job, counting, write_script


def assert_as_on_cpu(program, **tolerance):
    def run(device):
        torch.manual_seed(0)
        return program(device)

    with counting() as counts:
        actual = run("xla")
    torch.testing.assert_close(actual, run("cpu"), check_device=False, **tolerance)
    assert counts["fallbacks"] == {}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.cpu_only("it counts the pages of the CPU's buffers")
def test_checkpoints_under_autocast_save_memory(reentrant):
    def run(device, call):
        torch.manual_seed(0)
        layers = [(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 16)) for _ in range(6)]
        blocks = nn.Sequential(*(nn.Sequential(*each) for each in layers)).to(device)
        x = y = torch.randn(2048, 16).to(device).requires_grad_()
        torch.xla.synchronize()
        torch.xla.reset_peak_memory_stats()
        before = instep.metrics()["memory_bytes"]
        with torch.autocast(device, torch.bfloat16):
            for block in blocks:
                y = y + call(block, y)
        y.square().mean().backward()
        torch.xla.synchronize()
        return x.grad.cpu() * x.numel(), instep.metrics()["peak_memory_bytes"] - before

    def checkpointed(block, y):
        return checkpoint(block, y, use_reentrant=reentrant)

    gradient, peak = run("xla", checkpointed)
    plain_gradient, plain_peak = run("xla", nn.Module.__call__)
    assert peak < 0.7 * plain_peak
    # Two roundings of bfloat16, on values of up to about 10.
    for expected in plain_gradient, run("cpu", checkpointed)[0]:
        torch.testing.assert_close(gradient, expected, rtol=0, atol=0.08)


def test_inference_mode():
    def program(device):
        model, x = nn.Linear(3, 2).to(device), torch.randn(4, 3).to(device)
        with torch.inference_mode():
            y = F.softmax(model(x.clone().mul_(2)), -1).T
            y[0] += 1
        assert y.is_inference()
        with pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
            y.add_(1)
        return y + 1

    assert_as_on_cpu(program)


def test_hooks_see_and_change_what_they_do_on_the_cpu():
    def program(device):
        model, seen = nn.Linear(3, 2).to(device), []
        x = torch.randn(4, 3).to(device).requires_grad_()
        model.register_forward_pre_hook(lambda _, args: args[0] * 2)
        model.register_full_backward_hook(lambda _, grads, __: (grads[0] + 1,))
        model.weight.register_hook(lambda grad: grad * grad.abs().max().item())
        model.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.cpu()))
        with torch.autograd.graph.save_on_cpu():
            y = model(x)
        y.retain_grad()
        y.square().sum().backward()
        return seen, x.grad, y.grad, model.weight.grad

    assert_as_on_cpu(program)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, grad):
        return 3 * context.saved_tensors[0] ** 2 * grad


def test_a_gradient_penalty_through_a_custom_function():
    def program(device):
        model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU()).to(device)
        x = torch.randn(5, 3).to(device).requires_grad_()
        [slope] = torch.autograd.grad(Cube.apply(model(x)).sum(), x, create_graph=True)
        slope.square().mean().backward()
        return [x.grad, *(parameter.grad for parameter in model.parameters())]

    assert_as_on_cpu(program, rtol=1e-4, atol=1e-4)


def test_a_write_to_a_saved_tensor_raises():
    y = torch.ones(3, device="xla", requires_grad=True).exp()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return torch.load(io.BytesIO(file.getvalue()))


COPIES = {
    "deepcopy": copy.deepcopy,
    "save": through_a_file,
    "legacy save": lambda value: through_a_file(value, _use_new_zipfile_serialization=False),
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
}


@pytest.mark.parametrize("way", COPIES)
def test_copies_share_storage_as_on_the_cpu(way):
    def program(device):
        x = torch.arange(6.0).to(device).view(2, 3) * 2
        weight = nn.Parameter(x + 1)
        whole, column, loaded, empty = COPIES[way]([x, x[:, 1], weight, x.new_empty(0)])
        assert (whole.device, column.stride(), loaded.requires_grad) == (x.device, (3,), True)
        column.neg_()
        return x, whole, column, loaded, empty

    assert_as_on_cpu(program, rtol=0, atol=0)


def test_loaded_weights_run_the_programs_that_the_saved_ones_did():
    x = torch.randn(300, 300).to("xla")
    expected = (x @ x).cpu()
    with counting() as counts:
        loaded = through_a_file(x)
        assert torch.equal((loaded @ loaded).cpu(), expected)
    assert counts["compilations"] == 0


def test_a_model_leaves_no_copy_on_the_cpu():
    model = nn.Linear(300, 300)
    storage = weakref.ref(model.weight.untyped_storage())
    model.to("xla")
    assert storage() is None


def test_forked_workers_feed_a_device_that_is_busy():
    kept, total = torch.ones(1 << 16, device="xla"), 0
    instep.sync()
    for _ in range(2):
        for x in DataLoader(torch.arange(8.0), 2, num_workers=2, timeout=60):
            total = total + x.to("xla").sum() * kept[0]
            instep.sync()
    assert total.item() == 56
    with pytest.raises(RuntimeError, match="Keep a DataLoader's dataset on the CPU"):
        list(DataLoader(kept[:4], 2, num_workers=1, timeout=60))


@pytest.mark.parametrize("backend", ["instep", "openxla"])
def test_torch_compile_leaves_the_step_whole(backend):
    def program(device):
        torch.compiler.reset()
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh()).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        call = torch.compile(model, backend=backend, fullgraph=True) if device == "xla" else model
        for rows in 2, 2, 3:
            with counting() as counts:
                call(torch.randn(rows, 3).to(device)).sum().backward()
                optimizer.step()
            assert counts["executions"] == (device == "xla")
        return list(model.parameters())

    instep.sync()
    assert_as_on_cpu(program)


def test_a_few_values_padded_far_out_are_read_within_their_bounds(tmp_path):
    source = """
        import torch, instep

        x = torch.zeros(16, device="xla").cos()
        instep.sync(wait=True)
        for start in 1 << 22, 1 << 24:
            y = torch.zeros(start + 32, device="xla")
            torch.mul(x, 0.5, out=y[start : start + 16])
            print(y.cpu().sum().item())
    """
    assert Job(sys.executable, write_script(tmp_path, source)).succeed().stdout == "8.0\n8.0\n"
