"""Compares one entry of PyTorch's operator database on the device and on the CPU.

The device runs it compiled and interpreted, and the two must give the same bits. In SPMD mode,
which only compiles, each tensor gets a drawn sharding.
"""

import functools
import random
from typing import NamedTuple
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import instep
from instep._base.native import core
from instep._runtime import spmd
from programs.spmd_draws import drawn_sharding
from support import assert_same_bits, compiling, counting, has_kernels

ENTRIES = {entry.full_name: entry for entry in database.op_db}

SPARSE = "The device holds dense tensors only."
# Each raises, and none gives a wrong result.
KNOWN_FAILURES = {
    "sparse.sampled_addmm": SPARSE,
    "sparse.mm.reduce": SPARSE,
    "to_sparse": SPARSE,
}

# Their results' values are unspecified.
UNINITIALIZED = ("empty", "new_empty", "resize_")
# Among equal values, which index comes back is unspecified, and off the CPU it is another.
BREAK_TIES = ("topk", "kthvalue", "mode", "median", "nanmedian")

# Relative and absolute: PyTorch's own for comparing its devices, and for bfloat16 two roundings.
TOLERANCES = {torch.float64: (1e-7, 1e-7), torch.float32: (1e-4, 1e-4)}
TOLERANCES |= {torch.bfloat16: (1.6e-2, 1e-2), torch.float16: (2e-3, 1e-3)}


class Verdict(NamedTuple):
    kind: str
    detail: str = ""
    # False if its results are random or unspecified, so that only their types were compared.
    has_values: bool = True


def prepare():
    """Makes every op run on the device, and every draw show in the CPU's generator."""
    core.set_host_bytes(-1)
    mock.patch.object(database, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)).start()


def moved(entry, arguments, device):
    """A copy that keeps each tensor's strides, offset, whole storage and aliases."""
    storages, copies = {}, {}
    if entry.name == "tensor_split":  # Its indices are on the CPU, on any device.
        copies = {id(x): x for x in arguments[0][1:]}

    def move_once(x):
        if id(x) not in copies:
            copies[id(x)] = move(x)
        return copies[id(x)]

    def move(x):
        if isinstance(x, torch.Tensor) and not x.is_meta:
            if x.layout != torch.strided or x.is_conj() or x.is_neg():
                return x.detach().to(device, copy=True).requires_grad_(x.requires_grad)
            count = x.untyped_storage().nbytes() // x.element_size()
            key = (x.untyped_storage()._cdata, x.dtype)
            if key not in storages:
                storages[key] = x.detach().as_strided([count], [1], 0).to(device, copy=True)
            view = storages[key].as_strided(x.shape, x.stride(), x.storage_offset())
            if view.is_xla and spmd.is_on():
                spmd.mark(view, drawn_sharding(random.Random(f"{x.shape}{len(copies)}"), x.dim()))
            return view.detach().requires_grad_(x.requires_grad)
        return device if isinstance(x, str | torch.device) and str(x) == "cpu" else x

    return tree_map(move_once, arguments, is_leaf=lambda x: isinstance(x, torch.Size))


def tensors_in(result):
    return [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]


def forward(entry, args, kwargs):
    return entry(*args, **kwargs), ()


def backward(entry, args, kwargs):
    """The results, and the gradients of a fixed mixture of them."""
    result = entry(*args, **kwargs)
    outputs = [y for y in tensors_in(result) if y.requires_grad]
    inputs = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
    if not outputs:
        return result, ()
    weights = [torch.linspace(-1, 2, y.numel()).view(y.shape).to(y) for y in outputs]
    return result, torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


def in_place(entry, args, kwargs):
    return entry.inplace_variant(*args, **kwargs), ()


def into_out(entry, args, kwargs):
    """Writes to tensors that have gaps between their elements."""
    result = entry(*args, **kwargs)
    # Some of the CPU's kernels get that wrong.
    outs = [y.new_zeros(*y.shape, 1 + y.is_xla)[..., 0] for y in tensors_in(result)]
    result = entry(*args, **kwargs, out=outs[0] if len(outs) == 1 else tuple(outs))
    return result, [y is out for y, out in zip(tensors_in(result), outs, strict=True)]


# For each, the dtype and the call.
CHECKS = {
    "float32": (torch.float32, backward),
    "bfloat16": (torch.bfloat16, forward),
    "int64": (torch.int64, forward),
    "bool": (torch.bool, forward),
    "strided": (torch.float32, forward),
    "in-place": (torch.float32, in_place),
    "out": (torch.float32, into_out),
    "errors": (torch.float32, forward),
}


def samples_of(entry, check):
    dtype, _ = CHECKS[check]
    if check == "errors":
        return (
            [e.sample_input for e in entry.error_inputs("cpu")] if entry.error_inputs_func else []
        )
    if (
        dtype not in entry.supported_dtypes("cpu")
        or (check == "in-place" and entry.inplace_variant is None)
        or (check == "strided" and entry.name.startswith("sparse."))
        or (check == "out" and not entry.supports_out)
    ):
        return []
    has_gradients = check == "float32" and entry.supports_autograd
    has_gradients &= dtype in entry.supported_backward_dtypes("cpu")
    samples = entry.sample_inputs("cpu", dtype, requires_grad=has_gradients)
    return [sample.noncontiguous() if check == "strided" else sample for sample in samples]


def attempt(call, *args):
    try:
        return call(*args)
    except Exception as error:
        return error


def read(result):
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), result)


def compare(entry, actual, expected, is_random, exact):
    """Raises AssertionError unless they agree. `exact` computes the result in float64."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected), "the numbers of results differ"
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert is_random or ours == theirs or repr(ours) == repr(theirs), f"{ours} != {theirs}"
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), (
            f"result {i} is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        )
        if is_random or entry.name.startswith(UNINITIALIZED):
            continue
        rtol, atol = TOLERANCES.get(theirs.dtype.to_real(), (0, 0))
        close = functools.partial(torch.testing.assert_close, rtol=rtol, atol=atol, equal_nan=True)
        try:
            close(ours, theirs.detach())
        except AssertionError:
            # Where the CPU's own rounding is that large, ours may be twice as far from the truth.
            truth = attempt(exact)
            if isinstance(truth, Exception) or not theirs.is_floating_point():
                raise
            truth = tree_leaves(truth)[i].detach()
            rounding = (theirs.detach() - truth).nan_to_num(0, 0, 0).abs().max().item()
            close(ours.double(), truth.to(theirs.dtype).double(), atol=max(atol, 2 * rounding))


def with_ties_resolved(entry, result, args, kwargs):
    """Replaces each index with the value that it points to."""
    if entry.name not in BREAK_TIES or isinstance(result, torch.Tensor) or args[0].dim() == 0:
        return result
    x, (values, indices) = args[0].detach(), result
    given = args[2:] if entry.name in ("topk", "kthvalue") else args[1:]
    dim = given[0] if given else kwargs.get("dim", -1)
    index = indices if indices.dim() == x.dim() else indices.unsqueeze(dim)
    return values, x.gather(dim, index).view(indices.shape)


def observe(call, entry, args, kwargs):
    """All that a call does: its results, its arguments afterwards, and which of them alias."""
    result, more = call(entry, args, kwargs)
    inputs = [x for x in tensors_in((args, kwargs)) if x.layout == torch.strided]
    dense = [y for y in tensors_in(result) if y.layout == torch.strided and y.numel()]
    aliases = [torch._C._is_alias_of(y, x) for y in dense for x in inputs]
    # A change of device is a copy on one of the two alone.
    aliases *= entry.name not in ("to", "cpu")
    return with_ties_resolved(entry, result, args, kwargs), more, inputs, aliases


def widened(arguments):
    def widen(x):
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            return x.detach().double().requires_grad_(x.requires_grad)
        return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x

    return tree_map(widen, arguments, is_leaf=lambda x: isinstance(x, torch.Size))


def check_error(entry, call, arguments):
    """None if the CPU does not raise."""
    on_device = moved(entry, arguments, "xla")
    expected = attempt(call, entry, *arguments)
    if not isinstance(expected, Exception):
        return None
    actual = attempt(call, entry, *on_device)
    if not isinstance(actual, Exception):
        actual = attempt(read, actual)  # A mistake in the device's own values shows at the read.
    # A stray index raises IndexError, whatever the op.
    is_stray_index = isinstance(actual, IndexError) and ": index " in str(actual)
    if is_stray_index or isinstance(actual, type(expected)):
        return Verdict("on the device")
    return Verdict("wrong", f"{type(actual).__name__} in place of {expected!r}"[:300])


def check_entry(name, check, most=None):
    """None if the CPU runs no sample of that check."""
    entry, call = ENTRIES[name], functools.partial(observe, CHECKS[check][1])
    torch.manual_seed(0)
    samples = list(enumerate(samples_of(entry, check)))
    if most is not None and len(samples) > most:
        samples = random.Random(name + check).sample(samples, most)
    calls = {i: ((s.input, *s.args), s.kwargs) for i, s in samples}
    if check == "errors":
        found = [check_error(entry, call, arguments) for arguments in calls.values()]
        return max(filter(None, found), key=lambda each: each.kind == "wrong", default=None)

    expectations = {}
    for i, arguments in calls.items():
        state = torch.get_rng_state()
        expected = attempt(lambda a=arguments: call(entry, *moved(entry, a, "cpu")))
        if not isinstance(expected, Exception):
            expectations[i] = expected, not torch.equal(state, torch.get_rng_state())

    def on_device(when):
        """All samples are recorded before any is read, so that they share one program."""
        torch.manual_seed(0)
        with compiling(when):
            made = [
                attempt(lambda i=i: call(entry, *moved(entry, calls[i], "xla")))
                for i in expectations
            ]
            failure = attempt(instep.sync, True)
            return [failure or (x if isinstance(x, Exception) else attempt(read, x)) for x in made]

    with counting() as counts:
        compiled = on_device("always")
        with counting() as second:
            ways = zip(compiled, compiled if spmd.is_on() else on_device("never"), strict=True)
    if second["interpretations"] < second["executions"] and has_kernels():
        return Verdict("wrong", "it cannot be interpreted")
    for (i, (expected, is_random)), both in zip(expectations.items(), ways, strict=True):
        if errors := [x for x in both if isinstance(x, Exception)]:
            return Verdict("raises", f"sample {i}: {errors[0]!r}"[:300])
        what = "compiled"
        try:
            compare(
                entry, both[0], expected, is_random, lambda i=i: call(entry, *widened(calls[i]))
            )
            what = "interpreted"
            if not entry.name.startswith(UNINITIALIZED):
                assert_same_bits(*reversed(both))
        except AssertionError as error:
            return Verdict("wrong", f"sample {i}, {what}: {' '.join(str(error).split())}"[:300])
    kind = "falls back" if counts["fallbacks"] else "on the device"
    is_random = all(is_random for _, is_random in expectations.values())
    has_values = not entry.name.startswith(UNINITIALIZED) and not is_random
    return Verdict(kind, ", ".join(counts["fallbacks"]), has_values) if expectations else None
