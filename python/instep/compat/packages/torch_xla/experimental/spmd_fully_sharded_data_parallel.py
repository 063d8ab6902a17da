"""FSDPv2: a wrapper that marks a module's weights and its output."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from instep._parallel.calls import outside_dynamo
from instep._parallel.data.marked_state import mark_output, mark_weights
from instep._runtime.spmd import Sharding

from ..distributed.fsdp.wrap import wrap_children
from ..distributed.fsdp.xla_fully_sharded_data_parallel import _Wrapper
from ..distributed.spmd._mesh import Mesh, check_mode, or_global


class SpmdFullyShardedDataParallel(_Wrapper):
    """Divides each unmarked weight's longest dimension, and the batch, over the axis "fsdp".

    `extra_data_axis` divides the batch further. `shard_output(output, mesh)` marks the output,
    in place of the mark on its first tensor. Make the optimizer afterwards.
    """

    _child = "_orig_module"

    def __init__(
        self,
        module: nn.Module,
        *,
        mesh: Mesh | None = None,
        shard_output: Callable[[Any, Mesh], Any] | None = None,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        check_mode()
        mesh = or_global(mesh)
        batch_axes = (extra_data_axis, "fsdp") if extra_data_axis else ("fsdp",)
        for axis in batch_axes:
            if mesh.get_axis_name_idx(axis) is None:
                raise ValueError(
                    f"SpmdFullyShardedDataParallel needs an axis named {axis!r}, and the mesh has "
                    f"{list(mesh.shape())}. Name it in the mesh's axis_names."
                )
        _check_wrappable(module, auto_wrap_policy is not None)
        if auto_wrap_policy is not None:
            options: dict[str, Any] = {"mesh": mesh, "shard_output": shard_output}
            if extra_data_axis:
                options["extra_data_axis"] = extra_data_axis
            wrap = auto_wrapper_callable or SpmdFullyShardedDataParallel
            wrap_children(module, auto_wrap_policy, functools.partial(wrap, **options))
        super().__init__(module.to("xla"))
        for each in module.modules():
            if hasattr(type(each), "save_pretrained"):
                vars(each)["save_pretrained"] = functools.partial(_save_under_own_names, each)
        self._mesh, self._batch_axes, self._shard_output = mesh, batch_axes, shard_output
        mark_weights(module, functools.partial(self._along, ("fsdp",)))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.module(*args, **kwargs)
        if self._shard_output is None:
            outside_dynamo(mark_output)(output, functools.partial(self._along, self._batch_axes))
        else:
            self._shard_output(output, self._mesh)
        return output

    def _along(self, axes: tuple[str, ...], rank: int, dim: int) -> Sharding:
        return self._mesh.get_op_sharding(tuple(axes if x == dim else None for x in range(rank)))


def _save_under_own_names(model: Any, *args: Any, **kwargs: Any) -> Any:
    """`from_pretrained` would skip the weights of wrapped layers, and leave those random."""
    prefix = f"{SpmdFullyShardedDataParallel._child}."
    weights = kwargs.get("state_dict") or model.state_dict()
    kwargs["state_dict"] = {name.replace(prefix, ""): x for name, x in weights.items()}
    return type(model).save_pretrained(model, *args, **kwargs)


def _check_wrappable(module: nn.Module, with_children: bool) -> None:
    within = module.modules() if with_children else [module]
    if any(isinstance(each, SpmdFullyShardedDataParallel) for each in within):
        raise ValueError(
            "This module, or one that auto_wrap_policy would look at, is already an "
            "SpmdFullyShardedDataParallel. Wrap each once, the innermost first."
        )
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        raise ValueError(
            f"A {type(module).__name__} has no forward method, so it has no output to shard. Wrap "
            "its members, or the module that holds it."
        )
