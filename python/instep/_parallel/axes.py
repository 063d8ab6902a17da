"""What each axis of a mesh means to `parallelize`."""

from dataclasses import dataclass

from instep._runtime import job
from instep._runtime.mesh import BATCH_AXES, Group, Mesh, group_along

_NAMES = "pipeline", "data", "expert", "context", "tensor"


@dataclass(frozen=True)
class Axes:
    """This replica's groups."""

    pipeline: Group
    data: Group
    expert: Group
    context: Group
    tensor: Group
    # Those whose batches differ, and those that get this one's.
    batch: Group
    peers: Group
    # Those who average a weight's gradient, and an expert's.
    copies: Group
    expert_copies: Group
    stage: Group

    @staticmethod
    def of(mesh: Mesh) -> "Axes":
        if group_along(mesh, *_NAMES).size != job.world_size():
            raise ValueError(
                f"parallelize knows the axes {', '.join(_NAMES)}, but {mesh} has another axis. "
                f"Use Mesh(data={job.world_size()}), or Mesh(data=D, tensor=T)."
            )
        return Axes(
            **{name: group_along(mesh, name) for name in _NAMES},
            batch=group_along(mesh, *BATCH_AXES),
            peers=group_along(mesh, "pipeline", "context", "tensor"),
            copies=group_along(mesh, *BATCH_AXES, "context"),
            expert_copies=group_along(mesh, "data", "context"),
            stage=group_along(mesh, *_NAMES[1:]),
        )
