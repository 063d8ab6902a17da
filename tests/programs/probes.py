"""Tries what each patch is for, with it and without it. Each try is a fork, which may crash."""

import instep.compat  # noqa: F401

# isort: split
import contextlib
import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import re
import sys
from unittest import mock

import torch.distributed as dist
from common import folder, record
from probing import distributed, hugging_face, lightning, pytorch, shards

from instep._patches import patch, table
from instep._runtime import rehearsal

PROBES = pytorch.PROBES | distributed.PROBES | shards.PROBES | hugging_face.PROBES


def probe_of(row):
    name = row.target.replace(":", ".").removesuffix(".__init__").rpartition(".")[2]
    if name == "optimizer_step":
        return functools.partial(
            lightning.one_device_steps_alone, row.module.partition(".strategies")[0]
        )
    if "sigterm" in name:
        return functools.partial(
            lightning.stops_together, re.split(r"\.(?:trainer|loops)", row.module)[0]
        )
    return PROBES.get(row.target) or PROBES[name]


def reaches_the_director(row):
    """A save is withheld, and a path is exchanged, before the library looks at its arguments."""
    rehearsal.director = director = mock.Mock()
    director.new_store.side_effect = dist.HashStore
    director.for_writing.side_effect = director.for_reading.side_effect = InterruptedError
    function = getattr(*row.place_in(sys.modules[row.module]))
    needed = [
        x.name
        for x in inspect.signature(function).parameters.values()
        if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD
    ]
    with contextlib.suppress(Exception):
        if row.parameters == "url":
            next(dist.rendezvous(f"file://{folder()}/store", rank=0, world_size=1))
        elif row.parameters == "backend":
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            return dist.get_backend() == "xla"
        else:
            function(**dict.fromkeys([*needed, *row.parameters.split()]))
    return director.method_calls


def lift(row):
    owner, name = row.place_in(sys.modules[row.module])
    patched = getattr(owner, name)
    if isinstance(patched, property):
        setattr(owner, name, patched.getter(patched.fget.__wrapped__))
        return
    original = patched.__wrapped__
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    setattr(owner, name, staticmethod(original) if is_static else original)
    patch._replace_imported({id(patched): original})


def passes(probe, lifted=None):
    def attempt():
        if lifted:
            lift(lifted)
        os._exit(0 if probe() else 1)

    (child := multiprocessing.get_context("fork").Process(target=attempt)).start()
    child.join()
    return child.exitcode == 0


def outcomes():
    rows = table.ALWAYS
    for row in rows + table.IN_A_CHECK:
        importlib.import_module(row.module)
    gc.freeze()  # A collection in a fork would copy every page.
    with_patches = functools.cache(passes)
    found = {
        (row.target, row.reason): (with_patches(probe := probe_of(row)), passes(probe, row))
        for row in rows
    }
    patch.apply(table.IN_A_CHECK)
    for row in table.IN_A_CHECK:
        probe = functools.partial(reaches_the_director, row)
        found[row.target, row.reason] = passes(probe), passes(probe, row)
        lift(row)
    return found


if __name__ == "__main__":
    os.environ |= {"INSTEP_TIMEOUT": "20", "CPU_NUM_DEVICES": "2", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    os.chdir(folder())
    record([outcomes], 0)
