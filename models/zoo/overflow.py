"""Values that pass 65504, or come close."""

from __future__ import annotations

import numpy as np

from .builder import Net
from .case import Case, normal, uniform
from .layers import (
    CHANNELS,
    CLASSES,
    TOKENS,
    WIDTH,
    attend,
    attention_scores,
    conv,
    fused_layer_norm,
    image_stem,
    layer_norm,
    linear,
    map_head,
    mlp,
    norm_victims,
    rms_norm,
    sample_tokens,
    softplus,
    standardize,
    token_head,
    token_stem,
)


def example() -> Case:
    """One loud MLP in a three-block transformer overflows the squares of the norm after it."""
    net = Net("example")
    x = token_stem(net)
    for index, gain in enumerate((1, 900, 1)):
        block = f"block{index}"
        scores = attention_scores(net, f"{block}/attention", x)
        x = layer_norm(net, f"{block}/norm1", attend(net, f"{block}/attention", scores, x))
        x = net.op("Add", f"{block}/residual", x, mlp(net, f"{block}/mlp", x, gain=gain))
        x = layer_norm(net, f"{block}/norm2", x)
    token_head(net, x)
    return Case(
        net.model(),
        uniform(TOKENS, WIDTH),
        "fixed",
        {"block1/norm2/square": "overflow"},
        norm_victims("block1/norm2"),
    )


def layer_norm_overflow() -> Case:
    """The squares in a spelled-out LayerNorm overflow, and it silently returns its bias."""
    net = Net("layer_norm_overflow")
    token_head(net, layer_norm(net, "norm", mlp(net, "mlp", token_stem(net), gain=1000)))
    return Case(
        net.model(), sample_tokens, "fixed", {"norm/square": "overflow"}, norm_victims("norm")
    )


def rms_norm_overflow() -> Case:
    """One outlier channel overflows the squares in an RMSNorm, although their mean would fit."""
    net = Net("rms_norm_overflow")
    x = mlp(net, "mlp", token_stem(net), gain=60, bias=450 * np.eye(WIDTH)[3])
    token_head(net, rms_norm(net, "norm", x))
    return Case(
        net.model(), sample_tokens, "fixed", {"norm/square": "overflow"}, norm_victims("norm")
    )


def group_norm_overflow() -> Case:
    """The squares in a spelled-out GroupNorm overflow, and whole groups turn to zeros."""
    net = Net("group_norm_overflow")
    x = conv(net, "conv", image_stem(net, 8), gain=400)
    grouped = net.op("Reshape", "norm/group", x, [0, 2, CHANNELS // 2 * 8 * 8])
    x = net.op("Reshape", "norm/ungroup", standardize(net, "norm", grouped), [0, CHANNELS, 8, 8])
    x = net.op("Mul", "norm/scale", x, net.rng.uniform(0.8, 1.2, (CHANNELS, 1, 1)))
    map_head(net, x, 8)
    return Case(
        net.model(), normal(3, 8, 8), "fixed", {"norm/square": "overflow"}, norm_victims("norm")
    )


def l2_norm_overflow() -> Case:
    """The squares in an L2 norm overflow, and the embedding comes out as zeros."""
    net = Net("l2_norm_overflow")
    x = mlp(net, "mlp", token_stem(net), gain=800)
    total = net.op("ReduceSum", "norm/sum", net.op("Mul", "norm/square", x, x), [-1])
    length = net.op("Max", "norm/epsilon", net.op("Sqrt", "norm/sqrt", total), 1e-4)
    net.output("embedding", net.op("Div", "norm/divide", x, length), ["batch", TOKENS, WIDTH])
    victims = ("norm/sum", "norm/sqrt", "norm/epsilon", "norm/divide")
    return Case(net.model(), sample_tokens, "fixed", {"norm/square": "overflow"}, victims)


def residual_stream() -> Case:
    """Every branch fits in fp16, but the residual stream that adds them up outgrows it."""
    net = Net("residual_stream")
    x = token_stem(net)
    # Two parallel branches let the stream jump from ample headroom to overflow in one node.
    for index, outlier in enumerate((4000, 9000, 26000, 20000)):
        block = f"block{index}"
        normed = fused_layer_norm(net, f"{block}/norm", x)
        branches = [
            mlp(net, f"{block}/{side}", normed, gain=600, bias=outlier * np.eye(WIDTH)[3])
            for side in ("left", "right")
        ]
        x = net.op("Sum", f"{block}/residual", x, *branches)
    token_head(net, fused_layer_norm(net, "final_norm", x))
    victims = ("block3/norm", "block3/residual", "final_norm")
    return Case(net.model(), sample_tokens, "fixed", {"block2/residual": "overflow"}, victims)


def attention_overflow() -> Case:
    """Queries times keys overflows before the scale that would bring it back in range."""
    net = Net("attention_overflow")
    x = token_stem(net)
    scores = attention_scores(net, "attention", x, gain=250, divisor=30000.0)
    token_head(net, attend(net, "attention", scores, x))
    victims = ("attention/scale", "attention/softmax")
    return Case(net.model(), sample_tokens, "fixed", {"attention/qk": "overflow"}, victims)


def softplus_overflow() -> Case:
    """Exp in a spelled-out softplus overflows for activations above 11."""
    net = Net("softplus_overflow")
    token_head(net, softplus(net, "softplus", linear(net, "hidden", token_stem(net), gain=14)))
    victims = ("softplus/add_one", "softplus/log")
    return Case(net.model(), sample_tokens, "fixed", {"softplus/exp": "overflow"}, victims)


def box_decoding() -> Case:
    """Exp overflows on the log-sizes that a detector predicts for an anchor it never trained."""
    net = Net("box_decoding")
    x = mlp(net, "mlp", token_stem(net))
    centers = net.op("Sigmoid", "decode/centers", linear(net, "center_head", x, WIDTH, 6))
    log_sizes = linear(net, "size_head", x, WIDTH, 6, gain=0.5, bias=[0, 0, 1, 1, 13, 13])
    growth = net.op("Exp", "decode/exp", log_sizes)
    sizes = net.op("Mul", "decode/anchors", growth, [0.1, 0.2, 0.05, 0.05, 0.002, 0.001])
    net.output("boxes", net.op("Concat", "boxes", centers, sizes, axis=2), ["batch", TOKENS, 12])
    return Case(
        net.model(), sample_tokens, "fixed", {"decode/exp": "overflow"}, ("decode/anchors",)
    )


def _pooled_by_sum(name: str, level: float) -> Net:
    net = Net(name)
    x = conv(net, "conv", image_stem(net, 64), gain=0.03 * level, bias=level)
    total = net.op("ReduceSum", "pool/sum", x, [2, 3], keepdims=0)
    mean = net.op("Div", "pool/divide", total, 64.0 * 64.0)
    net.output("logits", linear(net, "head", mean, CHANNELS, CLASSES), ["batch", CLASSES])
    return net


def long_sum() -> Case:
    """Average pooling written as a sum of 4096 modest values overflows before its division."""
    model = _pooled_by_sum("long_sum", level=40).model()
    return Case(model, uniform(3, 64, 64), "fixed", {"pool/sum": "overflow"}, ("pool/divide",))


def low_headroom() -> Case:
    """A sum reaches three quarters of fp16's limit: these samples pass, and others might not."""
    model = _pooled_by_sum("low_headroom", level=11.5).model()
    return Case(model, uniform(3, 64, 64), "fixed", {"pool/sum": "low_headroom"}, ("pool/divide",))


def cumsum_overflow() -> Case:
    """The running total behind a causal mean overflows halfway through the sequence."""
    net = Net("cumsum_overflow")
    steps = 512
    x = linear(net, "energy", token_stem(net, steps), gain=40, bias=250)
    total = net.op("CumSum", "running/total", x, 1)
    mean = net.op("Div", "running/mean", total, np.arange(1.0, steps + 1)[:, None])
    token_head(net, net.op("Div", "running/normalize", x, mean), tokens=steps)
    victims = ("running/mean", "running/normalize")
    return Case(net.model(), normal(steps, WIDTH), "fixed", {"running/total": "overflow"}, victims)


GENERATORS = (
    example,
    layer_norm_overflow,
    rms_norm_overflow,
    group_norm_overflow,
    l2_norm_overflow,
    residual_stream,
    attention_overflow,
    softplus_overflow,
    box_decoding,
    long_sum,
    low_headroom,
    cumsum_overflow,
)
