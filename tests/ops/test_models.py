"""Ordinary models train as in eager mode, with no fallback and no compilation once they settle."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import instep
from support import counting


def tokens(length=12):
    ids = torch.randint(1000, 2000, (2, length))
    mask = (torch.arange(length) < torch.tensor([[length], [length - 3]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images(size):
    return {"pixel_values": torch.randn(2, 3, size, size), "labels": torch.randint(1000, (2,))}


def bert():
    name, options = "google-bert/bert-base-uncased", {"num_hidden_layers": 2}
    options |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertForMaskedLM.from_pretrained(name, **options), tokens


def t5():
    options = {"num_layers": 2, "num_decoder_layers": 2, "dropout_rate": 0.0}
    model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small", **options)
    return model, tokens


def llama():
    config = transformers.LlamaConfig(
        vocab_size=2000, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config), tokens


def vit():
    name = "google/vit-base-patch16-224"
    model = transformers.ViTForImageClassification.from_pretrained(name, num_hidden_layers=2)
    return model, lambda: images(224)


def resnet():
    name = "microsoft/resnet-50"
    model = transformers.ResNetForImageClassification.from_pretrained(name, depths=[1, 2, 1, 1])
    return model, lambda: images(64)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2000, 16)
        self.lstm = nn.LSTM(16, 24, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(48, 2000)

    def forward(self, input_ids, attention_mask, labels):
        states, _ = self.lstm(self.embedding(input_ids) * attention_mask[..., None])
        return {"loss": F.cross_entropy(self.head(states).transpose(1, 2), labels)}


def lstm():
    return Tagger(), lambda: tokens(5)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.middle = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(8, 16, 3, padding=1, padding_mode="reflect"),
            nn.GroupNorm(4, 16), nn.SiLU(),
        )  # fmt: skip
        self.bottom = nn.Sequential(
            nn.AvgPool2d(2), nn.Conv2d(16, 16, 3, padding=1), nn.InstanceNorm2d(16), nn.ELU(),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        )  # fmt: skip
        self.up = nn.Sequential(nn.ConvTranspose2d(32, 8, 2, stride=2), nn.LeakyReLU())
        self.head = nn.Conv2d(16, 5, 1)

    def forward(self, image, labels):
        top = self.top(image)
        middle = self.middle(top)
        up = self.up(torch.cat([middle, self.bottom(middle)], 1))
        return {"loss": F.cross_entropy(self.head(torch.cat([top, up], 1)), labels)}


def unet():
    return UNet(), lambda: {
        "image": torch.randn(2, 3, 16, 16),
        "labels": torch.randint(5, (2, 16, 16)),
    }


def step(model, optimizer, batch):
    device = next(model.parameters()).device
    optimizer.zero_grad()
    loss = model(**{name: x.to(device) for name, x in batch.items()})["loss"]
    loss.backward()
    optimizer.step()
    return loss.item()


def assert_gradients_match(model, eager):
    # A bias before a norm or a softmax has a gradient of zero, and so nothing but rounding.
    noise = 1e-6 * torch.nn.utils.get_total_norm([p.grad for p in eager.parameters()])
    for (name, actual), expected in zip(model.named_parameters(), eager.parameters(), strict=True):
        error = (actual.grad.cpu() - expected.grad).norm()
        assert error <= 1e-4 * expected.grad.norm() + noise, name


@pytest.mark.parametrize("build", [bert, t5, llama, vit, resnet, lstm, unet])
@pytest.mark.usefixtures("either_way")
def test_a_model_matches_eager_and_settles(build):
    eager, draw = build()
    model = copy.deepcopy(eager.train()).to("xla")
    optimizers = [torch.optim.SGD(each.parameters(), lr=1e-4) for each in (model, eager)]
    for index in range(3):
        batch = draw()
        with counting() as counts:
            loss = step(model, optimizers[0], batch)
        assert loss == pytest.approx(step(eager, optimizers[1], batch), rel=1e-4)
        assert counts["fallbacks"] == {}
        if index == 0:
            assert_gradients_match(model, eager)
    assert (counts["compilations"], counts["executions"]) == (0, 1)
    buffers = [[buffer.cpu() for buffer in each.buffers()] for each in (model, eager)]
    torch.testing.assert_close(*buffers, rtol=1e-4, atol=1e-4)


def test_generate_gives_eagers_tokens():
    eager = llama()[0].eval()
    model = copy.deepcopy(eager).to("xla")
    prompt = torch.randint(2000, (2, 5))

    def generate(count, **options):
        options |= {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
        actual = model.generate(prompt.to(instep.device()), **options)
        assert torch.equal(actual.cpu(), eager.generate(prompt, **options))

    generate(3)
    with counting() as counts:
        generate(24, cache_implementation="static")
    assert counts["compilations"] <= 8
    assert counts["fallbacks"] == {}
