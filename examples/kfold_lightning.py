"""K-fold cross-validation, with a Trainer of its own on each replica. Run it with plain python."""

import argparse

import lightning
import torch
from folds import LEARNING_RATE, make_model, parse_arguments, report, split
from torch.nn import functional as F

import instep
from instep.lightning import InstepStrategy


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = make_model()

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def test_step(self, batch: list[torch.Tensor]) -> None:
        self.log("accuracy", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), LEARNING_RATE)


def train_fold(options: argparse.Namespace) -> float:
    fold = instep.ordinal()
    train, held_out = split(fold, options.folds)
    trainer = lightning.Trainer(
        strategy=InstepStrategy(),
        devices=[fold],  # One device, in this process: this Trainer knows of no other.
        max_epochs=options.epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=fold == 0,
        enable_model_summary=False,
    )
    model = Classifier()
    trainer.fit(model, train)
    trainer.save_checkpoint(options.output / f"fold-{fold}.ckpt")
    return trainer.test(model, held_out, verbose=False)[0]["accuracy"]


if __name__ == "__main__":
    options = parse_arguments(__doc__)
    report(instep.launch(train_fold, args=(options,), replicas=options.folds))
