"""Draws which device holds which part of a tensor."""

from typing import Any

from torch import Tensor

from instep._runtime import spmd

from ... import runtime
from ._tiles import grid_in, text_of


def visualize_sharding(
    sharding: str,
    use_color: bool = True,
    scale: float = 1.0,
    min_width: int = 9,
    max_width: int = 80,
) -> Any:
    """Prints and returns a table of `rich`. A cell has the devices of all further dimensions."""
    from rich import align, box, console, padding, table

    grid = grid_in(sharding, runtime.global_runtime_device_count())
    rows, columns, *_ = *grid.shape[:-1], 1, 1
    screen = console.Console(width=max_width)
    has_lines = not (use_color and screen.color_system)
    drawing = table.Table(
        box=box.SQUARE if has_lines else None,
        show_lines=has_lines,
        highlight=has_lines,
        show_header=False,
        pad_edge=False,
        padding=0,
    )
    for row in grid.reshape(rows, columns, -1).tolist():
        labels = (
            f"{runtime.device_type()} {x if len(x) > 1 or grid.ndim == 1 else x[0]}" for x in row
        )
        centered = (align.Align.center(label, vertical="middle") for label in labels)
        drawing.add_row(*(padding.Padding(cell, 1) for cell in centered))
    screen.print(drawing)
    return drawing


def visualize_tensor_sharding(t: Tensor, **kwargs: Any) -> Any:
    return visualize_sharding(text_of(spmd.sharding_of(t)), **kwargs)
