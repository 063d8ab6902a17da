"""Lightning modules for the programs that train them."""

import lightning
import torch
from common import BATCH, Net, contrastive_loss, folder, loss_of, samples, sgd
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self, optimizer=sgd, loaders=2):
        super().__init__()
        self.net = Net()
        self.make_optimizer, self.batch_size = optimizer, BATCH // loaders

    def training_step(self, batch, index):
        loss = loss_of(self.net, batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, index):
        self.log("score", loss_of(self.net, batch), sync_dist=True)

    def test_step(self, batch, index):
        self.log("one", 1.0, on_epoch=True, sync_dist=True)

    def predict_step(self, batch, index):
        return self.net(batch[0])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())

    def train_dataloader(self):
        return DataLoader(samples(), batch_size=self.batch_size)

    val_dataloader = predict_dataloader = train_dataloader

    def test_dataloader(self):
        """3 samples on one replica, and 4 on the other."""
        own = samples(3 + self.global_rank)
        sampler = torch.utils.data.DistributedSampler(own, num_replicas=1, rank=0, shuffle=False)
        return DataLoader(own, 4, sampler=sampler)


class Contrastive(Classifier):
    def training_step(self, batch, index):
        own = self.net(batch[0])
        everyones = self.all_gather(own, sync_grads=True).view(-1, 3)
        return contrastive_loss(own, everyones, self.global_rank * len(own))


def trainer(name, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    short = {"max_epochs": 1, "num_sanity_val_steps": 0, "limit_val_batches": 0}
    defaults = {"default_root_dir": folder() / name, "enable_checkpointing": False}
    return lightning.Trainer(**quiet | short | defaults | options)


def fabric_loop(fabric, model=None):
    model = model or Net()
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    for batch in fabric.setup_dataloaders(DataLoader(samples(), BATCH // 2)):
        fabric.backward(loss_of(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer
