"""The same models in JAX: `jax_worker.py MODEL ARRAYS.npz`, with PyTorch's weights and batch."""

import itertools
import sys
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from settings import BETAS, DECAY, EPSILON, RATE
from worker import serve

Weights = dict[str, Array]


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def norm(w: Weights, name: str, x: Array, axes: tuple[int, ...] = (-1,)) -> Array:
    centered = x - x.mean(axes, keepdims=True)
    scale = jax.lax.rsqrt(jnp.square(centered).mean(axes, keepdims=True) + 1e-5)
    return centered * scale * w[f"{name}.weight"] + w[f"{name}.bias"]


def linear(w: Weights, name: str, x: Array) -> Array:
    return x @ w[f"{name}.weight"] + w[f"{name}.bias"]


def blocks(w: Weights, x: Array, prefix: str, parts: str, heads: int, uses_tanh: bool) -> Array:
    shape = x.shape
    x = x.reshape(-1, shape[-1])
    for layer in itertools.count():
        norm1, qkv, out, norm2, up, down = (f"{prefix}.{layer}.{part}" for part in parts.split())
        if f"{qkv}.weight" not in w:
            break
        each = linear(w, qkv, norm(w, norm1, x)).reshape(*shape[:2], 3, heads, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(each, axis=2), is_causal=True)
        x = x + linear(w, out, mixed.reshape(x.shape))
        x = x + linear(w, down, jax.nn.gelu(linear(w, up, norm(w, norm2, x)), uses_tanh))
    return x


def gpt(w: Weights, rows: Array, heads: int) -> Array:
    x = w["tokens.weight"][rows[:, :-1]] + w["positions.weight"]
    x = blocks(w, x, "blocks", "attention_norm qkv out mlp_norm up down", heads, uses_tanh=False)
    return cross_entropy(norm(w, "norm", x) @ w["head.weight"], rows[:, 1:].ravel())


def distilgpt2(w: Weights, tokens: Array, labels: Array, heads: int) -> Array:
    table = w["transformer.wte.weight"]
    x = table[tokens] + w["transformer.wpe.weight"][: tokens.shape[1]]
    parts = "ln_1 attn.c_attn attn.c_proj ln_2 mlp.c_fc mlp.c_proj"
    x = blocks(w, x, "transformer.h", parts, heads, uses_tanh=True).reshape(x.shape)
    x = norm(w, "transformer.ln_f", x[:, :-1].reshape(-1, x.shape[-1]))
    return cross_entropy(x @ table.T, labels[:, 1:].ravel())


def resnet18(w: Weights, images: Array, labels: Array) -> Array:
    def convolve(name: str, x: Array, stride: int) -> Array:
        kernel = w[f"resnet.{name}.convolution.weight"]
        padding = [(kernel.shape[0] // 2,) * 2] * 2
        x = jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return norm(w, f"resnet.{name}.normalization", x, (0, 1, 2))

    x = jax.nn.relu(convolve("embedder.embedder", images.transpose(0, 2, 3, 1), 2))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for stage, layer in itertools.product(range(4), range(2)):
        name = f"encoder.stages.{stage}.layers.{layer}"
        stride = 2 if stage > 0 and layer == 0 else 1
        y = convolve(f"{name}.layer.1", jax.nn.relu(convolve(f"{name}.layer.0", x, stride)), 1)
        x = jax.nn.relu(y + (convolve(f"{name}.shortcut", x, stride) if stride > 1 else x))
    return cross_entropy(linear(w, "classifier.1", x.mean((1, 2))), labels)


def adamw(loss_of: Callable[..., Array], state: tuple, *batch: Array) -> tuple[tuple, Array]:
    count, weights, means, squares = state
    loss, grads = jax.value_and_grad(loss_of)(weights, *batch)
    count, (beta1, beta2) = count + 1, BETAS
    means = jax.tree.map(lambda m, g: m + (1 - beta1) * (g - m), means, grads)
    squares = jax.tree.map(lambda v, g: beta2 * v + (1 - beta2) * g * g, squares, grads)

    def update(weight: Array, mean: Array, square: Array) -> Array:
        spread = jnp.sqrt(square) * jax.lax.rsqrt(1 - beta2**count) + EPSILON
        return weight * (1 - RATE * DECAY) - RATE / (1 - beta1**count) * mean / spread

    return (count, jax.tree.map(update, weights, means, squares), means, squares), loss


def main(model: str, path: str) -> None:
    with np.load(path) as arrays:
        batch = [arrays[name] for name in arrays if name.startswith("arr_")]
        options = {"heads": int(arrays["heads"])} if "heads" in arrays else {}
        weights = {name: jnp.array(arrays[name]) for name in arrays if "." in name}
    loss_of = partial({"distilgpt2": distilgpt2, "resnet18": resnet18}.get(model, gpt), **options)
    train = jax.jit(partial(adamw, loss_of), donate_argnums=0)
    state = (jnp.zeros(()), weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)))

    def step() -> Array:
        nonlocal state
        state, loss = train(state, *batch)
        return loss

    serve(step, lambda: jax.block_until_ready(state))


if __name__ == "__main__":
    main(*sys.argv[1:])
