"""Makes what an optimizer holds beside a parallel model, such as a head, as parallel as that."""

import gc
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from instep._parallel.data.batch_norm import synchronize_batch_norms
from instep._parallel.data.reducer import Reducer, reductions_of
from instep._parallel.models import Spread, spreads, spreads_of
from instep._sharding.comparison import describe, take_first_replicas
from instep._sharding.layout import layout_of


def free_among(parameters: list[Tensor]) -> list[Tensor]:
    """Those that are neither a parallel model's nor shards."""
    known = {key for spread in spreads_of(parameters) for key in spread.parameters}
    unknown = (each for each in parameters if id(each) not in known)
    return [each for each in unknown if not layout_of(each) and not reductions_of([each])]


def refuse_late_parameters(free: list[Tensor]) -> None:
    ids = set(map(id, free))
    for spread in spreads() if ids else ():
        model = spread.model()
        for name, parameter in model.named_parameters() if model is not None else ():
            if id(parameter) in ids and not spread.is_copy:
                raise RuntimeError(
                    f"{name} was added or replaced after parallelize, so the replicas would train "
                    "it apart. Finish building and loading the model before parallelize."
                )


def adopt(free: list[Tensor], beside: Spread) -> None:
    """Every replica calls it."""
    if beside.pipeline:
        raise RuntimeError(
            f"The optimizer has a parameter ({describe(free[0])}) outside the pipelined model, "
            "which only one stage would train. Make it part of the model before parallelize."
        )
    take_first_replicas(free, None)
    beside.adopted += free
    if not beside.reducer:
        return
    beside.reducer.take(each for each in free if not each.is_cpu)
    if on_cpu := [each for each in free if each.is_cpu]:
        Reducer(on_cpu, beside.data)
    for norm in _batch_norms_beside(free):
        synchronize_batch_norms(norm, beside.data)


def _batch_norms_beside(free: list[Tensor]) -> list[nn.Module]:
    """Those that own one, and those without parameters whose sibling does.

    A parameter does not know its module. What else is alive differs between replicas, so no
    collective may depend on it.
    """
    ids = set(map(id, free))

    def parts(module: Any, table: str) -> list[Any]:
        # Another thread may still be building it.
        found = getattr(module, "__dict__", {}).get(table, {})
        return [each for each in list(found.values()) if each is not None]

    def is_owner(module: nn.Module) -> bool:
        return not ids.isdisjoint(map(id, parts(module, "_parameters")))

    found: list[nn.Module] = []
    for module in (each for each in gc.get_objects() if issubclass(type(each), nn.Module)):
        family = [module, *parts(module, "_modules")]
        if any(map(is_owner, family)):
            norms = (each for each in family if isinstance(each, _BatchNorm))
            found += [each for each in norms if is_owner(each) or not parts(each, "_parameters")]
    return found
