"""Models as their libraries ship them, with dropout left on, at sizes that a laptop trains."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = tuple[Tensor, ...]
Workload = tuple[nn.Module, Batch]


class WithLabels(nn.Module):
    """A Transformers model, which gets its inputs, its labels and perhaps a mask."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        masks = {} if mask is None else {"attention_mask": mask}
        return self.model(inputs, labels=labels, **masks).loss


def from_config(task: str, kind: str, **sizes: Any) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    return WithLabels(getattr(transformers, f"AutoModelFor{task}").from_config(config)).train()


def decoder(kind: str, batch: int, length: int, **sizes: Any) -> Workload:
    shared = {"num_hidden_layers": 4, "vocab_size": 8000, "use_cache": False}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2}
    model = from_config("CausalLM", kind, **shared | heads | sizes)
    tokens = torch.randint(model.model.config.vocab_size, (batch, length))
    return model, (tokens, tokens.clone())


def padded_rows(count: int, length: int, words: int) -> tuple[Tensor, Tensor]:
    """Each is at least half full, and the first is full."""
    lengths = torch.linspace(length, length // 2, count).long()
    mask = torch.arange(length) < lengths[:, None]
    return torch.randint(1, words, (count, length)) * mask, mask.long()


def bert() -> Workload:
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    model = from_config("SequenceClassification", "bert", num_hidden_layers=4, **sizes)
    tokens, mask = padded_rows(16, 128, model.model.config.vocab_size)
    return model, (tokens, torch.randint(2, (16,)), mask)


def t5() -> Workload:
    sizes = {"d_model": 256, "d_ff": 1024, "num_heads": 4, "num_layers": 4, "vocab_size": 8000}
    model = from_config("Seq2SeqLM", "t5", decoder_start_token_id=0, use_cache=False, **sizes)
    tokens, mask = padded_rows(8, 128, sizes["vocab_size"])
    labels, is_label = padded_rows(8, 64, sizes["vocab_size"])
    return model, (tokens, labels.masked_fill(is_label == 0, -100), mask)


def classifier(kind: str, **sizes: Any) -> Workload:
    model = from_config("ImageClassification", kind, num_labels=1000, **sizes)
    return model, (torch.randn(8, 3, 224, 224), torch.randint(1000, (8,)))


class WordModel(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, dropout=0.2, batch_first=True)
        self.head = nn.Linear(width, words)

    def forward(self, rows: Tensor) -> Tensor:
        logits = self.head(self.lstm(self.embedding(rows[:, :-1]))[0])
        return F.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


class Denoiser(nn.Module):
    def __init__(self) -> None:
        from diffusers import UNet2DModel

        super().__init__()
        self.unet = UNet2DModel(
            sample_size=32,
            layers_per_block=1,
            block_out_channels=(64, 128, 128),
            down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        )

    def forward(self, images: Tensor, times: Tensor, noise: Tensor) -> Tensor:
        return F.mse_loss(self.unet(images + noise, times).sample, noise)


def unet() -> Workload:
    images, noise = torch.randn(2, 8, 3, 32, 32)
    return Denoiser(), (images, torch.randint(1000, (8,)), noise.clone())


_SMALL = {"hidden_size": 256, "head_dim": 32}
BUILDERS: dict[str, Callable[[], Workload]] = {
    "llama": partial(decoder, "llama", 4, 256, hidden_size=512, intermediate_size=1376),
    "qwen3-2048": partial(
        decoder, "qwen3", 1, 2048, hidden_size=256, head_dim=64, intermediate_size=768
    ),
    "mixtral": partial(decoder, "mixtral", 4, 256, intermediate_size=896, **_SMALL),
    "qwen3-moe": partial(
        decoder,
        "qwen3_moe",
        4,
        256,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=128,
        **_SMALL,
    ),
    "bert": bert,
    "t5": t5,
    "vit": partial(
        classifier, "vit", hidden_size=192, num_attention_heads=3, intermediate_size=768
    ),
    "mobilenet-v2": partial(classifier, "mobilenet_v2"),
    "unet": unet,
    "lstm": lambda: (WordModel(2000, 256), (torch.randint(2000, (32, 65)),)),
    "150k-words": partial(
        decoder, "qwen3", 1, 1024, vocab_size=151_936, intermediate_size=768, **_SMALL
    ),
}
