"""What spmd_api.py shares with its tests, which must not import torch_xla."""

import torch

# On a mesh of 2 by 2, with the axes x and y.
SPECS = [
    ((0, 1), "{devices=[2,2]0,1,2,3}"),
    (["y", "x"], "{devices=[2,2]0,2,1,3}"),
    ((("x", "y"), None), "{devices=[4,1]0,1,2,3}"),
    ((None, [1, "x"]), "{devices=[1,4]0,2,1,3}"),
    ((None, "y"), "{devices=[1,2,2]0,2,1,3 last_tile_dim_replicate}"),
    ((None, ()), "{replicated}"),
]


def counted(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).reshape(shape)


def trainer(place, **options):
    """The last batch of its evaluation does not divide among four devices."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2, "vocab_size": 30, "initializer_range": 0.2}
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    rows = [{"input_ids": x, "labels": x} for x in torch.randint(30, (32, 8))]
    arguments = transformers.TrainingArguments(
        str(place),
        per_device_train_batch_size=4,
        per_device_eval_batch_size=6,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        adam_epsilon=1e-3,
        max_grad_norm=0.5,
        num_train_epochs=1,
        logging_steps=2,
        save_steps=2,
        disable_tqdm=True,
        **options,
    )
    model = transformers.LlamaForCausalLM(config)
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:6])
