"""A tensor that holds this replica's part, and behaves as the whole.

It is the local tensor under another Python class. So autograd and Instep's C++ work on the part at
no cost, while every function that Python calls on it comes to `__torch_function__`.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves, tree_map_only

from instep._base.native import core
from instep._sharding import distributed_checkpoint
from instep._sharding.functions import Function, Need, describe
from instep._sharding.layout import (
    Layout,
    Piece,
    is_padded,
    layout_of,
    layout_or_whole,
    local_shape,
    locally,
    set_layout,
)
from instep._sharding.whole import cut_in_step, gather, gather_in_step

NOT_FOR_A_FILE = (
    "A shard of a parallel model cannot be saved or pickled, since one replica's file would pass "
    "for the model. On every replica, call instep.save, or instep.full_state_dict(model) and save "
    "what that returns."
)


class Shard(distributed_checkpoint.Checkpointable, Tensor):
    """Elementwise functions run on the part. Others gather it, so all replicas must call them."""

    _instep_layout: Layout
    # Until there is one, nothing needs searching for them.
    is_in_use = False

    def to_local(self) -> Tensor:
        """This replica's part, with any padding, as a plain view."""
        with locally():
            core.mark_own_part(self)
            return self.view_as(self)

    def full_tensor(self) -> Tensor:
        """The whole tensor, on the same device. Every replica must call it."""
        return gather_in_step(self, self._instep_layout)

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, kwargs = describe(func), kwargs or {}
        rule = _BY_NAME.get(function.name) or _BY_NEED[function.need]
        return rule(_Call(func, function, args, kwargs))

    def __repr__(self, **_options: Any) -> str:  # type: ignore[override]
        return f"Shard(shape={list(self.shape)}, local={self.to_local().detach()!r})"

    def __format__(self, spec: str) -> str:
        return object.__format__(self, spec)

    def __reduce_ex__(self, _protocol: Any) -> NoReturn:
        raise TypeError(NOT_FOR_A_FILE)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = local_of(self).clone().requires_grad_(self.requires_grad)
        memo[id(self)] = as_shard(twin, self._instep_layout)
        own = {name: x for name, x in vars(self).items() if not name.startswith("_instep")}
        vars(twin).update(copy.deepcopy(own, memo))
        return twin


class View(Tensor):
    """Of a shard that was gathered for it. It follows the shard's writes, and passes on its own."""

    _instep_source: "_Gathered"

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = _Call(func, describe(func), args, kwargs or {})
        needs_values = call.function.need not in (Need.NO_VALUES, Need.SHAPE)
        return _on_wholes(call) if needs_values else call.locally()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)


def as_shard(local: Tensor, layout: Layout) -> Tensor:
    """Changes the object itself, which modules, optimizers and autograd may already hold."""
    if not isinstance(local, Shard):
        if isinstance(local, nn.Parameter):
            local._is_param = True  # Then it is still a Parameter.
        local.__class__, Shard.is_in_use = _shard_type(type(local)), True
    set_layout(local, layout)
    return local


def as_plain(shard: Tensor) -> None:
    """Undoes `as_shard`."""
    plain = nn.Parameter if vars(shard).pop("_is_param", False) else Tensor
    shard.__class__ = plain if type(shard) is Shard else type(shard).__bases__[-1]
    del shard._instep_layout  # type: ignore[attr-defined]


@functools.cache
def _shard_type(plain: type) -> type:
    return Shard if plain in (Tensor, nn.Parameter) else type("Shard", (Shard, plain), {})


def is_bare(tensor: Tensor) -> bool:
    """fairscale's and torch_xla's shards have their own shape, and a layout only for Instep."""
    return layout_of(tensor) is not None and not isinstance(tensor, Shard)


def local_of(tensor: Tensor) -> Tensor:
    """A plain view of what this replica holds, outside autograd."""
    with locally():
        return tensor.detach()


def laid_out_like(local: Tensor, like: Tensor) -> Tensor:
    return as_shard(local, like._instep_layout) if isinstance(like, Shard) else local


def part_like(value: Tensor, like: Tensor) -> Tensor:
    """The local tensor that `like` would have with that value, which may be broadcast."""
    layout = layout_or_whole(like)
    if layout_of(value) == layout:
        return value
    return cut_in_step(whole_of(value).expand(layout.whole_shape), layout, local_shape(like))


def whole_of(tensor: Tensor) -> Tensor:
    if isinstance(tensor, View):
        return tensor._instep_source.follow(tensor)
    return tensor.full_tensor() if isinstance(tensor, Shard) else tensor


class _Call:
    def __init__(self, run: Any, function: Function, args: Any, kwargs: dict[str, Any]) -> None:
        self.run, self.function, self.args, self.kwargs = run, function, args, kwargs

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        given = [*self.args, *self.kwargs.values()]
        is_nested = any(isinstance(each, list | tuple) for each in given)
        return [x for x in (tree_leaves(given) if is_nested else given) if isinstance(x, Tensor)]

    def with_tensors(self, change: Callable[[Tensor], Any]) -> "_Call":
        return _Call(
            self.run, self.function, *tree_map_only(Tensor, change, (self.args, self.kwargs))
        )

    def locally(self) -> Any:
        with locally():
            return self.run(*self.args, **self.kwargs)


def _last_write(tensor: Tensor) -> int | None:
    return core.last_writes([tensor])[0] if tensor.device.type == "xla" else None


class _Gathered:
    def __init__(self, shard: Shard) -> None:
        self.shard, self.whole = shard, shard.full_tensor()
        self._note_equal()

    def _note_equal(self) -> None:
        self._history = self.whole.grad_fn
        self._shard_written, self._whole_written = _last_write(self.shard), _last_write(self.whole)

    def follow(self, view: Tensor) -> Tensor:
        """The plain form of a view of it, with the shard's present values."""
        if self._shard_written is None or _last_write(self.shard) != self._shard_written:
            self.whole.data.copy_(whole_of(self.shard.detach()))
            self._note_equal()
        with locally():
            return view.as_subclass(Tensor)

    def write_back(self, is_written: bool) -> None:
        if is_written or _last_write(self.whole) != self._whole_written:
            # An initializer turns autograd off only inside itself.
            with torch.set_grad_enabled(self.whole.grad_fn is not self._history):
                part = part_like(self.whole, self.shard)
                with locally():
                    self.shard.copy_(part)
            self._note_equal()


def _on_wholes(call: _Call) -> Any:
    """Right for any function: gathers its operands, and writes back those that it changed."""
    sources: dict[int, _Gathered] = {}
    plains: dict[int, Tensor] = {}
    for x in call.tensors:
        if isinstance(x, Shard) and id(x) not in sources:
            sources[id(x)] = _Gathered(x)
            plains[id(x)] = sources[id(x)].whole
        elif isinstance(x, View):
            sources[id(x)], plains[id(x)] = x._instep_source, whole_of(x)
    if not sources:
        return call.locally()  # They lie where only the function itself looks.
    target = call.tensors[0] if call.function.writes_first else call.kwargs.get("out")
    plain = call.with_tensors(lambda x: plains.get(id(x), x))
    with drawing_alike() if id(target) in sources else contextlib.nullcontext():
        result = plain.run(*plain.args, **plain.kwargs)
    for key, source in sources.items():
        source.write_back(key == id(target))

    def as_given(y: Tensor) -> Tensor:
        if target is not None and y is plains.get(id(target)):
            return target
        for source in sources.values() if type(y) is Tensor else ():
            if y.layout == torch.strided and y.untyped_storage() is source.whole.untyped_storage():
                view = y.as_subclass(View)
                view._instep_source = source
                return view
        return y

    return tree_map_only(Tensor, as_given, result)


@contextlib.contextmanager
def drawing_alike() -> Iterator[None]:
    """Each data replica has a random stream of its own, and a weight must not."""
    stream = core.set_random_stream(0)
    try:
        yield
    finally:
        core.set_random_stream(stream)


def _on_shape(call: _Call) -> Any:
    def blank(x: Tensor) -> Tensor:
        return torch.empty(layout_or_whole(x).whole_shape, dtype=x.dtype, device="meta")

    return call.run(blank(call.args[0]), *call.args[1:], **call.kwargs)


def _on_itself(call: _Call) -> Any:
    shard = call.tensors[0]
    if isinstance(shard, View):
        return _on_wholes(call)
    result = call.locally()
    if not isinstance(shard, Shard) or not isinstance(result, Tensor):
        return result
    if result.is_cpu and not shard.is_cpu and not shard.is_meta:
        # What leaves the device goes to a file or to NumPy, which would take it for the whole.
        layout = shard._instep_layout
        return (gather_in_step if result.requires_grad else gather)(result, layout)
    return as_shard(result, shard._instep_layout)


def _on_elements(call: _Call) -> Any:
    if call.function.name.startswith("_foreach"):
        # A tensor that is in no list, and no scalar, holds a number for each.
        call.args = [x.tolist() if getattr(x, "ndim", 0) else x for x in call.args]
        if len(call.args[0]) > 1:
            return _one_by_one(call)
    writes = call.function.writes_first
    shard = call.tensors[0] if writes else next(x for x in call.tensors if isinstance(x, Shard))
    if not isinstance(shard, Shard) or "out" in call.kwargs:
        return _on_wholes(call)
    layout, padded = shard._instep_layout, is_padded(shard, shard._instep_layout)
    others = [x for x in call.tensors if not (isinstance(x, Shard) and layout_of(x) == layout)]
    if torch.is_grad_enabled() and not call.function.name.endswith("_like"):
        # Padding may make NaN in a derivative, and another operand may be this replica's own.
        is_derived = (padded or others) and any(x.requires_grad for x in call.tensors)
        if is_derived or (others and not writes):
            return _on_wholes(call)
    if any(isinstance(x, View) or x.dim() for x in others):
        if not writes:
            return _on_wholes(call)
        call = call.with_tensors(lambda x: part_like(x, shard) if x.dim() else whole_of(x))
    result = call.locally()
    for local in [shard] if writes else tree_leaves(result):
        if isinstance(local, Tensor):
            if padded:
                _clear_padding(local, layout)
            as_shard(local, layout)
    return result


def _one_by_one(call: _Call) -> Any:
    def taking(i: int) -> Any:
        args = [x[i : i + 1] if isinstance(x, list | tuple) else x for x in call.args]
        return call.run(*args, **call.kwargs)

    results = [taking(i) for i in range(len(call.args[0]))]
    return call.args[0] if call.function.writes_first else tuple(x for (x,) in results)


def _clear_padding(local: Tensor, layout: Layout) -> None:
    with locally():
        values = local.data
    # The pieces form a grid. As data, its masks leave every replica the same program.
    for dim, size in enumerate(values.shape):
        is_padding = torch.ones(
            size, *[1] * (values.dim() - dim - 1), dtype=torch.bool, device="cpu"
        )
        for piece in layout.pieces:
            is_padding.narrow(0, piece.local_start[dim], piece.shape[dim]).fill_(False)
        values.masked_fill_(is_padding.to(values.device), 0)


def _on_total(call: _Call) -> Any:
    """A penalty on the weights then needs no room for them."""
    shard, name = call.tensors[0], call.function.name
    options = {key: x for key, x in call.kwargs.items() if not _is_default(x)}
    order = options.pop("p", options.pop("ord", call.args[1] if call.args[1:] else 2))
    is_norm = "norm" in name and isinstance(order, int | float) and order >= 1
    if options or len(call.args) > 1 + is_norm or not (is_norm or name in ("sum", "mean")):
        return _on_wholes(call)
    if not isinstance(shard, Shard) or shard.dtype not in (torch.float32, torch.float64):
        return _on_wholes(call)
    layout = shard._instep_layout
    with locally():
        own = torch.linalg.vector_norm(shard, order) if is_norm else shard.sum()
    ones, ranks = (1,) * len(layout.split_over), tuple(x.rank for x in layout.split_over)
    grid = Layout(
        tuple(x.size for x in layout.split_over),
        (Piece(ranks, (0,) * len(ones), ones),),
        layout.split_over,
        layout.data,
        layout.expert,
    )
    everyones = gather_in_step(own.view(ones), grid)
    if is_norm:
        return torch.linalg.vector_norm(everyones, order)
    return everyones.sum() / shard.numel() if name == "mean" else everyones.sum()


def _is_default(option: Any) -> bool:
    return option is None or option is False or option == "fro"


def _grad(call: _Call) -> Any:
    """The property, or `torch.autograd.grad`."""
    if call.run is not torch.autograd.grad:
        return grad if (grad := call.locally()) is None else laid_out_like(grad, call.args[0])
    outputs, inputs = call.args
    grads = call.run(tree_map_only(Tensor, whole_of, outputs), _edges(inputs), **call.kwargs)
    return tuple(
        x if x is None else laid_out_like(x, y) for x, y in zip(grads, inputs, strict=True)
    )


def _backward(call: _Call) -> None:
    options = call.kwargs | {"inputs": _edges(call.kwargs.get("inputs"))}
    args, options = tree_map_only(Tensor, whole_of, (call.args, options))
    call.run(*args, **options)


def _edges(inputs: Any) -> Any:
    """They keep autograd's call from coming back here. `locally` would reach the user's hooks."""
    with locally():
        return tree_map_only((Shard, View), get_gradient_edge, inputs)


def _assign(call: _Call) -> None:
    target, *values = call.args
    if not values or values[0] is None:
        call.locally()
        return
    value = values[0]
    with torch.no_grad():
        if not isinstance(target, Shard):
            value = whole_of(value)
        elif value.shape != target.shape:
            raise ValueError(
                f"A shard of a tensor of shape {list(target.shape)} cannot take one of shape "
                f"{list(value.shape)}. Resize it before parallelize, or write to its to_local()."
            )
        else:
            value = part_like(value, target)
    with locally():
        call.run(target, value)


def _register_hook(call: _Call) -> Any:
    shard, hook = call.args
    layout, shape = shard._instep_layout, local_shape(shard)

    def on_part(local: Tensor) -> Tensor | None:
        changed = hook(as_shard(local.view(shape), layout))
        if changed is None or layout_of(changed) == layout:
            return changed  # type: ignore[no-any-return]
        return cut_in_step(whole_of(changed), layout, shape)

    with locally():
        return shard.register_hook(on_part)


_BY_NEED: dict[Need, Callable[[_Call], Any]] = {
    Need.NO_VALUES: _Call.locally,
    Need.SHAPE: _on_shape,
    Need.ITSELF: _on_itself,
    Need.ELEMENT: _on_elements,
    Need.TOTAL: _on_total,
    Need.WHOLE: _on_wholes,
}
_BY_NAME: dict[str, Callable[[_Call], Any]] = {
    "backward": _backward,
    "data=": _assign,
    "grad": _grad,
    "_grad": _grad,
    "grad=": _assign,
    "_grad=": _assign,
    "register_hook": _register_hook,
}
