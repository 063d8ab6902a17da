"""Spreads a model over a mesh."""

import contextlib
import gc
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from torch import Tensor, nn

from instep._base.native import core
from instep._checkpoint.pretrained import loading_of
from instep._parallel.axes import Axes
from instep._parallel.context import SequenceDivider
from instep._parallel.data.batch_norm import synchronize_batch_norms
from instep._parallel.data.reducer import Reducer, pausing, reductions_of, stop_reducing
from instep._parallel.data.sharded_state import check_kind, shard_state
from instep._parallel.expert.balance import Balance
from instep._parallel.expert.mixture import Mixtures
from instep._parallel.gradients import watch_shards
from instep._parallel.models import forget, remember, spreads, spreads_of
from instep._parallel.pipeline.holdings import Holdings
from instep._parallel.pipeline.partition import EVERY_STAGE, Partition
from instep._parallel.pipeline.pipeline import Pipeline
from instep._parallel.save_guard import guard_files
from instep._parallel.tensor.plans import take_style
from instep._parallel.tensor.reseeding import agree_on_seed
from instep._parallel.tensor.splitter import Splitter, join_gradients_of
from instep._runtime import job, rehearsal, spmd
from instep._runtime.mesh import Group, Mesh, everyone
from instep._sharding.comparison import equalize, named_state
from instep._sharding.layout import layout_or_whole, locally
from instep._sharding.shard import is_bare

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: Mesh,
    plan: Mapping[str, str] | None = None,
    shard: str | None = None,
    sequence_parallel: bool = False,
    weights: str | os.PathLike[str] | None = None,
    interleave: int = 1,
) -> Model:
    """Moves `model` to the device and spreads it over `mesh`, in place. Returns it.

    Every replica starts from the first one's weights, or from the safetensors at `weights`, which
    a model on the meta device needs.

    Along "data", gradients are averaged as each backward pass ends, batch norms use the whole
    batch, and dropout differs. `shard` also divides the "optimizer" state, or the "parameters" too.

    Along "tensor", layers are split as `plan` says, such as {"*.up": "column", "*.down": "row"}.
    Transformers' models need none. `sequence_parallel` also splits the tokens between them.

    Along "pipeline", each replica holds `interleave` runs of the blocks, and `forward_backward`
    trains them. Along "context", each holds a part of every sequence. Along "expert", each holds
    some of every mixture's experts, and gets its own data.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize takes a torch.nn.Module, not {type(model).__name__}.")
    if spmd.is_on():
        raise RuntimeError(
            "parallelize spreads a model over replicas, and in SPMD mode one process drives all of "
            "a host's devices. Use mark_sharding or SpmdFullyShardedDataParallel, or leave the "
            "mode off."
        )
    check_kind("parallelize", shard)
    if rehearsal.director:
        shard = rehearsal.director.sharding_for(model, shard)
    axes = Axes.of(mesh)
    if type(interleave) is not int or interleave < 1 or (interleave > 1 and axes.pipeline.size < 2):
        raise ValueError(
            f"parallelize: interleave is {interleave!r}. It must be a positive integer, and above "
            "1 it needs a Mesh(pipeline=P)."
        )
    if rehearsal.director and axes.pipeline.size > 1:
        rehearsal.director.play_whole(mesh.groups_along("pipeline"))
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
    shared, plan = take_style(model, plan, EVERY_STAGE)
    splitter = Splitter(model, axes.tensor, plan, sequence_parallel)
    mixtures = Mixtures(model, axes)
    divider = SequenceDivider(model, axes) if axes.context.size > 1 else None
    partition = (
        Partition(model, axes.pipeline, interleave, shared) if axes.pipeline.size > 1 else None
    )

    # A model is cut on the host, since the device may have no room for the whole.
    if job.world_size() > 1:
        agree_on_seed(everyone())
    _equalize_along(model, axes.pipeline, axes.tensor, axes.expert)
    if axes.tensor.size > 1:
        splitter.split()
    mixtures.split()
    holdings = Holdings(partition) if partition else None
    if divider:
        divider.install()
    if job.world_size() > 1 and (holdings or not _is_any_a_pipeline()):
        core.set_team(axes.stage.ordinals)
    if axes.data.size < job.world_size():
        model._instep_is_split = True  # type: ignore[assignment]
    if not load:
        model.to(job.device())
    core.set_random_stream(axes.batch.rank)
    _equalize_along(model, axes.data, axes.context)
    if axes.batch.size > 1:
        synchronize_batch_norms(model, axes.batch)
    own = holdings.own_parameters(tied=False) if holdings else list(model.parameters())
    whole, whole_experts = _shard(model, own, axes, shard)
    whole += holdings.own_parameters(tied=True) if holdings else []
    if load:
        with locally():
            load()

    # Hooks come last, since loading gives the parameters new tensors.
    reducer = Reducer(whole, axes.copies) if axes.copies.size > 1 else None
    if whole_experts and axes.expert_copies.size > 1:
        Reducer(whole_experts, axes.expert_copies)
    if axes.tensor.size * axes.context.size > 1:
        join_gradients_of(whole)
    if any(map(is_bare, model.parameters())):
        watch_shards(model.modules())
    if job.world_size() == 1:
        return model
    spread = remember(model, mesh, reducer)
    balance = Balance(mixtures.tokens)
    if partition or axes.expert.size > 1:
        balance.install(model)
    if partition and holdings:
        holdings.seal()
        spread.pipeline = pipeline = Pipeline(partition, holdings, axes, balance)
        pipeline.install(model)
    guard_files(model)
    return model


def _is_any_a_pipeline() -> bool:
    if any(spread.pipeline for spread in spreads()):
        gc.collect()  # The replicas must agree, whichever of them still holds garbage.
    return any(spread.pipeline for spread in spreads())


def _equalize_along(model: nn.Module, *groups: Group) -> None:
    for group in groups:
        if group.size > 1:
            equalize(model, group)


def _shard(
    model: nn.Module, parameters: list[nn.Parameter], axes: Axes, kind: str | None
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """Returns those that it leaves whole: the common ones, and the experts'."""
    common = [x for x in parameters if not layout_or_whole(x).expert]
    experts = [x for x in parameters if layout_or_whole(x).expert]
    if kind is None:
        return common, experts
    return (
        shard_state(model, axes.copies, kind, among=common),
        shard_state(model, axes.expert_copies, kind, among=experts),
    )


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
