"""Train PyTorch models on many XLA devices. Importing this makes `xla` a PyTorch device."""

from instep import _pytorch  # noqa: F401

# isort: split
from instep import (
    _backend,
    _decompositions,
    _framework,
    _fused_optimizers,
    _parallel_models,
    _shard_gradients,
    _step,
    _training,
    _worker_signals,
    nn,
)
from instep._checkpoint import full_state_dict, load, save
from instep._collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    global_mean,
    permute,
    reduce_scatter,
)
from instep._comparison import assert_replicas_equal
from instep._job import device, metrics, ordinal, sync, world_size
from instep._launch import launch
from instep._loader import loader
from instep._mesh import Mesh
from instep._native import VERSION as __version__  # noqa: N811
from instep._parallel import clip_grad_norm_, no_sync, parallelize
from instep._preemption import preempted
from instep._report import ReplicaError
from instep._step_function import step

__all__ = [
    "Mesh",
    "ReplicaError",
    "__version__",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "assert_replicas_equal",
    "barrier",
    "broadcast",
    "clip_grad_norm_",
    "device",
    "full_state_dict",
    "global_mean",
    "launch",
    "load",
    "loader",
    "metrics",
    "nn",
    "no_sync",
    "ordinal",
    "parallelize",
    "permute",
    "preempted",
    "reduce_scatter",
    "save",
    "step",
    "sync",
    "world_size",
]

_framework.install()
_fused_optimizers.install()
_decompositions.install()
_step.install()
_parallel_models.install()
_training.install()
_worker_signals.install()
_shard_gradients.install()
_backend.install()
