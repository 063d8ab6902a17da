"""Tiny models, a loop, and what one device gets from them, for the tests of a mesh's axes."""

import torch
import transformers

import instep

WORDS, ROWS, LENGTH, STEPS = 61, 8, 12, 3

_DECODER = {
    "vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 8, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1,
    "eos_token_id": 2, "initializer_range": 0.1,
}  # fmt: skip
CONFIGS = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "mixtral": _DECODER | {"num_local_experts": 4, "router_aux_loss_coef": 0.1},
    "gpt2": _DECODER | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}


def build(family, **changes):
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)  # Threads share the default one.
    for name, parameter in model.named_parameters():
        drawn = torch.randn(parameter.shape, generator=generator) / 10
        parameter.data = drawn + ("norm" in name or "ln_" in name)
    return model.train()


def batch(step, length=LENGTH, rows=ROWS):
    """Its rows have very different numbers of labels, and one has none."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(WORDS, (rows, length), generator=generator)
    ends = torch.randint(2, length + 1, (rows, 1), generator=generator)
    mask = torch.arange(length) < ends
    labels = ids.masked_fill(~mask, -100)
    labels[1] = -100
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def own_rows(whole, mesh):
    axes = tuple(axis for axis in ("data", "expert") if axis in mesh.axes)
    group = mesh[axes]
    return {key: x.tensor_split(group.size)[group.rank].to("xla") for key, x in whole.items()}


def sgd(model):
    """Under it, a gradient that is off by any factor shows in the weights."""
    return torch.optim.SGD(model.parameters(), 0.3, momentum=0.5)


def take_steps(model, optimizer, batches, differentiate):
    history = []
    for each in batches:
        history.append(differentiate(each))
        history.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack([x.cpu() for x in history])


def on_one_device(model, batches, optimizer=sgd):
    def differentiate(whole):
        loss = model(**whole).loss
        loss.backward()
        return loss.detach()

    return take_steps(model, optimizer(model), batches, differentiate), model.state_dict()


def on_mesh(model, optimizer, mesh, batches, micro_batches=2):
    def differentiate(whole):
        return instep.forward_backward(model, own_rows(whole, mesh), micro_batches)

    return take_steps(model, optimizer, batches, differentiate)
