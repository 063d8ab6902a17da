"""Weights to and from Transformers and PEFT."""

import peft
import pytest
import safetensors.torch
import torch
import transformers
from checkpoint_support import PLAN, Net, assert_same, on_threads

import instep
from instep._checkpoint.tensor_file import TensorFile

SIZES = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_positions=8)),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, intermediate_size=24, num_key_value_heads=2)
    ),
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**SIZES, intermediate_size=24, max_position_embeddings=8)
    ),
}
TOKENS = torch.arange(12).view(2, 6)


def on_meta(build):
    with torch.device("meta"):
        return build()


def with_lora(base):
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"]))


@pytest.mark.parametrize("family", MODELS)
def test_a_meta_model_loads_its_shards_and_rebuilds_its_buffers(tmp_path, family):
    plain = MODELS[family]().eval()
    plain.save_pretrained(tmp_path, max_shard_size="3KB")
    assert (tmp_path / "model.safetensors.index.json").exists()

    def load(model):
        instep.parallelize(
            model, instep.Mesh(data=2, tensor=2), shard="parameters", weights=tmp_path
        )
        assert all(x.is_xla for x in (*model.parameters(), *model.buffers()))
        return instep.full_state_dict(model), dict(model.named_buffers())

    for weights, buffers in on_threads(4, load, on_meta(MODELS[family])):
        assert_same(weights, plain.state_dict())
        assert_same(buffers, dict(plain.named_buffers()))


def test_a_replica_reads_little_more_than_its_rows(tmp_path, monkeypatch):
    plain, read, sizes = torch.nn.Linear(8, 64), TensorFile.read, []
    safetensors.torch.save_model(plain, tmp_path / "model.safetensors")

    def counted(*args):
        rows = read(*args)
        sizes.append(rows.numel())
        return rows

    def load():
        model = torch.nn.Linear(8, 64, device="meta")
        instep.parallelize(model, instep.Mesh(data=4), shard="parameters", weights=tmp_path)
        return instep.full_state_dict(model)

    monkeypatch.setattr(TensorFile, "read", counted)
    monkeypatch.setattr("instep._checkpoint.pretrained._BLOCK_BYTES", 100)
    assert_same(on_threads(4, load)[0], plain.state_dict())
    assert sum(sizes) == 9 * 64
    assert max(sizes) <= 25


def test_a_base_models_file_fills_a_tied_model_in_its_own_dtype(tmp_path):
    plain = MODELS["gpt2"]()
    plain.transformer.save_pretrained(tmp_path)
    model = on_meta(MODELS["gpt2"]).bfloat16()
    instep.parallelize(model, instep.Mesh(data=1), weights=f"file://{tmp_path}/model.safetensors")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert_same(instep.full_state_dict(model), plain.bfloat16().state_dict())


def test_what_the_file_lacks_is_named(tmp_path):
    safetensors.torch.save_model(Net(), tmp_path / "model.safetensors")

    def load(model, path=tmp_path):
        instep.parallelize(model, instep.Mesh(data=1), weights=path)

    model = on_meta(Net)
    model.up.register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(ValueError, match=r"lacks up\.table, and the model has no values"):
        load(model)
    with pytest.raises(ValueError, match=r"up\.weight has shape \[12, 6\].*needs \[4, 6\]"):
        load(Net(hidden=4))
    with pytest.raises(ValueError, match="has none of the model's tensors"):
        load(torch.nn.Linear(1, 1))
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        load(Net(), tmp_path / "gpt2")
    model = Net(seed=1)
    model.scale = torch.nn.Parameter(torch.tensor(3.0))
    model.register_buffer("count", torch.tensor(1))
    with pytest.raises(ValueError, match=r'lacks count, scale.*torch\.device\("meta"\)'):
        load(model)
    model = on_meta(Net)
    model.scale = torch.nn.Parameter(torch.tensor(3.0))
    load(model)
    assert_same(instep.full_state_dict(model), Net().state_dict() | {"scale": torch.tensor(3.0)})


def test_a_plan_and_weights_give_the_plain_models_gradients(tmp_path):
    plain = Net(seed=3)
    safetensors.torch.save_model(plain, tmp_path / "model.safetensors")
    plain(TOKENS % 11).square().mean().backward()

    def gradient():
        model = on_meta(Net)
        instep.parallelize(model, instep.Mesh(data=2, tensor=2), plan=PLAN, weights=tmp_path)
        model((TOKENS % 11)[instep.ordinal() // 2].to(instep.device())).square().mean().backward()
        return model.embed.weight.grad

    torch.testing.assert_close(on_threads(4, gradient)[3], plain.embed.weight.grad)


def test_lora_on_a_meta_base_saves_its_adapters_alone(tmp_path):
    base = MODELS["llama"]().bfloat16()
    base.save_pretrained(tmp_path / "base")

    def save(model):
        mesh = instep.Mesh(data=2, tensor=2)
        instep.parallelize(model, mesh, shard="parameters", weights=tmp_path / "base")
        instep.assert_replicas_equal(model)
        instep.save(tmp_path / "run", model=model)
        return instep.full_state_dict(model)

    whole = on_threads(4, save, with_lora(on_meta(MODELS["llama"]).bfloat16()))[0]
    keys = [
        key for file in tmp_path.glob("run/*/part-*") for key in safetensors.torch.load_file(file)
    ]
    assert keys
    assert all(".lora_" in key for key in keys)
    assert all(value.any() == (".lora_B." not in key) for key, value in whole.items())

    model = with_lora(base)
    instep.load(tmp_path / "run", model=model)
    assert_same(model.state_dict(), whole)
    model.save_pretrained(tmp_path / "adapter", state_dict=whole, save_embedding_layers=False)
    assert len(safetensors.torch.load_file(tmp_path / "adapter" / "adapter_model.safetensors")) == 4


def test_a_tied_model_on_the_device_saves_through_other_libraries_and_trains_on(tmp_path):
    plain = MODELS["gpt2"]().eval()
    model = MODELS["gpt2"]().eval()
    model.load_state_dict(plain.state_dict())
    model.to(instep.device())
    model.save_pretrained(tmp_path / "folder")
    safetensors.torch.save_model(model, tmp_path / "file")
    from_file = MODELS["gpt2"]()
    safetensors.torch.load_model(from_file, tmp_path / "file")
    for loaded in from_file, transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "folder"):
        assert_same(loaded.state_dict(), plain.state_dict())
    for each in model, plain:
        each(TOKENS.to(each.device), labels=TOKENS.to(each.device)).loss.backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    torch.testing.assert_close(instep.full_state_dict(model), plain.state_dict())


@pytest.mark.parametrize("is_pretrained", [True, False])
def test_lora_keeps_the_rows_that_a_resized_vocabulary_gained(tmp_path, is_pretrained):
    MODELS["llama"]().save_pretrained(tmp_path / "base")

    def build(seed, words):
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        if not is_pretrained:
            base.name_or_path = ""
        torch.manual_seed(seed)
        base.resize_token_embeddings(words, mean_resizing=False)
        return instep.parallelize(with_lora(base), instep.Mesh(data=1))

    saved, resumed = build(1, 40), build(2, 40)
    instep.save(tmp_path / "resized", model=saved)
    instep.load(tmp_path / "resized", model=resumed)
    assert_same(instep.full_state_dict(resumed), instep.full_state_dict(saved))
    instep.save(tmp_path / "same", model=build(1, 37), writers="first")
    keys = safetensors.torch.load_file(tmp_path / "same")
    assert all(".lora_" in key for key in keys) == is_pretrained


def test_adapters_load_only_onto_the_base_that_they_were_trained_on(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        return with_lora(MODELS["llama"]())

    instep.save(tmp_path, model=build(1))
    instep.load(tmp_path, model=build(1).bfloat16())
    with pytest.raises(ValueError, match=r"q_proj\.base_layer\.weight is not the frozen weight"):
        instep.load(tmp_path, model=build(2))
