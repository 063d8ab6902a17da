"""Layers of one kind, in sequence. Instep compiles what repeats once."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ._iterating import check_carry, partitioned, with_gradient_alike


def scan_layers(
    layers: Iterable[nn.Module],
    input_data: Any,
    partition_fn: Any = None,
    is_layer_pure: bool = False,
) -> Any:
    """Gives each layer what the one before returned. A tuple is its several arguments."""
    layers, carry = list(layers), input_data
    _check_alike([_shapes_in(layer) for layer in layers])
    for index, layer in enumerate(layers):
        arguments = carry if isinstance(carry, tuple) else (carry,)
        result = partitioned(functools.partial(_call, layer), partition_fn)(*arguments)
        check_carry(f"scan_layers: layer {index}", carry, result)
        carry = result
    return carry


def _call(layer: nn.Module, *arguments: Any) -> Any:
    weights = layer.named_parameters()
    lent = {name: y for name, x in weights if (y := with_gradient_alike(x)) is not x}
    return torch.func.functional_call(layer, lent, arguments) if lent else layer(*arguments)


def _shapes_in(layer: nn.Module) -> dict[str, list[int]]:
    tensors = itertools.chain(layer.named_parameters(), layer.named_buffers())
    return {name: list(x.shape) for name, x in tensors}


def _check_alike(layers: list[dict[str, list[int]]]) -> None:
    cure = "Scan only layers of one kind, and call the others yourself."
    for index, shapes in enumerate(layers):
        if strays := sorted(shapes.keys() ^ layers[0].keys()):
            raise ValueError(
                f"scan_layers: layers 0 and {index} have mismatched keys, since only one has "
                f"{', '.join(strays)}. {cure}"
            )
        for name, shape in shapes.items():
            if shape != layers[0][name]:
                raise ValueError(
                    f"scan_layers: Shape mismatch, since {name} is {layers[0][name]} in layer 0 "
                    f"and {shape} in layer {index}. {cure}"
                )
