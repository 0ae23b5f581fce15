"""Generative models whose residual stream grows too large for fp16, or for its squares."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from .builder import Net
from .case import Case, Feeds, normal
from .layers import CHANNELS, TOKENS, WIDTH, conv, norm_victims, rms_norm, weights

LATENT_SIZE = 4
VOCABULARY = 64
HEADS = 2
HEAD_WIDTH = WIDTH // HEADS


def _silu(net: Net, name: str, x: str) -> str:
    return net.op("Mul", f"{name}/silu", x, net.op("Sigmoid", f"{name}/sigmoid", x))


def _group_norm(net: Net, name: str, x: str) -> str:
    """As torch exports it."""
    grouped = net.op("Reshape", f"{name}/group", x, [0, 2, -1])
    normed = net.op("InstanceNormalization", name, grouped, np.ones(2), np.zeros(2), epsilon=1e-6)
    normed = net.op("Reshape", f"{name}/ungroup", normed, net.op("Shape", f"{name}/shape", x))
    scaled = net.op("Mul", f"{name}/scale", normed, net.rng.uniform(0.8, 1.2, (CHANNELS, 1, 1)))
    return net.op("Add", f"{name}/shift", scaled, net.rng.normal(0, 0.1, (CHANNELS, 1, 1)))


def _resnet(net: Net, name: str, x: str, gain: float) -> str:
    hidden = x
    for step, step_gain in ((1, 1.0), (2, gain)):
        hidden = _silu(net, f"{name}/act{step}", _group_norm(net, f"{name}/norm{step}", hidden))
        hidden = conv(net, f"{name}/conv{step}", hidden, gain=step_gain)
    return net.op("Add", f"{name}/residual", x, hidden)


def vae_decoder() -> Case:
    """Each upsampler of a VAE decoder amplifies its stream, until that passes the limit."""
    net = Net("vae_decoder")
    latent = net.input("input", ["batch", 4, LATENT_SIZE, LATENT_SIZE])
    x = conv(net, "conv_in", latent, 4, gain=10)
    for index, level in enumerate((10, 1000)):
        x = _resnet(net, f"up{index}/resnet", x, level)
        x = net.op("Resize", f"up{index}/resize", x, "", [1.0, 1.0, 2.0, 2.0], mode="nearest")
        x = conv(net, f"up{index}/conv", x, gain=100)
    x = _resnet(net, "last/resnet", x, 3000)
    image = conv(net, "conv_out", _silu(net, "act", _group_norm(net, "norm", x)), CHANNELS, 3)
    net.output("image", image, ["batch", 3, 4 * LATENT_SIZE, 4 * LATENT_SIZE])
    victims = ("last/resnet/norm1", "last/resnet/residual", "norm")
    sample = normal(4, LATENT_SIZE, LATENT_SIZE)
    return Case(net.model(), sample, "fixed", {"up1/conv": "overflow"}, victims)


def _heads(net: Net, name: str, x: str) -> str:
    projected = net.op("MatMul", name, x, weights(net))
    split = net.op("Reshape", f"{name}/split", projected, [0, TOKENS, HEADS, HEAD_WIDTH])
    return net.op("Transpose", f"{name}/heads", split, perm=[0, 2, 1, 3])


def _rotated(net: Net, name: str, x: str) -> str:
    half = HEAD_WIDTH // 2
    angles = np.tile(np.outer(np.arange(TOKENS), 1e4 ** (-np.arange(half) / half)), 2)
    first, second = net.multi_op("Split", f"{name}/halves", x, outputs=2, axis=-1)
    turned = net.op("Concat", f"{name}/turn", net.op("Neg", f"{name}/neg", second), first, axis=-1)
    cosines = net.op("Mul", f"{name}/cos", x, np.cos(angles))
    return net.op("Add", name, cosines, net.op("Mul", f"{name}/sin", turned, np.sin(angles)))


def _causal_attention(net: Net, name: str, x: str, mask: str) -> str:
    query = _rotated(net, f"{name}/query/rotary", _heads(net, f"{name}/query", x))
    key = _rotated(net, f"{name}/key/rotary", _heads(net, f"{name}/key", x))
    key = net.op("Transpose", f"{name}/transpose", key, perm=[0, 1, 3, 2])
    scores = net.op("MatMul", f"{name}/qk", query, key)
    scores = net.op("Mul", f"{name}/scale", scores, HEAD_WIDTH**-0.5)
    shares = net.op("Softmax", f"{name}/softmax", net.op("Add", f"{name}/mask", scores, mask))
    mixed = net.op("MatMul", f"{name}/mix", shares, _heads(net, f"{name}/value", x))
    mixed = net.op("Transpose", f"{name}/tokens", mixed, perm=[0, 2, 1, 3])
    mixed = net.op("Reshape", f"{name}/join", mixed, [0, TOKENS, WIDTH])
    return net.op("MatMul", f"{name}/out", mixed, weights(net))


def _gated_mlp(net: Net, name: str, x: str, outlier: float) -> str:
    gate = net.op("MatMul", f"{name}/gate", x, weights(net, WIDTH, 2 * WIDTH))
    up = net.op("MatMul", f"{name}/up", x, weights(net, WIDTH, 2 * WIDTH))
    hidden = net.op("Mul", f"{name}/product", _silu(net, name, gate), up)
    down = weights(net, 2 * WIDTH, WIDTH, gain=outlier**0.75)
    down[:, 3] *= outlier**0.25
    return net.op("MatMul", f"{name}/down", hidden, down)


def llama_decoder() -> Case:
    """A Llama-style decoder with tied embeddings, whose last MLP overflows the final RMSNorm."""
    net = Net("llama_decoder")
    table = net.constant("embeddings", net.rng.normal(0, 1, (VOCABULARY, WIDTH)))
    mask = net.constant("causal_mask", np.triu(np.full((TOKENS, TOKENS), -3.4e38), 1))
    ids = net.input("input_ids", ["batch", TOKENS], TensorProto.INT64)
    x = net.op("Gather", "embed", table, ids)
    for index, outlier in enumerate((1, 2000)):
        block = f"block{index}"
        normed = rms_norm(net, f"{block}/norm1", x)
        attended = _causal_attention(net, f"{block}/attention", normed, mask)
        x = net.op("Add", f"{block}/residual1", x, attended)
        update = _gated_mlp(net, f"{block}/mlp", rms_norm(net, f"{block}/norm2", x), outlier)
        x = net.op("Add", f"{block}/residual2", x, update)
    tied = net.op("Transpose", "head/transpose", table)
    logits = net.op("MatMul", "head", rms_norm(net, "norm", x), tied)
    net.output("logits", logits, ["batch", TOKENS, VOCABULARY])

    def sample(rng: np.random.Generator, batch: int) -> Feeds:
        return {"input_ids": rng.integers(0, VOCABULARY, (batch, TOKENS))}

    return Case(net.model(), sample, "fixed", {"norm/square": "overflow"}, norm_victims("norm"))


GENERATORS = (vae_decoder, llama_decoder)
