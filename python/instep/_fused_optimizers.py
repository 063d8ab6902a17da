"""Lets optimizers take `fused=True`, which PyTorch allows on a fixed list of devices."""

import importlib


def install() -> None:
    # torch.optim deletes its attribute for this module.
    optimizer = importlib.import_module("torch.optim.optimizer")
    supported = optimizer._get_fused_kernels_supported_devices
    vars(optimizer)["_get_fused_kernels_supported_devices"] = lambda: [*supported(), "xla"]
