"""instep.model_parallel, against fairscale itself and against one CPU device."""

import pytest
import torch
import torch.distributed as dist
from common import assert_close, eager, error_of, sgd, weights_of
from torch import nn
from torch.nn import functional as F

import instep
from instep import model_parallel
from instep._runtime.collectives import gather_objects

TOKENS = torch.randint(12, (3, 4, 5), generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    """Written once, for `library` to be fairscale's package or ours."""

    def __init__(self, library):
        super().__init__()
        torch.manual_seed(0)
        layers = library.layers
        self.words = layers.VocabParallelEmbedding(12, 4)
        self.features = layers.ParallelEmbedding(12, 4, init_method=nn.init.normal_)
        self.up = layers.ColumnParallelLinear(4, 12, gather_output=False, stride=2)
        self.down = layers.RowParallelLinear(6, 4, input_is_parallel=True)
        self.gathering = layers.ColumnParallelLinear(4, 4, bias=False)
        self.scattering = layers.RowParallelLinear(4, 4)
        self.head = layers.ColumnParallelLinear(4, 12, gather_output=False)

    def forward(self, tokens):
        gate, value = self.up(self.words(tokens) + self.features(tokens)).chunk(2, -1)
        return self.head(self.scattering(self.gathering(self.down(gate.tanh() * value))))


class Plain(Model):
    def __init__(self):
        nn.Module.__init__(self)
        self.words, self.features = nn.Embedding(12, 4), nn.Embedding(12, 4)
        self.up, self.down, self.head = nn.Linear(4, 12), nn.Linear(6, 4), nn.Linear(4, 12)
        self.gathering, self.scattering = nn.Linear(4, 4, bias=False), nn.Linear(4, 4)


def train(library, model, device):
    optimizer = sgd(model.to(device).parameters())
    for tokens in TOKENS.to(device):
        library.vocab_parallel_cross_entropy(model(tokens), tokens.flip(1)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def clipped(model, clip, device, loss):
    loss(model.to(device)(TOKENS[0].to(device)), TOKENS[1].to(device)).mean().backward()
    return clip(model.parameters(), 0.01).cpu(), model.scattering.bias.grad.cpu()


def draws(device):
    def dropped(x):
        with tracker.fork():
            return F.dropout(x) * x

    def gradient(run):
        model_parallel.model_parallel_cuda_manual_seed(5)
        x = torch.ones(32, device=device, requires_grad=True)
        run(dropped, x).sum().backward()
        with tracker.fork():
            own = torch.rand(2, device=device)
        return x.grad.tolist(), own.tolist(), torch.rand(2, device=device).tolist()

    tracker = model_parallel.get_cuda_rng_tracker()
    return gradient(lambda function, x: function(x)), gradient(model_parallel.random.checkpoint)


def replica():
    from fairscale.nn import model_parallel as fairscale

    found = {"early": error_of(model_parallel.get_model_parallel_rank)}
    dist.init_process_group("gloo")
    for library in fairscale, model_parallel:
        library.initialize_model_parallel(2)
    theirs, ours = Model(fairscale), Model(model_parallel)
    found |= {
        "start": (weights_of(ours), weights_of(theirs)),
        "whole": instep.full_state_dict(ours),
    }
    nn.init.zeros_(ours.up.weight)
    ours.load_state_dict(theirs.state_dict())
    found["trained"] = train(model_parallel, ours, "xla"), train(fairscale, theirs, "cpu")
    found["trained whole"] = instep.full_state_dict(ours)
    found["master"] = ours.down.get_master_weight().cpu()
    found["clipped"] = [
        clipped(Model(model_parallel), clip, device, model_parallel.vocab_parallel_cross_entropy)
        for clip in (instep.clip_grad_norm_, nn.utils.clip_grad_norm_)
        for device in ("xla", "cpu")
    ]
    total = torch.ones(1, device="xla")
    dist.all_reduce(total, group=model_parallel.get_model_parallel_group())
    found["groups"] = total.item(), model_parallel.get_data_parallel_world_size()
    found["uneven"] = error_of(lambda: model_parallel.ColumnParallelLinear(4, 5))
    return found | {"draws": draws(instep.device())}


@pytest.fixture(scope="module")
def results():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        return instep.launch(replica, replicas=2)


def test_each_rank_starts_from_and_trains_to_fairscales_state_dict(results):
    for found in results:
        assert_close(*found["start"], tolerance=0)
        assert_close(*found["trained"])


def test_the_whole_model_trains_as_on_one_cpu(results):
    def loss(model, tokens):
        return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flip(1).flatten())

    plain = Plain()
    plain.load_state_dict(results[0]["whole"])
    expected = eager(TOKENS, loss=loss, model=plain)
    assert_close(results[1]["trained whole"], expected)
    assert_close(results[1]["master"], expected["down.weight"])


def test_clipping_takes_the_whole_models_norm(results):
    plain = Plain()
    plain.load_state_dict(results[0]["whole"])
    expected = clipped(
        plain, nn.utils.clip_grad_norm_, "cpu", lambda x, labels: F.cross_entropy(x.mT, labels)
    )
    assert expected[0] > 0.01
    assert_close([found["clipped"] for found in results], [[expected] * 4] * 2, tolerance=1e-6)


def test_groups_work_with_torch_distributed(results):
    assert [found["groups"] for found in results] == [(2, 1)] * 2


def test_the_tracker_draws_apart_and_a_checkpoint_repeats_it(results):
    (first, checkpointed), (second, _) = (found["draws"] for found in results)
    assert checkpointed == first
    assert [a == b for a, b in zip(first, second, strict=True)] == [False, False, True]


def test_refusals(results):
    assert "Call initialize_model_parallel first" in results[0]["early"]
    assert "has 5 rows, which do not divide among 2 replicas" in results[0]["uneven"]


def test_own_files_stay_and_only_elementwise_optimizers_are_taken():
    def work():
        from instep.model_parallel import initialize_model_parallel, layers

        initialize_model_parallel(2)
        layer = layers.ColumnParallelLinear(4, 4, bias=False).to("xla")
        own, other = (
            gather_objects(layer.cpu().state_dict())[(instep.ordinal() + i) % 2] for i in (0, 1)
        )
        layer.to("xla").load_state_dict(own)
        with pytest.raises(ValueError, match="weight is another replica's shard"):
            layer.load_state_dict(other)
        layer(torch.ones(2, 4, device="xla")).sum().backward()
        for make in torch.optim.LBFGS, torch.optim.Adafactor, torch.optim.Muon:
            with pytest.raises(ValueError, match=r"only shards.*such as AdamW"):
                make(layer.parameters()).step(lambda: 0.0)
        return own["weight"].shape

    assert instep.launch(work, replicas=2) == [(2, 4)] * 2
