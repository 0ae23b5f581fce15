"""Faults between the layers that TensorRT's parser makes of one operator. No tensor shows them."""

from __future__ import annotations

import numpy as np

from .builder import Net
from .case import Case, normal, uniform
from .layers import (
    CHANNELS,
    TOKENS,
    WIDTH,
    conv,
    image_stem,
    linear,
    sample_tokens,
    token_head,
    token_stem,
)


def long_vectors() -> Case:
    """ReduceL2, as `F.normalize` exports, sums squares in fp16, so a length past 256 overflows."""
    net = Net("long_vectors")
    x = linear(net, "project", token_stem(net), gain=300)
    length = net.op("Clip", "norm/epsilon", net.op("ReduceL2", "norm/length", x, axes=[-1]), 1e-12)
    net.output("embedding", net.op("Div", "norm/divide", x, length), ["batch", TOKENS, WIDTH])
    return Case(net.model(), sample_tokens, "fixed", {"norm/length": "overflow"}, ("norm/divide",))


def short_vectors() -> Case:
    """The squares inside LpNormalization vanish, although its input is well within range."""
    net = Net("short_vectors")
    x = net.op("Mul", "quiet", token_stem(net), 3e-4)
    token_head(net, net.op("LpNormalization", "norm", x))
    return Case(net.model(), sample_tokens, "fixed", {"norm": "underflow"})


def log_sum_exp() -> Case:
    """ReduceLogSumExp takes Exp with no maximum subtracted, which overflows from 11.1 on."""
    net = Net("log_sum_exp")
    logits = linear(net, "logits", token_stem(net), gain=20)
    energy = net.op("ReduceLogSumExp", "energy", logits, axes=[-1], keepdims=0)
    net.output("score", net.op("Neg", "negate", energy), ["batch", TOKENS])
    return Case(net.model(), sample_tokens, "fixed", {"energy": "overflow"}, ("negate",))


def running_total() -> Case:
    """CumSum's total stalls at 2048, at an opset in which ONNX has no fp16 CumSum at all."""
    net = Net("running_total")
    durations = net.op("Sigmoid", "durations", net.input("input", ["batch", 6000]))
    net.output("ends", net.op("CumSum", "total", durations, 1), ["batch", 6000])
    return Case(net.model(opset=13), normal(6000), "fixed", {"total": "lost_digits"})


def low_headroom_in_a_pool() -> Case:
    """The mean of a large map is small, but nothing promises that its total is kept in fp32."""
    net = Net("low_headroom_in_a_pool")
    x = net.op("Abs", "magnitude", conv(net, "conv", image_stem(net, 48), gain=200))
    net.output("features", net.op("GlobalAveragePool", "pool", x), ["batch", CHANNELS, 1, 1])
    return Case(net.model(), uniform(3, 48, 48), "fixed", {"pool": "low_headroom"})


def healthy_mish() -> Case:
    """Softplus's Exp may overflow here, but the Tanh after it gives 1 either way."""
    net = Net("healthy_mish")
    x = net.op("Add", "lift", linear(net, "up", token_stem(net), gain=4), np.linspace(0, 30, WIDTH))
    gate = net.op("Tanh", "mish/tanh", net.op("Softplus", "mish/softplus", x))
    token_head(net, net.op("Mul", "mish/gate", x, gate))
    return Case(net.model(), sample_tokens, "clean")


GENERATORS = (
    long_vectors,
    short_vectors,
    log_sum_exp,
    running_total,
    low_headroom_in_a_pool,
    healthy_mish,
)
