"""Tiny models of the families that need no plan, and how one device trains them."""

import random

import peft
import torch
import transformers
from torch import nn

WORDS = 61  # Divides by nothing.
STEPS = 3

_DECODER = {
    "vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1,
    "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 6, "pad_token_id": 0,
    "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1,
}  # fmt: skip
_MIXTURE = {
    "num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True,
    "router_aux_loss_coef": 0.1,
}  # fmt: skip
_T5 = {
    "vocab_size": WORDS, "d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4,
    "dropout_rate": 0.0, "decoder_start_token_id": 0, "initializer_factor": 0.5,
}  # fmt: skip
_VIT = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4,
    "image_size": 12, "patch_size": (4, 12), "num_labels": 3,
}  # fmt: skip

# The task, Transformers' name and the config.
FAMILIES = {
    "qwen2": ("CausalLM", "qwen2", _DECODER),
    "qwen3": ("CausalLM", "qwen3", _DECODER),
    "mistral": ("CausalLM", "mistral", _DECODER | {"sliding_window": 4}),
    "gemma2": ("CausalLM", "gemma2", _DECODER | {"attn_implementation": "eager"}),
    "gemma3": ("CausalLM", "gemma3_text", _DECODER | {"num_key_value_heads": 1}),
    "phi3": ("CausalLM", "phi3", _DECODER),
    "phi3, equal heads": ("CausalLM", "phi3", _DECODER | {"num_key_value_heads": 8}),
    "mixtral": ("CausalLM", "mixtral", _DECODER | _MIXTURE),
    "qwen3_moe": ("CausalLM", "qwen3_moe", _DECODER | _MIXTURE | {"moe_intermediate_size": 24}),
    "gpt_oss": ("CausalLM", "gpt_oss", _DECODER | _MIXTURE),
    "t5": ("Seq2SeqLM", "t5", _T5),
    "t5, gated": ("Seq2SeqLM", "t5", _T5 | {"feed_forward_proj": "gated-gelu", "num_layers": 1}),
    "vit": ("ImageClassification", "vit", _VIT),
}  # fmt: skip


def build(family, seed=0, **changes):
    task, kind, options = FAMILIES[family]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **options | changes)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # Zeros would hide one that is added on every replica.
            torch.nn.init.normal_(parameter, std=0.1)
    return model.train()


def batch(family, step, device="cpu"):
    """The odd steps have padding, with which attention takes another path."""
    generator = torch.Generator().manual_seed(step)
    if family == "vit":
        images = torch.randn(4, 3, 12, 12, generator=generator)
        given = {"pixel_values": images, "labels": torch.tensor([0, 2, 1, 2])}
    else:
        ids = torch.randint(WORDS, (4, 8), generator=generator)
        given = {"input_ids": ids, "labels": ids}
        if step % 2:
            given["attention_mask"] = (torch.arange(8) < torch.tensor([[8], [5]] * 2)).long()
    return {name: x.to(device) for name, x in given.items()}


def train(model, family, device="cpu"):
    """Plain SGD, under which a gradient that is off by any factor shows in the weights."""
    optimizer, history = torch.optim.SGD(model.parameters(), 0.5), []
    for step in range(STEPS):
        loss = model(**batch(family, step, device)).loss
        loss.backward()
        history += [loss.detach(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)]
        optimizer.step()
        optimizer.zero_grad()
    return torch.tensor([each.item() for each in history])


def generate(model, family, device="cpu"):
    model.config.output_router_logits = False
    ids = batch(family, 0, device)["input_ids"]
    return model.eval().generate(ids, max_new_tokens=2, do_sample=False).cpu()


def with_adapters(family):
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(build(family), config)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def with_what_cannot_be_split():
    model = build("mixtral")
    layer = model.model.layers[0]
    layer.self_attn.o_proj.__class__ = Doubling
    layer.mlp.experts.act_fn = nn.Softmax(-1)
    model.tp_plan["model.layers.*.self_attn.v_proj"] = "of_a_later_version"
    return model


def with_three_key_heads():
    return build("qwen2", num_attention_heads=6, num_key_value_heads=3)


def written(x):
    x[..., 2:10] *= 2
    return x


def accumulated(x):
    return torch.ones_like(x).mul_(x.tanh()).add_(x)


# What may be done to a fused projection of 8, 4 and 4 features.
USES = [
    lambda x: x.sin() * torch.arange(16, device=x.device),
    lambda x: x + x[..., :1],
    lambda x: x[..., :8].repeat(1, 1, 2) * x,
    lambda x: torch.cat([x[..., 12:].cos(), x[..., :8], x[..., -8:-4] * x[..., 12:]], -1),
    lambda x: torch.cat(x.split([8, 4, 4], -1)[::-1], -1),
    lambda x: x - x[1:, 1:, 8:12].sum(),
    lambda x: x * x[..., :8].unflatten(-1, (2, 4)).sum(-2).mean(),
    lambda x: x.transpose(0, 1).tanh().transpose(0, 1),
    lambda x: x.flatten().cos().view(x.shape),
    lambda x: x.double().float(),
    lambda x: x.softmax(-1),
    lambda x: written(x.clone()),
    lambda x: x.clone().mul_(3),
    accumulated,
]


def projection():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 16))


def outcomes_of_drawn_uses(layer, device="cpu"):
    found = []
    for seed in range(100):
        x = layer(torch.linspace(-1, 1, 24, device=device).view(2, 3, 4))
        for use in random.Random(seed).choices(USES, k=3):
            x = use(x)
        (grad,) = torch.autograd.grad(x.sin().mean(), layer.weight)
        found.append((x.detach().cpu(), grad.cpu()))
    return found
