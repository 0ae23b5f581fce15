"""Faults that hardly move the error of a whole output."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from .builder import Net
from .case import Case, Feeds, normal
from .layers import CLASSES, WIDTH, linear

_SEA_LEVEL = 6000.0


def _readings(rng: np.random.Generator, batch: int) -> Feeds:
    return {"input": _SEA_LEVEL + rng.standard_normal((batch, WIDTH), np.float32)}


def _faint_rows(rng: np.random.Generator, batch: int) -> Feeds:
    feeds = normal(WIDTH)(rng, batch)
    feeds["input"][::4] *= 4e-5
    return feeds


def offset_logits() -> Case:
    """The readings lose their digits, and the logits sit at -200, beside which that looks small."""
    net = Net("offset_logits")
    x = net.op("Sub", "centre", net.input("input", ["batch", WIDTH]), _SEA_LEVEL)
    net.output("logits", linear(net, "head", x, WIDTH, CLASSES, bias=-200), ["batch", CLASSES])
    return Case(net.model(), _readings, "fixed", {"centre": "lost_digits"})


def small_column() -> Case:
    """One column of wrong logits stands beside three right ones that are 500 times as large."""
    net = Net("small_column")
    x = net.op("Sub", "centre", net.input("input", ["batch", WIDTH]), _SEA_LEVEL)
    places = linear(net, "places", net.input("hint", ["batch", WIDTH]), WIDTH, 3, gain=500)
    joined = net.op("Concat", "join", places, linear(net, "score", x, WIDTH, 1), axis=1)
    net.output("points", joined, ["batch", 4])

    def sample(rng: np.random.Generator, batch: int) -> Feeds:
        return _readings(rng, batch) | {"hint": normal(WIDTH)(rng, batch)["input"]}

    return Case(net.model(), sample, "fixed", {"centre": "lost_digits"}, batches=(1, 4, 16))


def faint_rows() -> Case:
    """The magnitudes of each fourth row vanish, and the other rows are 25,000 times as loud."""
    net = Net("faint_rows")
    x = net.input("input", ["batch", WIDTH])
    magnitude = net.op("Sqrt", "root", net.op("Mul", "square", x, x))
    net.output("magnitudes", magnitude, ["batch", WIDTH])
    return Case(net.model(), _faint_rows, "fixed", {"square": "underflow"}, ("root",), (2, 4, 8))


def closed_gate() -> Case:
    """A faint row's energy vanishes, so a test for silence gives False, and no NaN shows."""
    net = Net("closed_gate")
    x = net.input("input", ["batch", WIDTH])
    energy = net.op("ReduceSum", "energy", net.op("Mul", "square", x, x), [1])
    net.output("active", net.op("Greater", "gate", energy, 1e-11), ["batch", 1], TensorProto.BOOL)
    return Case(net.model(), _faint_rows, "fixed", {"square": "underflow"}, ("gate",), (2, 4, 8))


def frame_count() -> Case:
    """A count of frames is worked out in floats from some 9,000 samples, and is off by one."""
    net = Net("frame_count")
    length = net.input("length", ["batch"], TensorProto.INT64)
    samples = net.op("Cast", "samples", length, to=TensorProto.FLOAT)
    frames = net.op("Floor", "whole", net.op("Div", "hop", samples, 4.0))
    frames = net.op("Cast", "frames", frames, to=TensorProto.INT64)
    net.output("frame_count", frames, ["batch"], TensorProto.INT64)

    def sample(rng: np.random.Generator, batch: int) -> Feeds:
        return {"length": 8 * rng.integers(1030, 1200, batch) + 7}

    return Case(net.model(), sample, "fixed", {"samples": "lost_digits"}, ("whole",))


def token_beside_score() -> Case:
    """The best of 6,000 tokens is written as a float beside its score, and is rounded."""
    net = Net("token_beside_score")
    logits = linear(net, "head", net.input("input", ["batch", WIDTH]), WIDTH, 6000)
    token = net.op("Cast", "token", net.op("ArgMax", "best", logits, axis=1), to=TensorProto.FLOAT)
    joined = net.op("Concat", "join", net.op("ReduceMax", "score", logits, axes=[1]), token, axis=1)
    net.output("choice", joined, ["batch", 2])
    return Case(net.model(), normal(WIDTH), "fixed", {"token": "lost_digits"}, batches=(1, 4, 16))


GENERATORS = (
    offset_logits,
    small_column,
    faint_rows,
    closed_gate,
    frame_count,
    token_beside_score,
)
