"""A Llama and a ResNet, and the ways in which SPMD scripts shard them."""

import llama
import torch
import transformers

STEPS = 4
LAYOUTS = "data", "fsdp", "two axes"


def resnet():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        layer_type="basic", embedding_size=8, hidden_sizes=[8, 12], depths=[1, 1], num_labels=5
    )
    return transformers.ResNetForImageClassification(config)


def images(step):
    generator = torch.Generator().manual_seed(step)
    pixels = torch.randn(8, 3, 32, 32, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(5, (8,), generator=generator)}


def texts(step):
    """The first is padded."""
    ids, mask = llama.tokens(step), torch.ones(8, 6, dtype=torch.long)
    mask[0, 4:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


MODELS = {
    "llama": (llama.llama, texts, llama.optimizer_of),
    "resnet": (resnet, images, lambda model: torch.optim.SGD(model.parameters(), 0.01, 0.9)),
}


def spec_of(layout, name, rank):
    """On a mesh with the axes "data" and "model". Many sizes do not divide."""
    if layout == "fsdp":
        first = ["data"]
    elif layout == "data" or rank == 1:
        first = []
    elif any(word in name for word in ("o_proj", "down_proj", "layer.1.conv")):
        first = ["data", "model"]
    else:
        first = ["model", "data"]
    return (*first, *[None] * (rank - len(first)))


def sharder(layout):
    """Returns functions that shard a model's weights, and a batch."""
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr

    count = xr.global_runtime_device_count()
    shape = (count // 2, 2) if layout == "two axes" else (count, 1)
    mesh = xs.Mesh(range(count), shape, ("data", "model"))

    def shard_weights(model):
        for name, weight in model.to("xla").named_parameters():
            xs.mark_sharding(weight, mesh, spec_of(layout, name, weight.dim()))
        return model

    def shard_batch(batch):
        batch = {key: x.to("xla") for key, x in batch.items()}
        for x in batch.values():
            xs.mark_sharding(x, mesh, ("data", *[None] * (x.dim() - 1)))
        return batch

    return shard_weights, shard_batch


def steps(kind, layout=None, dtype=torch.float32):
    """Yields the model, the optimizer and the loss. Without a layout, it is eager's run."""
    build, batch_of, optimizer_of = MODELS[kind]
    shard_weights, shard_batch = sharder(layout) if layout else (lambda x: x, lambda x: x)
    model = shard_weights(build().to(dtype))
    optimizer = optimizer_of(model)
    for step in range(STEPS):
        batch = {k: x.to(dtype) if x.is_floating_point() else x for k, x in batch_of(step).items()}
        loss = model(**shard_batch(batch)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        yield model, optimizer, loss.detach()
