"""A small Llama, its batches, and what one CPU device makes of them."""

import torch
import transformers
from torch import nn

STEPS = 4


def config():
    return transformers.LlamaConfig(
        vocab_size=62,
        hidden_size=32,
        intermediate_size=46,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )


def llama(seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return transformers.LlamaForCausalLM(config())


def with_adapters():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    return peft.get_peft_model(llama(), config)


def tokens(step):
    return torch.randint(62, (8, 6), generator=torch.Generator().manual_seed(step))


def optimizer_of(model):
    # With a smaller eps, Adam makes rounding in gradients near zero as large as its rate.
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def take_step(model, optimizer, ids):
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def eager_weights():
    model = llama()
    optimizer = optimizer_of(model)
    for step in range(STEPS):
        take_step(model, optimizer, tokens(step))
    return model.state_dict()
