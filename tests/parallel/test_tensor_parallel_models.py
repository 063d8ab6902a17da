"""Stock Transformers models, split by `parallelize`, against one eager device."""

import copy
import functools
import itertools
import re

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import instep
from quick_compiler import launcher
from support import counting

VOCABULARY = 61  # Divides by nothing.
STEPS = 5


def build(family, layers=1, dropout=0.0, **options):
    if family == "gpt2":
        drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        sizes = {"n_embd": 32, "n_head": 4, "n_layer": layers, "n_positions": 16}
        config = transformers.GPT2Config(
            vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes, **drops
        )
        return transformers.GPT2LMHeadModel(config)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48}
    sizes |= {"num_attention_heads": 8, "num_hidden_layers": layers}
    if family == "llama":
        options = {"num_key_value_heads": 4, **options}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | options))
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, **drops))


def batches():
    generator = torch.Generator().manual_seed(1)
    return torch.randint(VOCABULARY, (STEPS, 4, 8), generator=generator)


def train(model, rows, clip, learning_rate=0.5):
    """Plain SGD, under which a gradient that is off by any factor shows in the weights."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], learning_rate)
    mask = torch.ones_like(rows[0])
    mask[:, -2:] = 0
    losses, norms = [], []
    for ids in rows:
        loss = model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss
        loss.backward()
        norms.append(clip(model.parameters(), 1.0))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.tensor([[each.item() for each in series] for series in (losses, norms)])


def train_in_parallel(model, data, tensor, options, learning_rate=0.5):
    mesh = instep.Mesh(data=data, tensor=tensor)
    instep.parallelize(model, mesh, **options)
    rows = batches().chunk(data, dim=1)[mesh["data"].rank].to(instep.device())
    instep.sync()
    with counting() as grown:
        history = train(model, rows, instep.clip_grad_norm_, learning_rate)
    instep.assert_replicas_equal(model)
    return instep.all_reduce(history, "mean"), instep.full_state_dict(model), grown


@pytest.fixture(scope="module")
def launch():
    with launcher() as launch:
        yield launch


LAYOUTS = [(1, 2, None), (1, 4, None), (2, 2, None), (2, 2, "optimizer"), (2, 2, "parameters")]


CASES = list(itertools.product(["gpt2", "llama", "bert"], LAYOUTS, [False, True]))


def train_case(model, layout, by_sequence):
    options = {"shard": layout[2], "sequence_parallel": by_sequence}
    return train_in_parallel(model, *layout[:2], options)


def model_for(family):
    torch.manual_seed(0)
    return build(family, layers=2 if family == "gpt2" else 1)


@functools.cache
def trained_on_processes(replicas):
    """With XLA's optimizer, as users run. One launch serves all the cases of its size."""
    cases = [case for case in CASES if case[1][0] * case[1][1] == replicas]

    def work():
        return {case: train_case(model_for(case[0]), *case[1:]) for case in cases}

    return instep.launch(work, replicas=replicas)[0]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_training_matches_one_device(case):
    family, layout, _ = case
    model, replicas = model_for(family), layout[0] * layout[1]
    history, weights, grown = trained_on_processes(replicas)[case]
    expected = train(model, batches(), torch.nn.utils.clip_grad_norm_)
    torch.testing.assert_close(history, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(weights, model.state_dict(), atol=1e-4, rtol=0)
    assert grown["fallbacks"] == {}
    assert grown["executions"] == STEPS


def with_adapters(family, dtype, **options):
    targets = ["c_attn", "c_proj"] if family == "gpt2" else ["q_proj", "v_proj", "down_proj"]
    config = peft.LoraConfig(
        r=3,
        target_modules=targets,
        fan_in_fan_out=family == "gpt2",
        init_lora_weights=False,
        **options,
    )
    return peft.get_peft_model(build(family).to(dtype), config)


def adapters(weights):
    return {name: value for name, value in weights.items() if "lora_" in name}


@pytest.mark.parametrize(
    ("family", "dtype", "data", "tensor", "options"),
    [
        ("gpt2", torch.float32, 1, 2, {}),
        ("gpt2", torch.float32, 2, 2, {}),
        ("llama", torch.float32, 2, 2, {"sequence_parallel": True, "shard": "optimizer"}),
        ("llama", torch.bfloat16, 2, 2, {"shard": "parameters"}),
    ],
)
def test_lora_trains_and_saves_its_adapters_alone(
    launch, family, dtype, data, tensor, options, tmp_path
):
    model = with_adapters(family, dtype)
    first = copy.deepcopy(model)

    def train_and_save(model):
        history, weights, _ = train_in_parallel(model, data, tensor, options, 0.1)
        if instep.ordinal() == 0:
            model.save_pretrained(tmp_path, state_dict=weights)
        return history

    history = launch(train_and_save, model, replicas=data * tensor)[0]
    expected = train(model, batches(), torch.nn.utils.clip_grad_norm_, 0.1)
    assert set(peft.load_peft_weights(tmp_path)) == set(peft.get_peft_model_state_dict(model))
    before = adapters(first.state_dict())
    saved = peft.PeftModel.from_pretrained(copy.deepcopy(first).unload(), tmp_path)
    moved, wanted = (
        torch.cat([(each.state_dict()[name] - before[name]).flatten() for name in before])
        for each in (saved, model)
    )
    # bf16 keeps 8 bits, and a split sum rounds its parts.
    error = 1e-4 if dtype == torch.float32 else 2**-5
    torch.testing.assert_close(history, expected, atol=0, rtol=error)
    assert (moved - wanted).norm() < error * wanted.norm()


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {}), ("llama", {"shard": "parameters", "sequence_parallel": True})],
)
def test_a_meta_model_loads_its_shards(family, options, tmp_path):
    eager, ids = build(family), batches()[0]
    eager.save_pretrained(tmp_path)

    def step(model, ids):
        model(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), 0.5).step()

    def replica(model):
        mesh = instep.Mesh(data=2, tensor=2)
        instep.parallelize(model, mesh, weights=tmp_path, **options)
        torch.testing.assert_close(
            instep.full_state_dict(model), eager.state_dict(), atol=0, rtol=0
        )
        step(model, ids.chunk(2)[mesh["data"].rank].to(instep.device()))
        return instep.full_state_dict(model)

    with torch.device("meta"):
        model = build(family)
    results = instep.launch(replica, (model,), replicas=4, threads=True)
    step(eager, ids)
    torch.testing.assert_close(results, [eager.state_dict()] * 4, atol=1e-4, rtol=0)


def gradients_with_dropout(model, by_sequence):
    mesh = instep.Mesh(tensor=2)
    torch.xla.manual_seed(instep.ordinal())  # parallelize must make tensor peers agree.
    instep.parallelize(model, mesh, sequence_parallel=by_sequence)
    ids, state, found = batches()[0].to(instep.device()), torch.xla.get_rng_state(), []
    for checkpoints in False, True:
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": by_sequence})
        torch.xla.set_rng_state(state)
        model.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        found.append({name: p.grad.cpu() for name, p in model.named_parameters()})
    torch.optim.SGD(model.parameters(), 0.5).step()
    instep.assert_replicas_equal(model)
    return found


@pytest.mark.parametrize("by_sequence", [False, True])
def test_dropout_repeats_under_checkpointing_and_copies_stay_equal(launch, by_sequence):
    model = build("gpt2", layers=2, dropout=0.3)
    for plain, checkpointed in launch(gradients_with_dropout, model, by_sequence, replicas=2):
        torch.testing.assert_close(checkpointed, plain)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x

    @staticmethod
    def backward(context, grad):
        return 2 * grad


def test_logits_are_whole_to_whoever_reads_them(launch):
    def use(model, ids):
        logits = model(ids).logits
        with torch.no_grad():
            best = logits.amax(-1)
        logits[:, 0].mul_(2)
        shifted = model(ids).logits[..., :-1, :].contiguous().float().flatten(0, 1)
        F.cross_entropy(shifted, ids[:, 1:].flatten(), label_smoothing=0.1).backward()
        Doubled.apply(model(ids).logits).sin().mean().backward()
        (logits.softmax(-1)[..., 3].sum() + logits.view(-1, VOCABULARY).square().mean()).backward()
        with torch.no_grad():
            odd_length = model.eval()(ids[:, :5]).logits
        assert type(odd_length) is torch.Tensor
        return best.cpu(), odd_length.cpu(), model.transformer.wpe.weight.grad.cpu()

    def replica(model):
        instep.parallelize(model, instep.Mesh(tensor=2), sequence_parallel=True)
        return use(model, batches()[0].to(instep.device()))

    model = build("gpt2")
    torch.testing.assert_close(launch(replica, model, replicas=2)[1], use(model, batches()[0]))


def test_generation_matches_one_device(launch):
    def generate(model, ids):
        return model.eval().generate(ids, max_new_tokens=2, do_sample=False, pad_token_id=0).cpu()

    def replica(model):
        instep.parallelize(model, instep.Mesh(tensor=2), sequence_parallel=True)
        return generate(model, batches()[0].to(instep.device()))

    model = build("llama")
    assert torch.equal(launch(replica, model, replicas=2)[1], generate(model, batches()[0]))


def test_heads_that_do_not_divide_are_refused_when_sharding(launch):
    def replica(model):
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(ValueError, match=r"self_attn has 2 heads.* 4 .*among 1, 2\."):
            instep.parallelize(model, instep.Mesh(tensor=4))
        torch.testing.assert_close(model.state_dict(), before)

    launch(replica, build("llama", num_attention_heads=2, num_key_value_heads=1), replicas=4)


def test_adapters_added_after_the_split_are_refused(launch):
    def replica(model):
        instep.parallelize(model, instep.Mesh(tensor=2))
        with pytest.raises(ValueError, match="before parallelize"):
            peft.get_peft_model(model, peft.LoraConfig(fan_in_fan_out=True))

    launch(replica, build("gpt2"), replicas=2)


def sums_of_activations(program):
    """Each op of a program is a call of a function."""
    functions = program.split("func.func")[1:]
    sums = [
        re.search(r"@\w+", function)[0]
        for function in functions
        if "stablehlo.all_reduce" in function and "tensor<4x8x32xf32>" in function
    ]
    return sum(len(re.findall(rf"call {name}\(|callee = {name}\b", program)) for name in sums)


def test_a_block_has_two_all_reduces_each_way_and_logits_are_never_gathered(tmp_path):
    def replica(model):
        instep.parallelize(model, instep.Mesh(tensor=2))
        ids, programs = batches()[0].to(instep.device()), []
        for goes_back in False, True:
            instep.sync(wait=True)
            loss = model(ids, labels=ids).loss
            if goes_back:
                loss.backward()
            instep.sync(wait=True)
            instep.barrier()
            programs.append(max(tmp_path.glob("*.mlir")).read_text())
            instep.barrier()
        return programs

    with launcher(INSTEP_DUMP=str(tmp_path)) as launch:
        for family in "gpt2", "llama", "bert":
            forward, both = launch(replica, build(family, layers=3), replicas=2)[0]
            # The embedding has one more forward, and the head one more backward.
            assert sums_of_activations(forward) == 3 * 2 + 1
            assert sums_of_activations(both) == 2 * (3 * 2 + 1)
            assert "x31xf32" in both
            assert not re.search("x6[12]xf32", both)
