"""Whole jobs as people write them. `jobs.py NAME DEVICE` runs one, and prints its figures.

Each builds its model and moves it to the device, and returns the work to be timed. That returns
numbers which must be the same on both devices.
"""

import ctypes
import gc
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt import GPT, Size
from worker import status_bytes

Work = Callable[[], list[float]]
DECODER = Size(width=384, layers=6, heads=6, length=200, batch=8, vocabulary=4096)


def trainer_of(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """Backward, clipping and plain AdamW."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(loss: Tensor) -> Tensor:
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def lengths(steps: int, device: str) -> Work:
    model = GPT(DECODER).to(device)
    step = trainer_of(model)
    sizes = range(40, DECODER.length + 1)
    chosen = random.sample(sizes, steps) if steps < len(sizes) else random.choices(sizes, k=steps)
    batches = [torch.randint(DECODER.vocabulary, (DECODER.batch, n + 1)) for n in chosen]
    return lambda: [step(model(rows.to(device))).item() for rows in batches]


def in_memory(model: Any) -> Any:
    """Eager would otherwise read its weights from the file as it needs them."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def pretrained(name: str, device: str) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return in_memory(model).to(device), AutoTokenizer.from_pretrained(name)


def generate(name: str, settings: dict[str, Any], device: str) -> Work:
    model, tokenizer = pretrained(name, device)
    prompt = tokenizer("The lighthouse keeper opened the door and", return_tensors="pt")

    def work() -> list[float]:
        tokens = model.generate(**prompt.to(device), max_new_tokens=24, **settings)[0].tolist()
        return [len(tokens)] if settings.get("do_sample") else tokens

    return work


def evaluate(device: str) -> Work:
    from transformers import (
        AutoModelForSequenceClassification,
        AutoTokenizer,
        Trainer,
        TrainingArguments,
    )

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = [{**tokenizer(words(random.randint(5, 50))), "label": i % 2} for i in range(160)]
    trainer = Trainer(
        in_memory(AutoModelForSequenceClassification.from_pretrained(name)),
        TrainingArguments(tempfile.gettempdir(), use_cpu=device == "cpu", disable_tqdm=True),
        processing_class=tokenizer,
        compute_metrics=lambda x: {"accuracy": (x.predictions.argmax(-1) == x.label_ids).mean()},
    )
    return lambda: [
        trainer.evaluate(rows)["eval_loss"],
        float(abs(trainer.predict(rows).predictions).sum()),
    ]


def words(count: int) -> str:
    choices = "a the storm keeper light door sea night old bright opened watched fell over".split()  # noqa: SIM905
    return " ".join(random.choices(choices, k=count))


def fine_tune(device: str) -> Work:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    model, tokenizer = pretrained("HuggingFaceTB/SmolLM2-135M", "cpu")
    rows = [{"text": words(random.randint(10, 80))} for _ in range(160)]
    on_cpu = {"use_cpu": True, "ddp_backend": "gloo"} if device == "cpu" else {}
    settings = SFTConfig(
        tempfile.gettempdir(),
        max_steps=20,
        per_device_train_batch_size=4,
        bf16=False,
        save_strategy="no",
        disable_tqdm=True,
        **on_cpu,
    )
    trainer = SFTTrainer(
        model,
        settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=LoraConfig(target_modules="all-linear"),
    )
    return lambda: [trainer.train().training_loss]


def cut_mix(device: str) -> Work:
    layers: list[nn.Module] = []
    for before, after in (3, 32), (32, 64), (64, 128):
        layers += nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()
        layers.append(nn.MaxPool2d(2))
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 16, 10)).to(device)
    step = trainer_of(model)
    batches = [(torch.randn(64, 3, 32, 32), torch.randint(10, (64,))) for _ in range(40)]

    def mixed(images: Tensor, labels: Tensor) -> Tensor:
        top, bottom = sorted(random.sample(range(33), 2))
        left, right = sorted(random.sample(range(33), 2))
        others = torch.randperm(len(images)).to(device)
        images[:, :, top:bottom, left:right] = images[others, :, top:bottom, left:right]
        share = (bottom - top) * (right - left) / 32**2
        logits = model(images)
        losses = F.cross_entropy(logits, labels), F.cross_entropy(logits, labels[others])
        return (1 - share) * losses[0] + share * losses[1]

    return lambda: [step(mixed(x.to(device), y.to(device))).item() for x, y in batches][:5]


def metrics(device: str) -> Work:
    from torchmetrics.classification import BinaryAUROC

    model = nn.Sequential(
        nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1)
    ).to(device)
    step, area = trainer_of(model), BinaryAUROC().to(device)
    batches = [(torch.randn(256, 256), torch.randint(2, (256,))) for _ in range(100)]

    def work() -> list[float]:
        areas = []
        for count, (x, y) in enumerate(batches, 1):
            logits, y = model(x.to(device)).squeeze(1), y.to(device)
            step(F.binary_cross_entropy_with_logits(logits, y.float()))
            area.update(logits.detach(), y)
            if count % 10 == 0:
                areas.append(area.compute().item())
        return areas[:2]

    return work


def recurrence(device: str) -> Work:
    model = nn.LSTM(128, 256, num_layers=2, batch_first=True).to(device)
    step, x = trainer_of(model), torch.randn(16, 48, 128)
    return lambda: [step(model(x.to(device))[0].square().mean()).item() for _ in range(3)]


def depth(layers: int, device: str) -> Work:
    size = Size(width=128, layers=layers, heads=4, length=64, batch=4, vocabulary=256)
    model = GPT(size).to(device)
    step, rows = trainer_of(model), torch.randint(size.vocabulary, (size.batch, size.length + 1))
    return lambda: [step(model(rows.to(device))).item() for _ in range(3)]


def small_tensors(device: str) -> Work:
    shapes = [(32, 32), (32,), (32, 8), (8, 32)] * 125
    model = nn.ParameterList(torch.randn(shape) for shape in shapes).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> float:
        for parameter in model:
            parameter.grad = torch.randn(parameter.shape).to(device)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return norm.item()

    return lambda: [step() for _ in range(3)]


SAMPLING = {"do_sample": True, "top_p": 0.9, "temperature": 0.8, "min_new_tokens": 24}
PENALTIES = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2}
JOBS: dict[str, Callable[[str], Work]] = {
    "20 lengths": partial(lengths, 20),
    "200 lengths": partial(lengths, 200),
    "SFTTrainer": fine_tune,
    "generate": partial(generate, "distilbert/distilgpt2", {}),
    "generate, sampling": partial(generate, "distilbert/distilgpt2", SAMPLING),
    "generate, penalties": partial(generate, "distilbert/distilgpt2", PENALTIES),
    "generate, beams": partial(generate, "distilbert/distilgpt2", {"num_beams": 4}),
    "generate, SmolLM2": partial(generate, "HuggingFaceTB/SmolLM2-135M", {}),
    "evaluate and predict": evaluate,
    "CutMix": cut_mix,
    "torchmetrics": metrics,
    "LSTM": recurrence,
    "6 blocks": partial(depth, 6),
    "48 blocks": partial(depth, 48),
    "500 tensors": small_tensors,
}


def forget_peak_memory() -> None:
    """Loading holds a model twice for a moment."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def main(name: str, device: str) -> None:
    if device == "xla":
        import instep
        from instep._base.native import core

        core.set_cpu_kernels("WITHOUT_KERNELS" not in os.environ)
    random.seed(0)
    torch.manual_seed(0)
    work = JOBS[name](device)
    forget_peak_memory()
    start = time.perf_counter()
    figures: dict[str, Any] = {"results": work()}
    if device == "xla":
        instep.sync(wait=True)
        figures |= instep.metrics()
    figures |= {"seconds": time.perf_counter() - start, "peak_bytes": status_bytes("VmHWM")}
    if os.environ.get("RANK", "0") == "0":
        print("\n" + json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
