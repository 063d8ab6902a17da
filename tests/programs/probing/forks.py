"""What the probes share: two replicas, and what they are compared by."""

import io

import torch
from common import batches

import instep
from instep._launch.spawning import spawn


def on_two(work):
    return spawn(work, 2, "fork")


def own_half():
    return [part.chunk(2)[instep.ordinal()].to("xla") for part in next(batches())]


def are_close(first, second):
    return all(torch.allclose(first[name], second[name], atol=1e-5) for name in first)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def storage_of(*values):
    return torch.tensor(values, dtype=torch.uint8).to("xla").untyped_storage()
