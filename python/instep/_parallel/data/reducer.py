"""What averages gradients along the data axis."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor

from instep._base.native import core
from instep._parallel.data.sharded_state import State, states_of
from instep._runtime.mesh import Group


class Reducer(core.GradientReducer):
    """It lives as a hook on each of its parameters."""

    def __init__(self, parameters: Iterable[Tensor], group: Group, is_on_all: bool = True) -> None:
        super().__init__(group.ordinals, is_on_all)
        self.group = group
        self.take(parameters)

    def take(self, parameters: Iterable[Tensor]) -> None:
        parameters = list(parameters)
        self.add(parameters)
        for parameter in parameters:
            if parameter.is_floating_point() or parameter.is_complex():
                # A frozen parameter takes no hook, and may be thawed later.
                was_trained = parameter.requires_grad
                parameter.requires_grad_().register_post_accumulate_grad_hook(self)
                parameter.requires_grad_(was_trained)


class ReducerOfCopy(Reducer):
    """One replica may copy a model alone, and may take the copy to the CPU for its own use."""

    def __init__(self, group: Group) -> None:
        super().__init__([], group, is_on_all=False)

    def __call__(self, parameter: Tensor, /) -> None:
        if parameter.device.type == "xla":
            super().__call__(parameter)


def reducers_of(parameters: Iterable[Tensor]) -> list[Reducer]:
    found: dict[Reducer, None] = {}
    for parameter in parameters:
        if hooks := parameter._post_accumulate_grad_hooks:
            for hook in hooks.values():
                if isinstance(hook, Reducer):
                    found[hook] = None
    return list(found)


def reductions_of(parameters: Iterable[Tensor]) -> list[Reducer | State]:
    """All that reduce these parameters' gradients along the data axis."""
    parameters = list(parameters)
    return [*reducers_of(parameters), *states_of(parameters)]


@contextlib.contextmanager
def pausing(reductions: Iterable[Reducer | State]) -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for reduction in reductions:
            restore.callback(reduction.pause, reduction.pause(True))
        yield


def stop_reducing(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        hooks = parameter._post_accumulate_grad_hooks or {}
        for key in [key for key, hook in hooks.items() if isinstance(hook, Reducer)]:
            hooks.pop(key).clear()
