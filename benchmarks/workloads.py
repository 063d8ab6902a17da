"""The models to train, each with its batch. A model returns its loss."""

import torch
from torch import nn

from gpt import GPT, SIZES, random_rows
from stock_models import BUILDERS, Batch, WithLabels


def distilgpt2() -> tuple[nn.Module, Batch]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False
    )
    tokens = torch.randint(model.config.vocab_size, (2, 128))
    return WithLabels(model).train(), (tokens, tokens.clone())


def resnet18() -> tuple[nn.Module, Batch]:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    # PyTorch's faster format on a CPU.
    model = ResNetForImageClassification(config).to(memory_format=torch.channels_last)
    images = torch.randn(4, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    return WithLabels(model), (images, torch.randint(config.num_labels, (4,)))


def build(name: str, replica: int = 0) -> tuple[nn.Module, Batch]:
    """The same weights in every process. A GPT's batch differs between replicas."""
    torch.manual_seed(0)
    if name in SIZES:
        return GPT(SIZES[name]), (random_rows(SIZES[name], replica),)
    return (BUILDERS | {"distilgpt2": distilgpt2, "resnet18": resnet18})[name]()
