"""The `torch.compile` backend "instep", which PyTorch finds by its entry point.

It makes blocks of a graph that Dynamo has traced and guards. Each joins the step in one call.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._ops import HigherOrderOperator
from torch.fx.passes.split_module import split_module
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from instep._base.native import core

aten = torch.ops.aten

_MOST_BLOCKS = 64
_HOST, _DEVICE = 0, 1
_PLAIN = Tensor, torch.nn.Parameter

_Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]


def compile_graph(graph: fx.GraphModule, inputs: Sequence[Any], **_: Any) -> Callable[..., Any]:
    """Where blocks could give another result, the graph runs as Python, and joins the step so."""
    # A checkpoint would lose its random state and its saving of memory.
    if any(isinstance(node.target, HigherOrderOperator) for node in graph.graph.nodes):
        return _with_real_checkpoints(graph).forward
    writes_to_inputs = False

    def noting_writes(compiler: _Compiler) -> _Compiler:
        def compile_and_note(part: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
            nonlocal writes_to_inputs
            traced: Any = TracingContext.get().fw_metadata
            writes_to_inputs = bool(traced.mutated_inp_runtime_indices)
            return compiler(part, examples)

        return compile_and_note

    with config.patch(donated_buffer=False):  # Those would forbid retain_graph=True.
        compiled: Callable[..., Any] = aot_autograd(
            fw_compiler=noting_writes(_forward_pass),
            inference_compiler=noting_writes(_as_block),
            bw_compiler=_as_block,
            partition_fn=default_partition,
        )(graph, inputs)
    if not writes_to_inputs:
        return compiled
    # The traced graph is for inputs that share no memory, and Dynamo does not guard that.
    if _share_memory(inputs):
        return graph.forward
    return lambda *given: (graph.forward if _share_memory(given) else compiled)(*given)


def _with_real_checkpoints(graph: fx.GraphModule) -> fx.GraphModule:
    """Run as Python, Dynamo's op for one would draw other numbers in the second pass."""
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            for node in module.graph.nodes:
                if node.target is tag_activation_checkpoint:
                    node.target = _checkpoint
            module.recompile()
    return graph


def _checkpoint(part: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    if "_checkpoint_context_fn" in part.meta:
        kwargs["context_fn"] = part.meta["_checkpoint_context_fn"]
    kwargs["use_reentrant"] = False
    return checkpoint(part, *args, **kwargs)


def _share_memory(inputs: Sequence[Any]) -> bool:
    storages = [x.untyped_storage()._cdata for x in inputs if type(x) in _PLAIN]
    return len(set(storages)) < len(storages)


def _forward_pass(graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    run = _as_block(graph, inputs)

    def start_micro_batch(*arguments: Any) -> Any:
        # Autograd is off in here, so the device would not know this for a forward pass.
        if core.is_started():
            core.end_previous_micro_batch()
        return run(list(arguments))

    return make_boxed_func(start_micro_batch)


def _as_block(graph: fx.GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
    """`graph` is of ATen's ops, and writes to none of its inputs."""
    for node in graph.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # The tracer only guesses at the device's strides.
    graph.recompile()
    if all(map(_is_pure, graph.graph.nodes)):
        parts = _parts_of(graph.graph)
        graph = split_module(graph, graph, parts.__getitem__)
        # A block would keep what the host made for its first run.
        has_host_work = any(part == _DEVICE and _is_on_cpu(node) for node, part in parts.items())
        device_part = getattr(graph, name := f"submod_{_DEVICE}", None)
        if device_part and not has_host_work:
            delattr(graph, name)
            setattr(graph, name, _Blocks(device_part.forward))
    return make_boxed_func(graph.forward)


def _is_pure(node: fx.Node) -> bool:
    """A custom op or a higher-order one may run any Python."""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.namespace in ("aten", "prims")
    is_plain = getattr(node.target, "__module__", None) in ("_operator", "math", "torch")
    return node.op != "call_function" or is_plain


def _parts_of(graph: fx.Graph) -> dict[fx.Node, int]:
    """What the host computes stays outside the block, so that it still checks labels at once."""
    parts: dict[fx.Node, int] = {}
    for node in graph.nodes:
        sources = node.all_input_nodes
        if node.target is operator.getitem:
            parts[node] = parts[sources[0]]
            continue
        tensors = [x for each in (node, *sources) for x in _tensors_of(each)]
        is_on_cpu = not any(x.is_xla for x in _tensors_of(node))
        is_exact = not any(x.is_floating_point() or x.is_complex() for x in tensors)
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_upload = any(not x.is_xla and x.dim() for x in tensors)
        suits_host = is_on_cpu or is_upload or (is_exact and not is_random)
        is_early = all(parts[source] == _HOST for source in sources)
        parts[node] = _HOST if node.op != "call_function" or (suits_host and is_early) else _DEVICE
    return parts


def _is_on_cpu(node: fx.Node) -> bool:
    return any(not x.is_xla for x in _tensors_of(node))


def _tensors_of(node: fx.Node) -> list[Any]:
    return [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]


class _Blocks:
    """Runs a graph as Python once for each signature of its inputs, and then as a block."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run
        # With the results that are no tensors, by their places. None if it cannot be a block.
        self._known: dict[Hashable, tuple[core.Block, dict[int, Any], bool] | None] = {}

    def __call__(self, *inputs: Any) -> Any:
        tensors = [each for each in inputs if type(each) in _PLAIN and each.is_xla]
        others = [x for x in inputs if not (type(x) in _PLAIN and x.is_xla)]
        if not all(map(_is_number, others)) or torch._C._len_torch_dispatch_stack():
            return self._run(*inputs)
        numbers = tuple(repr(x.item() if isinstance(x, Tensor) else x) for x in others)
        if not (signature := core.Block.signature_of(tensors)):
            return self._run(*inputs)
        key = signature, numbers
        if key not in self._known:
            return self._record(key, inputs, tensors)
        if (known := self._known[key]) is None:
            return self._run(*inputs)
        block, constants, is_single = known
        results: list[Any] = block.append(tensors)
        for place, constant in constants.items():
            results.insert(place, constant)
        return results[0] if is_single else results

    def _record(self, key: Hashable, inputs: Sequence[Any], tensors: list[Tensor]) -> Any:
        recorder = core.BlockRecorder(tensors)
        try:
            result = self._run(*inputs)
            results = list(result) if isinstance(result, tuple | list) else [result]
            constants = {i: x for i, x in enumerate(results) if not isinstance(x, Tensor)}
            if not all(map(_is_number, constants.values())):
                recorder.give_up()
            block = recorder.finish([each for each in results if isinstance(each, Tensor)])
        finally:
            recorder.give_up()
        if len(self._known) >= _MOST_BLOCKS:
            del self._known[next(iter(self._known))]
        is_single = not isinstance(result, tuple | list)
        self._known[key] = (block, constants, is_single) if block else None
        return result


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_cpu and value.dim() == 0
    return isinstance(value, int | float | None)
