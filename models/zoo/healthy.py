"""Controls that work in plain fp16, most with a feature that could raise a false alarm."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from .builder import Net
from .case import Case, Feeds, normal, uniform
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
    mlp,
    sample_tokens,
    take_rows,
    token_head,
    token_stem,
    weights,
)


def healthy_mlp() -> Case:
    """A plain multilayer perceptron."""
    net = Net("healthy_mlp")
    x = mlp(net, "mlp1", mlp(net, "mlp0", net.input("input", ["batch", WIDTH])))
    net.output("logits", linear(net, "head", x, WIDTH, CLASSES), ["batch", CLASSES])
    return Case(net.model(), normal(WIDTH), "clean")


def healthy_cnn() -> Case:
    """A residual CNN with BatchNorm, pooling and a Resize whose scales must stay fp32."""
    net = Net("healthy_cnn")
    x = image_stem(net, 16)
    pooled = net.op("MaxPool", "pool", x, kernel_shape=[2, 2], strides=[2, 2])
    scale, variance = net.rng.uniform(0.5, 1.5, (2, CHANNELS))
    shift, mean = net.rng.normal(0, 0.1, (2, CHANNELS))
    branch = conv(net, "conv", pooled)
    branch = net.op("BatchNormalization", "norm", branch, scale, shift, mean, variance)
    branch = net.op("Resize", "upsample", branch, "", [1.0, 1.0, 2.0, 2.0], mode="nearest")
    x = net.op("Relu", "relu", net.op("Add", "residual", x, branch))
    x = net.op("Flatten", "flatten", net.op("GlobalAveragePool", "average", x))
    logits = net.op("Gemm", "head", x, weights(net, CHANNELS, CLASSES), np.zeros(CLASSES))
    net.output("logits", logits, ["batch", CLASSES])
    return Case(net.model(), uniform(3, 16, 16), "clean")


def healthy_transformer() -> Case:
    """A transformer block whose padding mask of -3.4e38 is absorbed by Softmax."""
    net = Net("healthy_transformer")
    vocabulary = 50
    input_ids = net.input("input_ids", ["batch", TOKENS], TensorProto.INT64)
    mask = net.input("attention_mask", ["batch", TOKENS], TensorProto.INT64)
    x = net.op("Gather", "embed", net.rng.normal(size=(vocabulary, WIDTH)), input_ids)
    keys = net.op("Unsqueeze", "mask/keys", mask, [1])
    real = net.op("Cast", "mask/cast", keys, to=TensorProto.FLOAT)
    padding = net.op("Sub", "mask/invert", 1.0, real)
    penalty = net.op("Mul", "mask/penalty", padding, np.finfo(np.float32).min)
    scores = net.op("Add", "attention/mask", attention_scores(net, "attention", x), penalty)
    x = layer_norm(net, "norm1", attend(net, "attention", scores, x))
    x = fused_layer_norm(net, "norm2", net.op("Add", "residual", x, mlp(net, "mlp", x)))
    token_head(net, x)

    def sample(rng: np.random.Generator, batch: int) -> Feeds:
        is_real = np.arange(TOKENS) < rng.integers(2, TOKENS, (batch, 1))
        return {
            "input_ids": rng.integers(1, vocabulary, (batch, TOKENS)) * is_real,
            "attention_mask": is_real.astype(np.int64),
        }

    return Case(net.model(), sample, "clean")


def healthy_lstm() -> Case:
    """An LSTM, inside which the batch is not the first axis."""
    net = Net("healthy_lstm")
    x = net.op("Transpose", "time_first", token_stem(net), perm=[1, 0, 2])
    forward, recurrent = (weights(net, WIDTH, 4 * WIDTH).T[None] for _ in range(2))
    bias = net.rng.normal(0, 0.1, (1, 8 * WIDTH))
    x = net.op("LSTM", "lstm", x, forward, recurrent, bias, hidden_size=WIDTH)
    x = net.op("Transpose", "batch_first", net.op("Squeeze", "squeeze", x, [1]), perm=[1, 0, 2])
    token_head(net, x)
    return Case(net.model(), sample_tokens, "clean")


def healthy_detector() -> Case:
    """A detector with TopK and NMS in the graph, whose near-ties reorder in fp16."""
    net = Net("healthy_detector")
    grid, kept = 8, 20
    x = conv(net, "head/conv", image_stem(net, 2 * grid), CHANNELS, 5, stride=2, gain=2)
    x = net.op("Reshape", "head/cells", net.op("Sigmoid", "head/sigmoid", x), [0, 5, grid * grid])
    x = net.op("Transpose", "head/transpose", x, perm=[0, 2, 1])
    shifts, extents, scores = net.multi_op("Split", "head/split", x, [2, 2, 1], outputs=3, axis=2)

    cells = net.op("Add", "decode/cells", shifts, np.indices((grid, grid), float).reshape(2, -1).T)
    centers = net.op("Mul", "decode/centers", cells, 640 / grid)
    half_sizes = net.op("Mul", "decode/half_sizes", extents, 200.0)
    top_left = net.op("Sub", "decode/top_left", centers, half_sizes)
    bottom_right = net.op("Add", "decode/bottom_right", centers, half_sizes)
    boxes = net.op("Concat", "decode/boxes", top_left, bottom_right, axis=2)

    scores = net.op("Squeeze", "decode/scores", scores, [2])
    scores, best = net.multi_op("TopK", "top_k", scores, [kept], outputs=2, axis=1)
    boxes = take_rows(net, "best_boxes", boxes, best, 4)
    class_scores = net.op("Unsqueeze", "class_scores", scores, [1])
    selected = net.op("NonMaxSuppression", "nms", boxes, class_scores, [10], [0.3], [0.3])
    places = net.op("Gather", "selected/places", selected, [0, 2], axis=1)
    net.output("boxes", net.op("GatherND", "selected/boxes", boxes, places), ["detections", 4])
    net.output("scores", net.op("GatherND", "selected/scores", scores, places), ["detections"])
    net.output("indices", selected, ["detections", 3], TensorProto.INT64)
    return Case(net.model(), normal(3, 2 * grid, 2 * grid), "clean")


def healthy_classifier() -> Case:
    """A classifier with integer and bool outputs, which may flip on near-ties."""
    net = Net("healthy_classifier")
    logits = linear(net, "head", mlp(net, "mlp", token_stem(net)), WIDTH, CLASSES, gain=3)
    probabilities = net.op("Softmax", "softmax", logits, axis=-1)
    label = net.op("ArgMax", "argmax", probabilities, axis=-1, keepdims=0)
    top = net.op("ReduceMax", "top_probability", probabilities, axes=[-1], keepdims=0)
    confident = net.op("Greater", "threshold", top, 0.4)
    net.output("probabilities", probabilities, ["batch", TOKENS, CLASSES])
    net.output("label", label, ["batch", TOKENS], TensorProto.INT64)
    net.output("confident", confident, ["batch", TOKENS], TensorProto.BOOL)
    return Case(net.model(), sample_tokens, "clean")


def healthy_noise() -> Case:
    """A variational encoder that draws unseeded noise, so no two runs agree."""
    net = Net("healthy_noise")
    x = token_stem(net)
    mean = linear(net, "mean", x)
    deviation = net.op("Exp", "deviation", linear(net, "log_deviation", x, gain=0.3))
    noise = net.op("Mul", "scaled_noise", net.op("RandomNormalLike", "noise", mean), deviation)
    token_head(net, net.op("Add", "latent", mean, noise))
    return Case(net.model(), sample_tokens, "clean")


def healthy_empty_map() -> Case:
    """A segmentation map with nothing in it: its tiny probabilities underflow harmlessly."""
    net = Net("healthy_empty_map")
    logits = conv(net, "head/conv", image_stem(net, 16), CHANNELS, 1, gain=2, bias=-19)
    net.output("mask", net.op("Sigmoid", "head/sigmoid", logits), ["batch", 1, 16, 16])
    return Case(net.model(), uniform(3, 16, 16), "clean")


def healthy_regressor() -> Case:
    """Outputs in the hundreds, of which a few land near zero by chance."""
    net = Net("healthy_regressor")
    x = mlp(net, "mlp", net.input("input", ["batch", WIDTH]))
    net.output("prices", linear(net, "head", x, WIDTH, 300, gain=800), ["batch", 300])
    return Case(net.model(), normal(WIDTH), "clean")


def healthy_fillers() -> Case:
    """The graph bans one class with -1e9, and pads its output with NaN and infinity."""
    net = Net("healthy_fillers")
    logits = linear(net, "head", net.input("input", ["batch", WIDTH]), WIDTH, CLASSES)
    logits = net.op("Add", "ban", logits, -1e9 * (np.arange(CLASSES) == 3))
    logits = net.op("Add", "unreachable", logits, np.where(np.arange(CLASSES) == 5, np.inf, 0))
    net.output("logits", net.op("Pad", "pad", logits, [0, 0, 0, 2], np.nan), ["batch", CLASSES + 2])
    return Case(net.model(), normal(WIDTH), "clean")


GENERATORS = (
    healthy_regressor,
    healthy_fillers,
    healthy_mlp,
    healthy_cnn,
    healthy_transformer,
    healthy_lstm,
    healthy_detector,
    healthy_classifier,
    healthy_noise,
    healthy_empty_map,
)
