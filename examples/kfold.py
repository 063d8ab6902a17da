"""K-fold cross-validation, with a model of its own on each replica. Run it with plain python."""

import argparse

import torch
from folds import LEARNING_RATE, make_model, parse_arguments, report, split
from torch.nn import functional as F

import instep


def train_fold(options: argparse.Namespace) -> float:
    # No parallelize and no instep.loader: the replicas never meet, and may differ in their steps.
    fold, device = instep.ordinal(), instep.device()
    train, held_out = split(fold, options.folds)
    model = make_model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    for _ in range(options.epochs):
        for points, labels in train:
            F.cross_entropy(model(points.to(device)), labels.to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
    instep.save(options.output / f"fold-{fold}.safetensors", model=model, writers="each")
    points, labels = next(iter(held_out))
    with torch.no_grad():
        return (model(points.to(device)).cpu().argmax(1) == labels).float().mean().item()


if __name__ == "__main__":
    options = parse_arguments(__doc__)
    report(instep.launch(train_fold, args=(options,), replicas=options.folds))
