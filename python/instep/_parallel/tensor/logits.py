"""Logits that look whole, but stay split by vocabulary for as long as only a loss reads them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn._reduction import get_enum
from torch.utils._pytree import tree_map_only

from instep._base.native import core
from instep._runtime.mesh import Group


class SplitLogits(Tensor):
    """Casts, and reshapes or slices of the tokens, stay split. `cross_entropy` uses the parts.

    Anything else gathers them, once, and so must be done by the whole tensor group.
    """

    part: Tensor
    group: Group
    # What it was made from, so that views of one gathered tensor alias as they should.
    source: "SplitLogits | None"
    make_whole: Callable[[], Tensor]
    gathered: Tensor | None

    @staticmethod
    def of(part: Tensor, classes: int, group: Group) -> "SplitLogits":
        logits: SplitLogits = _Wrap.apply(part, classes, group)  # type: ignore[no-untyped-call]
        logits.part, logits.group, logits.source, logits.gathered = part, group, None, None
        logits.make_whole = lambda: core.gather_features(part, classes, 1, group.ordinals)
        return logits

    def whole(self) -> Tensor:
        if self.gathered is None:
            with torch.enable_grad():  # A metric may come first, and the loss later.
                self.gathered = self.make_whole()
        return self.gathered

    def _is_split(self) -> bool:
        return self.gathered is None and (self.source is None or self.source._is_split())

    def _then(self, on_part: Callable[..., Tensor], on_whole: Callable[..., Tensor]) -> Tensor:
        result = SplitLogits.of(on_part(self.part), self.size(-1), self.group)
        result.source, result.make_whole = self, lambda: on_whole(self.whole())
        return result

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIPTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        rule = _RULES.get(func)
        if rule and args and isinstance(args[0], cls) and args[0]._is_split():
            result = rule(func, *args, **kwargs) if torch.is_grad_enabled() else None
            if result is not None:
                return result
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For calls from C++, whose gradient arrives through `_Wrap`."""
        args, kwargs = tree_map_only(cls, lambda x: x.whole().detach(), (args, kwargs or {}))
        return func(*args, **kwargs)


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, classes: int, group: Group) -> Tensor:
        context.padding, context.group = part.size(-1) * group.size - classes, group
        shape = (*part.shape[:-1], classes)
        return Tensor._make_wrapper_subclass(
            SplitLogits, shape, dtype=part.dtype, device=part.device
        )

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        padded = F.pad(grad, (0, context.padding))
        return core.scatter_to_region(padded, -1, context.group.ordinals), None, None


# Each rule returns None for a call that needs the whole.


def _cast(func: Any, x: SplitLogits, *args: Any, **kwargs: Any) -> Tensor | None:
    if not all(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        return None

    def cast(tensor: Tensor) -> Any:
        return func(tensor, *args, **kwargs)

    return x._then(cast, cast)


def _reshape(func: Any, x: SplitLogits, *args: Any, **kwargs: Any) -> Tensor | None:
    like = func(torch.empty(x.shape, dtype=x.dtype, device="meta"), *args, **kwargs)
    if like.shape[-1:] != x.shape[-1:] or like.dtype != x.dtype:
        return None
    return x._then(
        lambda part: part.reshape(*like.shape[:-1], part.size(-1)),
        lambda whole: whole.reshape(like.shape),
    )


def _index(func: Any, x: SplitLogits, index: Any) -> Tensor | None:
    indices = index if isinstance(index, tuple) else (index,)
    if not all(each is ... or type(each) in (int, slice) for each in indices):
        return None
    reaches_classes = ... in indices or len(indices) == x.dim()
    if reaches_classes and indices[-1] not in (..., slice(None)):
        return None
    return x._then(lambda part: func(part, index), lambda whole: func(whole, index))


def _cross_entropy(_func: Any, x: SplitLogits, target: Tensor, **options: Any) -> Tensor | None:
    is_plain = all(options[name] is None for name in ("weight", "size_average", "reduce"))
    if not is_plain or x.dim() != 2 or target.dtype != torch.int64:
        return None
    loss = core.vocabulary_cross_entropy(
        x.part,
        target,
        x.size(-1),
        options["ignore_index"],
        get_enum(options["reduction"]),
        options["label_smoothing"],
        x.group.ordinals,
    )
    return loss if torch.is_autocast_enabled("xla") else loss.to(x.dtype)


_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad_fn", "is_xla")
_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}
_RULES: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys((Tensor.float, Tensor.to, Tensor.contiguous), _cast),
    **dict.fromkeys((Tensor.view, Tensor.reshape, Tensor.flatten), _reshape),
    Tensor.__getitem__: _index,
    F.cross_entropy: _cross_entropy,
}
