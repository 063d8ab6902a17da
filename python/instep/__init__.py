"""Train PyTorch models on many XLA devices. Importing this makes `xla` a PyTorch device."""

from instep import nn
from instep._base.native import VERSION as __version__  # noqa: N811
from instep._checkpoint import full_state_dict, load, save
from instep._data.loader import epoch_hooks as _epoch_hooks
from instep._data.loader import loader
from instep._launch import spawning as _spawning
from instep._launch.function import launch
from instep._launch.outcome import ReplicaError
from instep._parallel import drift as _drift
from instep._parallel.forward_backward import forward_backward
from instep._parallel.parallelize import clip_grad_norm_, no_sync, parallelize
from instep._parallel.tensor import layers as _layers
from instep._patches import patch as _patch
from instep._patches import pickled_names as _pickled_names
from instep._patches import table as _table
from instep._patches.imports import after_import as _after_import
from instep._patches.shards import keep_dynamo_away as _keep_dynamo_from_shards
from instep._runtime import attention_sharding as _attention_sharding
from instep._runtime import job as _job
from instep._runtime import registration as _registration
from instep._runtime import slurm as _slurm
from instep._runtime.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    global_mean,
    permute,
    reduce_scatter,
)
from instep._runtime.job import device, metrics, ordinal, sync, world_size
from instep._runtime.mesh import Mesh
from instep._runtime.preemption import preempted
from instep._sharding.comparison import assert_replicas_equal
from instep._step import optimizer_hooks as _optimizer_hooks
from instep._step import training as _training
from instep._step.function import step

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
    "forward_backward",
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

_slurm.adopt_job()
_job.enter_spmd = _spawning.use_spmd
_registration.install()
_layers.install()
_optimizer_hooks.install()
_epoch_hooks.extend([_drift.check_after_epoch, _training.check_at_rest])
_patch.apply(_table.ALWAYS)
_pickled_names.install()
_after_import("torch._dynamo", _keep_dynamo_from_shards)
_after_import("torch.distributed.tensor", _attention_sharding.register)
