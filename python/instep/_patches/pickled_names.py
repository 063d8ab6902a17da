"""Lets `torch.load` open what an earlier release put in a file, such as a whole parallel model."""

import _compat_pickle

# By the module that the file names: the present one, and the names that went there.
_MOVED = {
    "_batch_norm": ("_parallel.data.batch_norm", "_forward"),
    "_layout": ("_sharding.layout", "Layout Piece"),
    "_mesh": ("_runtime.mesh", "Group Mesh"),
    "_save_guard": ("_parallel.save_guard", "_save_whole"),
    "_split_layers": ("_parallel.tensor.layers", "Column Embedding Head Row"),
    "_splitter": ("_parallel.tensor.splitter", "_draw_alike _draw_for_input"),
}


def install() -> None:
    """Pickle looks names up in this table for protocol 2, which is that of `torch.save`."""
    _compat_pickle.NAME_MAPPING.update(
        ((f"instep.{old}", name), (f"instep.{new}", name))
        for old, (new, names) in _MOVED.items()
        for name in names.split()
    )
