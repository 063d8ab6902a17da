"""Spreads a model over a mesh."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from torch import Tensor, nn

from instep._base.native import core
from instep._checkpoint.pretrained import loading_of
from instep._parallel.data.batch_norm import synchronize_batch_norms
from instep._parallel.data.reducer import Reducer, pausing, reductions_of, stop_reducing
from instep._parallel.data.sharded_state import check_kind, shard_state
from instep._parallel.gradients import watch_shards
from instep._parallel.models import forget, remember, spreads_of
from instep._parallel.save_guard import guard_files
from instep._parallel.tensor.reseeding import agree_on_seed
from instep._parallel.tensor.splitter import Splitter, join_gradients_of
from instep._runtime import job, rehearsal
from instep._runtime.mesh import Mesh, everyone, group_along
from instep._sharding.comparison import equalize, named_state
from instep._sharding.layout import locally
from instep._sharding.shard import is_bare

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: Mesh,
    plan: Mapping[str, str] | None = None,
    shard: str | None = None,
    sequence_parallel: bool = False,
    weights: str | os.PathLike[str] | None = None,
) -> Model:
    """Moves `model` to the device and spreads it over `mesh`, in place. Returns it.

    Every replica starts from the first one's weights, or from the safetensors at `weights`, which
    a model on the meta device needs.

    Along "data", gradients are averaged as each backward pass ends, batch norms use the whole
    batch, and dropout differs. `shard` also divides the "optimizer" state, or the "parameters" too.

    Along "tensor", layers are split as `plan` says, such as {"*.up": "column", "*.down": "row"}.
    GPT-2, Llama and BERT need none. `sequence_parallel` also splits the tokens between them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize takes a torch.nn.Module, not {type(model).__name__}.")
    check_kind("parallelize", shard)
    if rehearsal.director:
        shard = rehearsal.director.sharding_for(shard)
    data, tensor = group_along(mesh, "data"), group_along(mesh, "tensor")
    if data.size * tensor.size != job.world_size():
        raise ValueError(
            f'parallelize knows the axes "data" and "tensor", but {mesh} has another axis. '
            f"Use Mesh(data={job.world_size()}), or Mesh(data=D, tensor=T)."
        )
    if any(spread.is_copy for spread in spreads_of(model.parameters())):
        stop_reducing(model.parameters())  # A copy may be spread in another way.
        forget(model)
    if reductions_of(model.parameters()) or any(
        getattr(module, "_instep_is_split", False) for module in model.modules()
    ):
        raise ValueError("This model, or a part of it, is already parallel. Call parallelize once.")
    load = loading_of(model, weights)
    for name, value in named_state(model):
        if nn.parameter.is_lazy(value) or (value.is_meta and not load):
            raise ValueError(
                f"parallelize: {name} has no values yet. Load or initialize it first, "
                "or pass weights=."
            )
    splitter = Splitter(model, tensor, plan, sequence_parallel)

    if job.world_size() > 1:
        agree_on_seed(everyone())
    if tensor.size > 1:
        equalize(model, tensor)
        splitter.split()
        model._instep_is_split = True  # type: ignore[assignment]
    if not load:
        model.to(job.device())
    core.set_random_stream(data.rank)
    if data.size > 1:
        equalize(model, data)
        synchronize_batch_norms(model, data)
    whole = list(model.parameters()) if shard is None else shard_state(model, data, shard)
    if load:
        with locally():
            load()
    # Hooks come last, since loading gives the parameters new tensors.
    reducer = Reducer(whole, data) if data.size > 1 else None
    if tensor.size > 1:
        join_gradients_of(whole)
    if any(map(is_bare, model.parameters())):
        watch_shards(model.modules())
    if job.world_size() > 1:
        remember(model, mesh, reducer)
        guard_files(model)
    return model


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Lets gradients accumulate on each replica. The next backward pass outside reduces the sum."""
    with pausing(reductions_of(model.parameters())):
        yield


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Clips by the norm of the whole model's gradient, in any layout, and returns that norm."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for reduction in reductions_of(parameters):
        reduction.reduce()  # In case every backward pass was under `no_sync`.
    return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)
