"""What replaces libraries' functions in `instep check`, which saves nothing and opens no socket."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from instep._runtime import job, rehearsal


def _director() -> rehearsal.Director:
    assert rehearsal.director
    return rehearsal.director


def withheld(target: str) -> Callable[..., None]:
    module, _, name = target.partition(":")
    name = name if "." in name else f"{module}.{name}"
    return lambda *_, **__: _director().withhold(name)


def writing_elsewhere(parameter: str) -> Callable[..., Any]:
    return _rerouted(parameter, lambda path: _director().for_writing(path))


def reading_from_there(parameter: str) -> Callable[..., Any]:
    return _rerouted(parameter, lambda path: _director().for_reading(path))


def meet_in_file(*_: Any, **__: Any) -> Iterator[tuple[dist.Store, int, int]]:
    yield _director().new_store(), job.ordinal(), job.world_size()


def note_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
    _director().note_backward()
    return original(*args, **kwargs)


def _rerouted(parameter: str, route: Callable[[Any], Any]) -> Callable[..., Any]:
    """The original gets `route(x)` in place of one argument."""

    def rerouted(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        if parameter in call.arguments:
            call.arguments[parameter] = route(call.arguments[parameter])
        return original(*call.args, **call.kwargs)

    return rerouted


without_gloo = _rerouted("backend", lambda name: dist.Backend("xla") if "gloo" in name else name)
