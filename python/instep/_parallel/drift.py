"""When and what a parallel model's replicas compare, which catches drift of any cause."""

import gc
import math
from collections.abc import Hashable, Iterator

from instep._parallel.models import Spread, named_saved_buffers, spreads
from instep._runtime import job
from instep._sharding.checksums import WEIGHT_CURE, Subject, check, is_due
from instep._sharding.layout import layout_of

_INPUT_CURE = (
    "Tensor peers must get the same batch, and so must those of a pipeline or a context. Take it "
    "from instep.loader, and seed what changes it "
    'afterwards, NumPy and Python too, alike on them, as with seed + mesh["data"].rank.'
)
_BUFFER_CURE = (
    "Each updates it from its own batch, other than with a mean. Combine what goes into it, as "
    "with instep.all_reduce, or register it with persistent=False if each is meant to have its own."
)


def weights_of(spread: Spread, owner: Hashable) -> Iterator[Subject]:
    model = spread.model()
    for name, parameter in model.named_parameters() if model is not None else ():
        layout = layout_of(parameter)
        if not layout or math.prod(x.size for x in layout.split_over) < job.world_size():
            yield Subject(name, parameter, WEIGHT_CURE, layout and layout.pieces, owner)


def inputs_of(spread: Spread, owner: Hashable) -> Iterator[Subject]:
    for place, x in enumerate(spread.inputs or ()):
        yield Subject(f"the model's input {place}", x, _INPUT_CURE, spread.data.rank, owner)


def buffers_of(spread: Spread, owner: Hashable) -> Iterator[Subject]:
    model = spread.model()
    for name, buffer in named_saved_buffers(model) if model is not None else ():
        part = layout.pieces if (layout := layout_of(buffer)) else spread.tensor.rank
        yield Subject(f"the buffer {name}", buffer, _BUFFER_CURE, part, owner)


def check_after_epoch() -> None:
    """For models that are updated by hand. Every replica calls it."""
    if job.world_size() == 1:
        return
    for spread in spreads():
        if spread.unwatched_epochs is not None:
            spread.unwatched_epochs += 1

    def due() -> list[Spread]:
        return [x for x in spreads() if x.unwatched_epochs and is_due(x.unwatched_epochs)]

    if due():
        gc.collect()  # The replicas must agree, whichever of them still holds garbage.
    subjects = [each for x in due() for each in weights_of(x, x.number)]
    check(subjects, "after an epoch")
