"""Probes of the patches to Lightning, for each of its packages."""

import contextlib
import importlib
import os
import signal

import torch.distributed as dist
from common import Net, batches, eager, folder, loss_of, sgd, weights_of
from torch.utils.data import DataLoader

import instep
import instep.lightning
from probing.forks import are_close, on_two


def module_of(package, on_batch=lambda _: None):
    class Module(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, index):
            on_batch(index)
            return loss_of(self.net, batch)

        def configure_optimizers(self):
            return sgd(self.parameters())

    return Module()


QUIET = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


def one_device_steps_alone(package):
    def work():
        library, batch = importlib.import_module(package), list(batches())[instep.ordinal()]
        options = {"accelerator": "tpu", "devices": [instep.ordinal()]}
        if hasattr(library, "Trainer"):
            module = module_of(package)
            library.Trainer(max_epochs=1, **options, **QUIET).fit(module, iter([batch]))
            return weights_of(module.net)
        model, fabric = Net(), library.Fabric(**options)
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(sgd(model.parameters()))
        fabric.backward(loss_of(model, fabric.to_device(batch)))
        optimizer.step()
        return weights_of(model)

    return all(
        are_close(x, eager([batch])) for x, batch in zip(on_two(work), batches(), strict=False)
    )


def stops_together(package):
    (seen := folder() / f"batches-{os.getpid()}").mkdir()

    def on_batch(index):
        if not dist.is_initialized():
            dist.init_process_group("xla")
        (seen / f"{instep.ordinal()} {index}").touch()
        if (index, instep.ordinal()) == (1, 1):
            signal.raise_signal(signal.SIGTERM)

    trainer = importlib.import_module(package).Trainer(
        accelerator="tpu", devices=2, max_epochs=1, use_distributed_sampler=False, **QUIET
    )
    with contextlib.suppress(SystemExit, instep.ReplicaError):
        trainer.fit(module_of(package, on_batch), DataLoader(list(batches(4)), None))
    # They hear of it before the next batch, and stop after that.
    return sorted(os.listdir(seen)) == [f"{i} {index}" for i in (0, 1) for index in range(3)]
