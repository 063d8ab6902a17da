"""`shard="optimizer"` and `shard="parameters"`, against eager PyTorch on the whole batch."""

import contextlib
import copy
import functools
import gc
import pickle
import tempfile
import time
import traceback

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import instep
from support import counting

KINDS = ["optimizer", "parameters"]
MIB = 1 << 20


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    """No size divides, the head is tied and read by its parent, and one parameter is a scalar."""

    def __init__(self, wrap=None):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.embedding = nn.Embedding(11, 5)
        self.blocks = nn.ModuleList([Block(5, 7), Block(5, 67)])
        self.scale = nn.Parameter(torch.empty(()))
        self.pair = nn.Parameter(torch.empty(2))
        self.wrap = wrap or (lambda block, x: block(x))
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3, generator=generator)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.pair.square().sum()
        for block in self.blocks:
            x = self.wrap(block, x)
        logits = nn.functional.linear(x, self.embedding.weight) * self.scale
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flip(1).flatten())


def tokens_for(step, vocabulary=11):
    return torch.randint(vocabulary, (6, 8), generator=torch.Generator().manual_seed(step))


def own(batch):
    return batch.chunk(instep.world_size())[instep.ordinal()].to(instep.device())


def sharded(model, kind):
    return instep.parallelize(model, instep.Mesh(data=instep.world_size()), shard=kind)


def twins(kind, model):
    return copy.deepcopy(model), sharded(model, kind)


def adamw(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, lr=1e-3, eps=1e-6, weight_decay=0.1)


def assert_matches(model, eager, of=torch.detach, atol=1e-5):
    pairs = zip(model.named_parameters(), eager.named_parameters(), strict=True)
    for (name, shard), (eager_name, whole) in pairs:
        assert name == eager_name
        if of(whole) is None:
            assert of(shard) is None, name
        else:
            torch.testing.assert_close(of(shard).cpu(), of(whole), atol=atol, rtol=0)


def assert_same_grads(model, eager, atol=1e-5):
    assert_matches(model, eager, lambda parameter: parameter.grad, atol)


def started_adamw(model):
    """Its state exists already, so that the first step's program serves the later ones too."""
    optimizer = adamw(model)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def assert_trains_alike(model, eager, loss_of, make_optimizer, vocabulary=11, atol=1e-4):
    optimizer, eager_optimizer = make_optimizer(model), make_optimizer(eager)
    for step in range(5):
        tokens = tokens_for(step, vocabulary)
        expected = loss_of(eager, tokens)
        expected.backward()
        eager_optimizer.step()
        eager_optimizer.zero_grad()
        instep.sync()
        with counting() as grown:
            loss = loss_of(model, own(tokens))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            instep.sync()
        assert (grown["executions"], grown["fallbacks"]) == (1, {}), grown
        assert step < 2 or grown["compilations"] == 0, grown
        mean = instep.all_reduce(loss.detach().cpu(), "mean")
        assert mean.item() == pytest.approx(expected.item(), abs=atol)
    assert_matches(model, eager, atol=atol)


def language_model(family):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    if family == "gpt2":
        dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **dropouts, n_positions=16))
    if family == "llama":
        config = hf.LlamaConfig(**sizes, intermediate_size=21, num_key_value_heads=2)
        return hf.LlamaForCausalLM(config)
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return hf.BertForMaskedLM(hf.BertConfig(**sizes, **dropouts, intermediate_size=21))


def language_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


def family_trains(family, kind):
    eager, model = twins(kind, language_model(family))
    assert_trains_alike(model, eager, language_loss, started_adamw, 37)


def lora_trains_on_a_frozen_bf16_base(kind):
    import peft

    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    eager, model = twins(kind, peft.get_peft_model(language_model("llama").bfloat16(), config))
    for each in eager, model:
        each.activation_checkpointing_enable()
    tokens = tokens_for(0, 37)
    language_loss(eager, tokens).backward()
    language_loss(model, own(tokens)).backward()
    largest = max(p.grad.abs().max() for p in eager.parameters() if p.requires_grad)
    assert_same_grads(model, eager, atol=largest.item() / 32)  # bf16 has 8 bits.


def generates(kind):
    eager, model = twins(kind, language_model("gpt2").eval())
    options = {"max_new_tokens": 2, "do_sample": False, "pad_token_id": 0}
    tokens = tokens_for(0, 36) + 1
    expected = own(eager.generate(tokens, **options))
    assert torch.equal(model.generate(own(tokens), **options).cpu(), expected.cpu())


def odd_sizes_train(kind):
    eager, model = twins(kind, Net())
    assert_trains_alike(model, eager, nn.Module.__call__, adamw)


def accumulates(kind):
    eager, model = twins(kind, Net())
    for pauses in [False, False], [True, False], [True, True]:
        with instep.no_sync(model):
            model(own(tokens_for(9))).backward()
        eager.zero_grad()
        model.zero_grad()
        for step, pause in enumerate(pauses):
            eager(tokens_for(step)).backward()
            instep.sync()
            with instep.no_sync(model) if pause else contextlib.nullcontext():
                model(own(tokens_for(step))).backward()
        torch.optim.SGD(model.parameters(), lr=0).step()
        assert_same_grads(model, eager)


def ends_the_step_between_micro_batches(kind):
    model = sharded(Net(), kind)
    instep.sync()
    with counting() as grown:
        for step in range(3):
            model(own(tokens_for(step))).backward()
        instep.sync()
    assert grown["executions"] == 3


def checkpoints(kind):
    def inside_block(block, x):
        return x + checkpoint(block.down, block.up(x).tanh(), use_reentrant=False)

    wraps = [functools.partial(checkpoint, use_reentrant=each) for each in (False, True)]
    for wrap in *wraps, inside_block:
        eager, model = twins(kind, Net(wrap))
        eager(tokens_for(0)).backward()
        model(own(tokens_for(0))).backward()
        assert_same_grads(model, eager)


def autocasts_and_retains_the_graph(kind):
    eager, model = twins(kind, Net())
    for each, tokens in (eager, tokens_for(0)), (model, own(tokens_for(0))):
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = each(tokens)
        loss.backward(retain_graph=True)
        loss.backward()
    largest = max(parameter.grad.abs().max() for parameter in eager.parameters())
    assert_same_grads(model, eager, atol=largest.item() / 32)


def thaws(kind):
    model = Net()
    model.blocks[0].requires_grad_(False)
    eager, model = twins(kind, model)
    for _ in range(2):
        eager(tokens_for(0)).backward()
        model(own(tokens_for(0))).backward()
        assert_same_grads(model, eager)
        for each in eager, model:
            each.requires_grad_().zero_grad()


def sees_writes_to_shards(kind):
    eager, model = twins(kind, Net())
    tokens = tokens_for(0)
    for _ in range(2):
        with torch.inference_mode():
            loss = model(tokens.to(instep.device())).item()
        assert loss == pytest.approx(eager(tokens).item(), abs=1e-5)
        for parameter in *eager.parameters(), *model.parameters():
            parameter.data.mul_(2)
    model(own(tokens)).backward()


def loads_a_meta_model(kind):
    eager = Net()
    with torch.device("meta"):
        model = Net()
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.safetensors"
        safetensors.torch.save_model(eager, path)
        instep.parallelize(model, instep.Mesh(data=2), shard=kind, weights=path)
    eager(tokens_for(0)).backward()
    model(own(tokens_for(0))).backward()
    assert_same_grads(model, eager)


def evaluates_alone():
    eager, model = twins("optimizer", Net())
    for _ in range(2):
        if instep.ordinal() == 0:
            with torch.no_grad():
                loss = model(tokens_for(0).to(instep.device())).item()
            assert loss == pytest.approx(eager(tokens_for(0)).item(), abs=1e-5)
        instep.barrier()
        for each, tokens in (eager, tokens_for(0)), (model, own(tokens_for(0))):
            each(tokens).backward()
            torch.optim.SGD(each.parameters(), lr=0.1).step()


class Branches(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.branches = container(*(nn.Linear(4, 4) for _ in range(3)))

    def forward(self, x, branch):
        return list(self.branches.children())[branch](x).square().mean()


def as_dict(*modules):
    return nn.ModuleDict({str(i): module for i, module in enumerate(modules)})


def leaves_parameters_unused(kind):
    torch.manual_seed(0)
    eager, model = twins(kind, Branches(as_dict))
    x = torch.randn(3, 4)
    ((eager(x, 0) + eager(x, 1)) / 2).backward()
    model(x.to(instep.device()), instep.ordinal()).backward()
    assert eager.branches["2"].weight.grad is None
    assert_same_grads(model, eager)


class Normalized(torch.optim.Optimizer):
    def __init__(self, params, norm):
        super().__init__(params, {"norm": norm})

    @torch.no_grad()
    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad / self.defaults["norm"](parameter.grad))


def refuses_what_would_be_wrong(kind):
    model = sharded(nn.Linear(4, 4, bias=False), kind)
    x = torch.ones(2, 4, device=instep.device(), requires_grad=True)
    model(x).sum().backward()
    if kind == "optimizer":
        with instep.no_sync(model):
            model(x).sum().backward()
        model.zero_grad(set_to_none=False)
        with pytest.raises(RuntimeError, match="Run the last backward pass outside no_sync"):
            model(x).sum().backward()

    loss = model(x).sum()
    Normalized(model.parameters(), torch.abs).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        sharded(nn.Sequential(Block(4, 4), nn.Tanh()), kind)(x).add_(1).sum().backward()
    with pytest.raises(NotImplementedError, match="Drop create_graph"):
        torch.autograd.grad(model(x).sum(), model.weight, create_graph=True)
    with pytest.raises(TypeError, match="cannot be saved or pickled"):
        pickle.dumps(model)
    with pytest.raises(ValueError, match="has max_norm"):
        sharded(nn.Embedding(4, 4, max_norm=1.0), kind)
    with pytest.raises(ValueError, match='shard must be "optimizer", "parameters" or None'):
        sharded(nn.Linear(4, 4), "zero")


def survives_an_interrupt(kind):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = sharded(Net(), kind)
    before = [id(parameter) for parameter in model.parameters()]
    model.blocks[1].down.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(own(tokens_for(0)))
    assert [id(parameter) for parameter in model.parameters()] == before


def bytes_at_rest():
    instep.sync(wait=True)
    time.sleep(0.2)  # The plugin frees a step's temporaries just after it reports the step done.
    return instep.metrics()["memory_bytes"]


def measure(kind, frozen=False, read_loss=False):
    """Bytes between steps and at the peak of one, over those of the model's weights."""
    gc.collect()
    before = bytes_at_rest()
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(16)))
    if frozen:
        model = nn.Sequential(nn.Linear(512, 8), nn.Linear(8, 512), *model.requires_grad_(False))
    optimizer = adamw(sharded(model, kind))
    x = torch.ones(4, 512, device=instep.device())
    for _ in range(2):
        bytes_at_rest()
        torch.xla.reset_peak_memory_stats()
        loss = model(x).sum()
        if read_loss:
            loss.item()
        loss.backward(retain_graph=frozen)
        optimizer.step()
        optimizer.zero_grad()
    counts = bytes_at_rest(), instep.metrics()["peak_memory_bytes"]
    return [(count - before) / (16 * MIB) for count in counts]


def holds_its_share(kind):
    held, peak = measure(kind)
    # Weights and Adam's two moments are halved. ZeRO-1 adds a whole copy of the weights.
    assert held == pytest.approx(3 / 2 + (kind == "optimizer"), rel=0.02)
    if kind == "parameters":
        assert peak < 4 / 2 * 1.15  # With the gradients.


def frees_frozen_weights():
    for read_loss in False, True:
        held, peak = measure("parameters", frozen=True, read_loss=read_loss)
        assert held == pytest.approx(1 / 2, rel=0.02)
        assert peak < 1 / 2 + 4 / 16


def keeps_no_autocast_copies():
    model = sharded(nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))), "parameters")
    x = torch.ones(4, 512, device=instep.device(), requires_grad=True)
    gc.collect()
    before = bytes_at_rest()
    with torch.autocast("xla", torch.bfloat16):
        loss = model(x).sum()
    assert bytes_at_rest() - before < MIB / 2
    assert loss.requires_grad


SCENARIOS = {
    "-".join([scenario.__name__, *args]): (scenario, args)
    for scenario, *args in [
        *((family_trains, family, kind) for family in ("gpt2", "llama", "bert") for kind in KINDS),
        *(
            (scenario, kind)
            for scenario in (
                lora_trains_on_a_frozen_bf16_base,
                accumulates,
                ends_the_step_between_micro_batches,
                checkpoints,
                thaws,
                loads_a_meta_model,
                sees_writes_to_shards,
                leaves_parameters_unused,
                refuses_what_would_be_wrong,
                survives_an_interrupt,
                holds_its_share,
            )
            for kind in KINDS
        ),
        (generates, "parameters"),
        (autocasts_and_retains_the_graph, "parameters"),
        (evaluates_alone,),
        (frees_frozen_weights,),
        (keeps_no_autocast_copies,),
    ]
}


def run_scenarios(names):
    failures = {}
    for name in names:
        scenario, args = SCENARIOS[name]
        try:
            scenario(*args)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures(request):
    """One launch serves all the selected scenarios, since starting one is slow."""
    selected = [
        item.callspec.params["name"]
        for item in request.session.items
        if getattr(item, "function", None) is test_two_processes
    ]
    return instep.launch(run_scenarios, (selected,), replicas=2)


def marked(name):
    counts_pages = SCENARIOS[name][0] in (
        holds_its_share,
        frees_frozen_weights,
        keeps_no_autocast_copies,
    )
    marks = [pytest.mark.cpu_only("it counts the pages of the CPU's buffers")] * counts_pages
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [marked(name) for name in SCENARIOS])
def test_two_processes(name, failures):
    for of_replica in failures:
        assert name not in of_replica, of_replica[name]


@pytest.mark.parametrize("kind", KINDS)
def test_three_threads_with_odd_sizes(kind):
    instep.launch(odd_sizes_train, (kind,), replicas=3, threads=True)


def test_replicas_that_run_different_blocks_are_told():
    def diverge():
        model = sharded(Branches(nn.Sequential), "parameters")
        model(torch.ones(4, device=instep.device()), instep.ordinal()).item()

    with pytest.raises(instep.ReplicaError, match=r"the gathering of branches\.1"):
        instep.launch(diverge, replicas=2, threads=True)


def test_a_modules_name_stays_text_in_its_program():
    def work(model):
        eager, model = twins("parameters", model)
        x = torch.ones(4)
        torch.testing.assert_close(model(x.to(instep.device())).cpu(), eager(x))

    model = nn.Sequential()
    model.add_module('a "block"\n\\ \x0c\u00e9', nn.Linear(4, 4))
    instep.launch(work, args=(model,), replicas=2, threads=True)
