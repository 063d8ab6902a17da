"""Makes what an optimizer holds beside a parallel model, such as a head, as parallel as that."""

import gc

from torch import Tensor, nn

from instep._parallel.data.batch_norm import synchronize_batch_norms
from instep._parallel.data.reducer import Reducer, reductions_of
from instep._parallel.models import Spread, remember, spreads, spreads_of
from instep._runtime.mesh import Mesh
from instep._sharding.comparison import take_first_replicas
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
    take_first_replicas(free, None)
    beside.adopted += free
    if not beside.reducer:
        return
    beside.reducer.take(each for each in free if not each.is_cpu)
    if on_cpu := [each for each in free if each.is_cpu]:
        Reducer(on_cpu, beside.data)
    for module in _owners_of(free):
        if buffers := list(module.buffers()):
            take_first_replicas(buffers, None)
            synchronize_batch_norms(module, beside.data)
            remember(module, Mesh(**beside.mark), beside.reducer)


def _owners_of(free: list[Tensor]) -> list[nn.Module]:
    """The largest modules that train only these. A parameter does not know its module."""
    places = {id(each): place for place, each in enumerate(free)}
    trained = {}
    for each in gc.get_objects():
        if (
            issubclass(type(each), nn.Module)
            and (ids := _trained_ids(each))
            and ids <= places.keys()
        ):
            trained[each] = ids
    inner = {part for module in trained for part in list(module.modules())[1:]}
    roots = (module for module in trained if module not in inner)
    return sorted(roots, key=lambda module: min(map(places.__getitem__, trained[module])))


def _trained_ids(module: nn.Module) -> set[int]:
    try:
        return {id(each) for each in nn.Module.parameters(module) if each.requires_grad}
    except (AttributeError, RuntimeError):  # Another thread is still building it.
        return set()
