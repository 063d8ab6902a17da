"""Views, mutation and donation behave as in eager PyTorch."""

import copy
import io
import random

import pytest
import torch
from torch import nn

import instep
from support import counting


def random_view(x, draw):
    if x.dim() == 0:
        return x.unsqueeze(0)
    dim = draw.randrange(x.dim())
    size = x.size(dim)
    start = draw.randrange(size)
    views = [
        lambda: x.transpose(dim, 0),
        lambda: x.select(dim, start),
        lambda: x.narrow(dim, start, draw.randint(1, size - start)),
        lambda: x[..., :: draw.randint(2, 3)],
        lambda: x.unsqueeze(dim),
        lambda: x.diagonal() if x.dim() > 1 else x,
        lambda: x.view(-1) if x.is_contiguous() else x.data,
    ]
    return draw.choice(views)()


def random_program(seed, device):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype = draw.choice([torch.float32, torch.int64])

    def fresh(*shape):
        return torch.randint(-9, 9, shape, generator=generator, dtype=dtype)

    tensors = [fresh(4, 6).to(device), fresh(3, 4, 5).to(device).permute(2, 0, 1)]
    for _ in range(40):
        x = draw.choice(tensors)
        action = draw.choice(["view"] * 4 + ["new", "window", "write", "write", "copy", "sync"])
        if action == "view":
            tensors.append(random_view(x, draw))
        elif action == "new":
            tensors.append(draw.choice([torch.clone, torch.neg, lambda y: y * y.sum().sign()])(x))
        elif action == "window" and x.dim() > 0 and x.size(0) > 1:
            tensors.append(x.unfold(0, 2, 1).expand(2, *[-1] * (x.dim() + 1)) + 1)
        elif action == "write":
            draw.choice([x.add_, x.mul_, x.fill_])(draw.randint(-2, 2))
        elif action == "copy":
            x.copy_(draw.choice([fresh(*x.shape), fresh(*x.shape[1:]).to(device), x * 2]))
        elif action == "sync" and draw.random() < 0.4:
            instep.sync()
    return [x.cpu() for x in tensors]


@pytest.mark.parametrize("host_bytes", [-1, 1 << 18], ids=["device", "host"])
@pytest.mark.parametrize("seed", range(12))
def test_random_programs_of_views_and_writes(seed, host_bytes, all_on_device, either_way):
    instep._C.set_host_bytes(host_bytes)
    with counting() as counts:
        actual = random_program(seed, "xla")
    torch.testing.assert_close(actual, random_program(seed, "cpu"), rtol=0, atol=0)
    assert counts["fallbacks"] == {}


DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float64]


def restless_program(seed, device):
    """Tensors that change their storages, sizes and dtypes. Returns them, and what raised."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    tensors, errors = [], []

    def fresh():
        shape = draw.choice([(12,), (3, 4), (2, 3, 2)])
        return torch.randint(4, shape, generator=generator).to(device, draw.choice(DTYPES))

    def resize(x, _):
        size = x.untyped_storage().nbytes() // x.itemsize
        x.resize_(draw.randint(1, 4), draw.randint(1, 5))
        x.new_empty(0).set_(x.untyped_storage())[size:].zero_()  # New memory may hold anything.

    def set_window(x, y):
        size = y.untyped_storage().nbytes() // x.itemsize
        if x.dtype == y.dtype and size > 3:
            x.set_(y.untyped_storage(), draw.randrange(size - 3), (2, 2), (draw.randint(1, 2), 1))

    def write_shifted(x, _):
        flat = x.new_empty(0).set_(x.untyped_storage())
        flat[1:].copy_(draw.choice([flat[:-1], flat[:-1].clone()]))

    def promote(x, y):
        number = torch.tensor(3.0, dtype=torch.float64)
        other = draw.choice([y.flatten()[0].clone(), y.flatten()[:1].clone(), 2, 0.5, number])
        if x.dim() > 0 and x.is_contiguous() and draw.random() < 0.4:
            x.add_(other)
        else:
            tensors.append(draw.choice([torch.add, torch.mul])(x, other))

    actions = [
        lambda x, _: tensors.append(random_view(x, draw)),
        lambda x, y: setattr(x, "data", y.data),
        lambda x, y: x.set_(y),
        lambda x, _: x.data.fill_(draw.randint(0, 3)),
        lambda *_: tensors.append(fresh()),
        lambda *_: draw.random() < 0.3 and instep.sync(),
        *[resize, set_window, write_shifted, promote, promote],
    ]
    tensors += fresh(), fresh()
    for step in range(40):
        try:
            draw.choice(actions)(draw.choice(tensors), draw.choice(tensors))
        except RuntimeError as error:
            errors.append((step, type(error)))
    return [x.cpu() for x in tensors], errors


@pytest.mark.parametrize("seed", range(10))
def test_random_programs_of_resizing_setting_and_promotion(seed, all_on_device, either_way):
    instep._C.set_host_bytes(-1 if seed % 2 else 1 << 18)
    actual, errors = restless_program(seed, "xla")
    expected, expected_errors = restless_program(seed, "cpu")
    assert errors == expected_errors
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_wide_dtypes_keep_their_bits(all_on_device):
    floats, integers = torch.tensor([1 + 2**-40], dtype=torch.float64), torch.tensor([2**60 + 1])
    for x in floats, integers:
        assert torch.equal((x.to("xla") * 3 + 1).cpu(), x * 3 + 1)


def test_a_tensor_of_over_two_billion_elements():
    far = 2**31 + 5
    x = torch.zeros(far + 3, dtype=torch.uint8, device="xla")
    x[far] = 7
    picked = x[torch.tensor([5, far, -3]).to("xla")]
    assert (x[far - 1 :].tolist(), picked.tolist()) == ([0, 7, 0, 0], [0, 7, 7])
    del x
    instep.sync(wait=True)
    torch.xla.empty_cache()


@pytest.mark.parametrize("seven", [7, 7.0])
def test_equal_scalars_do_not_share_a_buffer(seven):
    first = torch.tensor(seven, device="xla")
    instep.sync()
    first.add_(1)
    instep.sync()
    assert (first.item(), torch.tensor(seven, device="xla").item()) == (8, 7)


def test_a_result_uses_the_value_from_before_a_write():
    a, b = torch.ones(3, device="xla"), torch.full((3,), 2.0, device="xla")
    instep.sync()
    c = a + b
    b.add_(1)
    torch.save(b, io.BytesIO())
    assert (c.tolist(), b.tolist()) == ([3.0] * 3, [3.0] * 3)


def test_a_tensor_that_is_only_read_is_not_donated():
    a, b = torch.ones(3).to("xla"), torch.ones(3).to("xla")
    with counting() as first:
        b.add_(a)
        instep.sync()
    with counting() as second:
        c = b + a
        instep.sync()
    assert (b.tolist(), c.tolist()) == ([2.0] * 3, [3.0] * 3)
    assert (first["donated_bytes"], second["donated_bytes"]) == (12, 0)


def test_a_moving_average_made_by_deepcopy():
    def train(device):
        torch.manual_seed(0)
        model, x = nn.Linear(300, 300).to(device), torch.randn(5, 300).to(device)
        average, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            for old, new in zip(average.parameters(), model.parameters(), strict=True):
                old.data.lerp_(new.data, 0.1)
        return [p.detach().cpu() for p in (*model.parameters(), *average.parameters())]

    torch.testing.assert_close(train("xla"), train("cpu"))


def test_data_set_to_a_transpose_aliases():
    first, second = nn.Linear(2, 3).to("xla").weight, nn.Linear(3, 2).to("xla").weight
    second.data = first.data.T
    first.data.fill_(1)
    instep.sync()
    second.data[0].mul_(5)
    assert first.tolist() == [[5, 1]] * 3
    assert second.tolist() == [[5] * 3, [1] * 3]


def test_moving_a_module_keeps_parameters_and_ties():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    weight = model[1].weight = model[0].weight
    for device in "xla", "cpu":
        model.to(device)
        assert model[0].weight is weight
        assert model[1].weight is weight
        assert weight.device.type == device


@pytest.mark.filterwarnings("ignore:.*ran on the CPU")
def test_resize_set_and_reinterpretation(all_on_device):
    def program(device):
        x = torch.arange(6.0).to(device) + 1
        x.resize_(2, 5).view(-1)[6:].fill_(9)
        alias = x.new_empty(0).set_(x.untyped_storage(), 1, (2, 2), (5, 1))
        alias.view(torch.int32).bitwise_xor_(-(2**31))
        halves = x.view(torch.int16) + 0
        pairs = torch.view_as_complex(x.view(5, 2))
        pairs[1] = 2j
        return [each.cpu() for each in (x, alias, halves, pairs.conj())]

    torch.testing.assert_close(program("xla"), program("cpu"), rtol=0, atol=0)


def test_saved_tensors_load_on_either_device():
    x = torch.randn(400, 400)
    file = io.BytesIO()
    torch.save({"made on xla": x.to("xla") * 2, "made on the cpu": x * 2}, file)
    for device in "cpu", "xla":
        file.seek(0)
        for loaded in torch.load(file, map_location=device).values():
            assert loaded.device.type == device
            assert torch.equal(loaded.cpu(), x * 2)
