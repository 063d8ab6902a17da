"""`parallelize` gives one device's numbers."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import instep
from support import counting, launch_by

BATCH = 12


def own_rows(x):
    return x.tensor_split(instep.world_size())[instep.ordinal()]


def train_gpt2(is_parallel):
    import transformers

    torch.manual_seed(instep.ordinal())
    config = transformers.GPT2Config(
        n_layer=2, n_embd=32, n_head=2, vocab_size=101, n_positions=16, bos_token_id=0,
        eos_token_id=0, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0,
    )  # fmt: skip
    model = transformers.GPT2LMHeadModel(config)
    if is_parallel:
        instep.parallelize(model, instep.Mesh(data=instep.world_size()))
    assert model.lm_head.weight is model.transformer.wte.weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 3, 10)
    data, losses, steps = torch.Generator().manual_seed(0), [], []
    for _ in range(10):
        tokens = torch.randint(101, (BATCH, 16), generator=data)
        mask = torch.arange(16) < torch.randint(2, 16, (BATCH, 1), generator=data)
        tokens, mask = (own_rows(x).to(model.device) for x in (tokens, mask.long()))
        with counting() as counts:
            logits = model(tokens, attention_mask=mask).logits[:, :-1]
            labels = tokens.masked_fill(mask == 0, -100)[:, 1:]
            total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
            loss = instep.global_mean(total, (labels != -100).sum())
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if instep.ordinal() == 0:
                losses.append(loss.item())
        steps.append([counts[name] for name in ("compilations", "executions", "fallbacks")])
    return losses, steps, [p.detach() for p in model.parameters()]


@pytest.mark.parametrize("replicas", [1, 2, 4])
def test_gpt2_matches_eager_on_the_whole_batch(replicas):
    results = instep.launch(train_gpt2, (True,), replicas)
    assert results[0][0] == pytest.approx(train_gpt2(is_parallel=False)[0], abs=1e-4, rel=0)
    for _, steps, weights in results:
        assert steps[2:] == [[0, 1, {}]] * 8
        torch.testing.assert_close(weights, results[0][2], rtol=0, atol=0)


# Each scenario runs on replicas, and as the oracle, on one CPU device with the whole batch.


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def prepared(model, is_parallel):
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = noise(seed, *parameter.shape) / 2
    return (
        instep.parallelize(model, instep.Mesh(data=instep.world_size())) if is_parallel else model
    )


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def batch(model, seed):
    return own_rows(noise(100 + seed, BATCH, 4)).to(next(model.parameters()).device)


def state_of(model):
    return [x.detach().cpu() for x in model.state_dict().values()]


def uneven_tokens(is_parallel):
    model = prepared(mlp(), is_parallel)
    x = noise(0, 63, 4)
    if is_parallel:
        x = x.tensor_split([3])[instep.ordinal()].to(instep.device())
    instep.global_mean(model(x).square().sum(), len(x)).backward()
    return [p.grad.cpu() for p in model.parameters()]


def accumulation(is_parallel):
    model = prepared(mlp(), is_parallel)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for count, paused in (3, 2), (3, 2), (9, 8), (2, 2), (2, 0):
        with counting() as counts:
            for index in range(count):
                with instep.no_sync(model) if index < paused else contextlib.nullcontext():
                    model(batch(model, index)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert counts["collectives"] == is_parallel * max(count - paused, 1)
        assert count != 9 or counts["compilations"] == 0
    return state_of(model)


def frozen_and_unused(is_parallel):
    model = nn.ModuleDict({name: mlp() for name in ("frozen", "first half", "always", "never")})
    model["frozen"].requires_grad_(False)
    prepared(model, is_parallel)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5)
    for step in range(3):
        model["frozen"].requires_grad_(step == 2)
        x = batch(model, step)
        loss = (model["frozen"](x) + model["always"](x)).square().mean()
        if instep.ordinal() == 0:
            loss = loss + model["first half"](x[: BATCH // 2]).square().sum() / len(x)
        loss.backward()
        assert all(p.grad is None for p in model["never"].parameters())
        optimizer.step()
        optimizer.zero_grad()
    return state_of(model)


def two_optimizers(is_parallel):
    model = prepared(nn.Sequential(mlp(), nn.Linear(2, 1)), is_parallel)
    optimizers = [torch.optim.SGD(part.parameters(), 0.1, momentum=0.9) for part in model]
    for step in range(4):
        model.zero_grad()
        hidden = model[0](batch(model, step))
        model[1](hidden.detach() if step % 2 else hidden).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizers[step % 2].step()
    return state_of(model)


def lbfgs(is_parallel):
    model = prepared(mlp().double(), is_parallel).double()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = (model(batch(model, 0).double()) - 1).square().mean()
        loss.backward()
        return loss

    return [optimizer.step(closure).detach().cpu(), *state_of(model)]


def batch_norm(is_parallel):
    layers = (
        nn.Linear(4, 6),
        nn.BatchNorm1d(6),
        nn.Unflatten(1, (2, 3)),
        nn.SyncBatchNorm(2, momentum=None),
    )
    model = prepared(nn.Sequential(*layers), is_parallel)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        x = noise(step, 11, 4) + 5
        if is_parallel:
            x = x.tensor_split([3])[instep.ordinal()].to(instep.device())
        instep.global_mean(model(x).sin().sum(), len(x)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return state_of(model)


def reentrant_checkpoints(is_parallel):
    model = prepared(nn.Sequential(nn.Linear(4, 4), mlp()), is_parallel)
    with counting() as counts:
        x = batch(model, 0).requires_grad_()
        for block in model:
            x = checkpoint(block, x, use_reentrant=True)
        x.square().mean().backward()
        grads = [p.grad.cpu() for p in model.parameters()]
    assert counts["collectives"] == is_parallel
    return grads


SCENARIOS = (
    uneven_tokens,
    accumulation,
    frozen_and_unused,
    two_optimizers,
    lbfgs,
    batch_norm,
    reentrant_checkpoints,
)


@functools.cache
def outcomes(way):
    return launch_by(way, lambda: {each.__name__: each(True) for each in SCENARIOS}, replicas=2)


@pytest.mark.parametrize("way", ["shared memory", "threads"])
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda each: each.__name__)
def test_scenario_matches_one_device(scenario, way):
    first, second = (each[scenario.__name__] for each in outcomes(way))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, scenario(False), rtol=1e-5, atol=1e-5)


def test_weights_stay_bit_equal_when_one_replica_reads_the_norm():
    def work():
        model = nn.Sequential(nn.Linear(4, 70), nn.LayerNorm(70), nn.GELU(), nn.Linear(70, 33))
        optimizer = torch.optim.AdamW(prepared(model, True).parameters(), lr=0.01)
        for step in range(1000):
            (model(batch(model, step)) - 1).square().mean().backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            if instep.ordinal() == 0:
                assert norm.item() > 0
            optimizer.step()
            optimizer.zero_grad()
        instep.assert_replicas_equal(model)
        return instep.metrics()["executions"]

    reader, other = instep.launch(work, replicas=2)
    assert reader == other + 1000


def test_twin_models_that_are_used_in_different_orders_keep_their_own_gradients():
    def work():
        twins = [prepared(nn.Linear(1, 1, bias=False), True) for _ in range(2)]
        uses = list(zip(twins, torch.tensor([[1.0], [100.0]]).to(instep.device()), strict=True))
        sum(twin(x) for twin, x in uses[:: -1 if instep.ordinal() else 1]).backward()
        return [twin.weight.grad.item() for twin in twins]

    assert launch_by("threads", work, replicas=2) == [[1, 100]] * 2


def replace_a_parameter(model):
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    torch.optim.SGD(model.parameters(), 0.1).step()


def clip_local_gradients(model):
    with instep.no_sync(model):
        model(batch(model, 0)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    torch.optim.SGD(model.parameters(), 0.1).step()


def step_on_local_gradients(model):
    with instep.no_sync(model):
        torch.optim.SGD(model.parameters(), 0.1).step(
            lambda: model(batch(model, 0)).sum().backward()
        )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (replace_a_parameter, "weight was added or replaced after parallelize"),
        (clip_local_gradients, "changed, perhaps clipped, before they had been averaged"),
        (step_on_local_gradients, "closure ran under no_sync"),
    ],
)
def test_what_would_let_replicas_drift_apart_raises(mistake, message):
    with pytest.raises(instep.ReplicaError, match=message):
        launch_by("threads", lambda: mistake(prepared(nn.Linear(4, 1), True)), replicas=2)


def test_dropout_differs_between_replicas_with_one_seed():
    def work():
        model = instep.parallelize(nn.Dropout(), instep.Mesh(data=2))
        torch.xla.manual_seed(0)
        return model(torch.ones(100, device=instep.device()))

    assert not torch.equal(*launch_by("threads", work, replicas=2))
