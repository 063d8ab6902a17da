"""Trains with loader workers until a SIGTERM comes: `preempted.py FOLDER loop|lightning`."""

import os
import sys
import time

from common import BATCH, Net, folder, loss_of, samples, sgd
from torch.utils.data import DataLoader

import instep


def announce(step):
    if step == 2:
        (folder() / f"ready-{os.getpid()}").touch()
    time.sleep(0.02)


def data():
    return DataLoader(samples(1 << 16), BATCH // 2, num_workers=2)


def loop():
    mesh = instep.Mesh(data=2)
    model = instep.parallelize(Net(), mesh)
    optimizer = sgd(model.parameters())
    for step, batch in enumerate(instep.loader(data(), mesh), 1):
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if instep.preempted():
            time.sleep(1)  # A worker that died would be noticed by now.
            instep.save(folder() / "run", model=model, step=step)
            return
        announce(step)


def lightning():
    from lightning_models import Classifier, trainer

    from instep.lightning import InstepStrategy

    class Announcing(Classifier):
        def on_train_batch_end(self, *_):
            announce(self.global_step)

    options = {"strategy": InstepStrategy(), "devices": 2, "enable_checkpointing": True}
    trainer("run", **options).fit(Announcing(), data())
    sys.exit("The fit ran to its end.")


if __name__ == "__main__":
    globals()[sys.argv[2]]()
