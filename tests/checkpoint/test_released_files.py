"""What two replicas stored with the first release, on two replicas of this one."""

import pytest
import torch
from common import Net, assert_close
from torch import nn
from torch.utils.data import DataLoader

import instep
from support import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
X = torch.arange(32.0).view(8, 4).sin()


def shuffled():
    return DataLoader(range(16), 2, shuffle=True, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def opened():
    dealt, fixtures, x = shuffled(), FIXTURES, X

    def work():
        own = instep.ordinal()
        saved = torch.load(fixtures / "pickled-v1" / "data-parallel.pt", weights_only=False)
        split = torch.load(fixtures / f"pickled-v1/tensor-parallel-{own}.pt", weights_only=False)
        loaders = {
            "dealt": instep.loader(dealt, saved["mesh"]),
            "split": instep.loader(list(torch.arange(own, 16, 2).split(2)), saved["mesh"]),
        }
        instep.load(fixtures / "checkpoint-v1-loaders", **loaders)
        return {
            "normed": saved["model"](x.chunk(2)[own].to("xla")).detach().cpu(),
            "whole": split(x.to("xla")).detach().cpu(),
            "weights": instep.full_state_dict(split),
        } | {name: [batch.tolist() for batch in rest] for name, rest in loaders.items()}

    return instep.launch(work, replicas=2)


def test_a_pickled_data_parallel_model_normalizes_over_both(opened):
    expected = nn.Sequential(Net(), nn.BatchNorm1d(3))(X).detach()
    assert_close(torch.cat([each["normed"] for each in opened]), expected)


def test_a_pickled_tensor_parallel_model_is_whole(opened):
    for each in opened:
        assert_close(each["whole"], Net()(X).detach())
        assert_close(each["weights"], Net().state_dict(), tolerance=0)


def test_loaders_go_on_after_their_first_step(opened):
    order = [batch.tolist() for batch in shuffled()]
    for own, each in enumerate(opened):
        assert each["dealt"] == order[own::2][1:]
        assert each["split"] == torch.arange(own, 16, 2).view(-1, 2)[1:].tolist()
