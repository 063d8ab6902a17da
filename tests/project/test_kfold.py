"""The examples of independent replicas."""

import re
import runpy
import sys

import pytest
import torch
from common import assert_close, eager
from safetensors.torch import load_file

from support import ROOT, Job

FOLDS = runpy.run_path(str(ROOT / "examples" / "folds.py"))


def lightning_weights(path):
    saved = torch.load(path.with_suffix(".ckpt"))["state_dict"]
    return {name.removeprefix("model."): value for name, value in saved.items()}


@pytest.mark.parametrize(
    ("example", "read"),
    [
        ("kfold.py", lambda path: load_file(path.with_suffix(".safetensors"))),
        ("kfold_lightning.py", lightning_weights),
    ],
    ids=["launch", "lightning"],
)
def test_each_fold_gives_its_own_weights_and_score(example, read, tmp_path):
    options = "--folds", 2, "--epochs", 2, "--output", tmp_path / "new"
    job = Job(sys.executable, ROOT / "examples" / example, *options).succeed()
    scores = [float(score) for score in re.findall(r"fold \d: accuracy (\S+)", job.stdout)]
    splits = [FOLDS["split"](fold, 2) for fold in range(2)]
    assert len(splits[0][0]) != len(splits[1][0])
    for fold, (train, held_out) in enumerate(splits):
        model = FOLDS["make_model"]()
        expected = eager([*train, *train], lambda x: torch.optim.Adam(x, 0.02), model=model)
        assert_close(read(tmp_path / "new" / f"fold-{fold}"), expected)
        points, labels = next(iter(held_out))
        accuracy = (model(points).argmax(1) == labels).float().mean().item()
        assert scores[fold] == pytest.approx(accuracy, abs=1e-3)
