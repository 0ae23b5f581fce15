import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

from models.zoo import ZOO
from models.zoo.builder import Net
from scripts.benchmark import prefix
from scripts.benchmark.judging import judge_file, reference_study
from scripts.benchmark.measure import Cost, measure
from scripts.benchmark.records import Counts, Judgement, Record
from scripts.benchmark.running import Runner
from scripts.benchmark.tables import markdown
from scripts.benchmark.targets import peer_targets
from trtbisect.core.candidate import Candidate
from trtbisect.graph.write import write_model

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the benchmark needs POSIX")

MODEL, INPUTS, MIXED = Path("model.onnx"), Path("inputs.npz"), Path("mixed.onnx")


def judged(pins=(), edit=None, voice=False):
    """Converts model.onnx with these pins, as some tool might, and judges the file."""
    with reference_study(MODEL, INPUTS) as study:
        write_model(
            study.session.prepared.converter.convert(Candidate.pinning(frozenset(pins))), MIXED
        )
        if edit:
            proto = onnx.load(MIXED)
            edit(proto.graph)
            onnx.save(proto, MIXED)
        return judge_file(study, MIXED, voice)


def save(net):
    onnx.save(net.model(), MODEL)
    np.savez(INPUTS, x=np.random.default_rng(0).random((2, 8), np.float32))


def rename_inner_parts(graph):
    kept = {value.name for value in (*graph.input, *graph.output, *graph.initializer)}
    del graph.value_info[:]
    for node in graph.node:
        node.name += "_renamed"
        for names in (node.input, node.output):
            names[:] = [name if name in kept else f"{name}_renamed" for name in names]


def test_plain_fp16_is_wrong_where_onnxruntime_would_hide_it(zoo):
    zoo("layer_norm_overflow")
    judgement = judged()
    assert judgement.outcome == "wrong"
    assert judgement.error > 0.05
    assert judgement.counts.nodes == 0


def test_counts_follow_the_types_in_the_file():
    net = Net("counted")
    x = net.input("x", ["batch", 8])
    folded = net.op("Neg", "folded", net.rng.normal(size=(8, 24)))
    wide = net.op("Relu", "relu", net.op("MatMul", "first", x, folded))
    net.output("y", net.op("MatMul", "second", wide, net.rng.normal(size=(24, 24))), ["batch", 24])
    save(net)
    assert judged().counts == Counts(0, 0, 0.0, casts=2)
    assert judged({"folded", "first", "relu"}).counts == Counts(2, 1, 0.25, casts=2)
    assert judged({"relu"}).counts == Counts(1, 0, 0.0, casts=4)


def test_renaming_changes_neither_noise_nor_counts():
    net = Net("noisy")
    x = net.op("MatMul", "dense", net.input("x", ["batch", 8]), net.rng.normal(size=(8, 8)))
    y = net.op("Add", "add", x, net.op("RandomNormalLike", "noise", x))
    net.output("y", y, ["batch", 8])
    net.output(
        "best",
        net.op("ArgMax", "top", net.op("Abs", "abs", x), axis=1),
        ["batch", 1],
        TensorProto.INT64,
    )
    save(net)
    renamed = judged({"dense"}, rename_inner_parts)
    assert renamed.outcome == "right"
    assert renamed.counts == judged({"dense"}).counts
    assert renamed.counts.matrix_flop_share == 1


def test_a_lost_output_is_wrong():
    net = Net("lost")
    net.output("y", net.op("Relu", "relu", net.input("x", ["batch", 8])), ["batch", 8])
    save(net)

    def rename_output(graph):
        graph.output[0].name = graph.node[-1].output[0] = "other"

    judgement = judged(edit=rename_output)
    assert (judgement.outcome, judgement.note) == ("wrong", "It has no output 'y'.")


@pytest.mark.parametrize(
    ("constant", "value", "outcome"),
    [
        ("phase", 1, "right"),
        ("pitch", 0.202, "wrong"),
        ("pace", 8030, "right"),
        ("pace", 9000, "wrong"),
    ],
)
def test_a_voice_may_differ_only_in_what_cannot_be_heard(constant, value, outcome):
    net = Net("voice")
    frames = net.op("Ceil", "frames", net.op("Mul", "pace", net.input("x", [1]), 8000.0))
    time = net.op("Range", "time", 0.0, net.op("ReduceSum", "length", frames, keepdims=0), 1.0)
    phase = net.op("Add", "phase", net.op("Mul", "pitch", time, 0.2), 0.0)
    net.output("y", net.op("Sin", "sine", phase), ["samples"])
    onnx.save(net.model(), MODEL)
    np.savez(INPUTS, x=np.ones(1, np.float32))

    def edit(graph):
        tensor = next(item for item in graph.initializer if item.name == f"{constant}_input_1")
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.array(value, np.float32), tensor.name))

    pins = {"pace", "pitch", "phase", "sine"}
    assert judged(pins, edit).outcome == "wrong"
    assert judged(pins, edit, voice=True).outcome == outcome


@given(st.integers(1, 2000), st.integers(0, 2100))
def test_the_shortest_prefix_takes_logarithmic_trials(count, needed):
    tried = []
    found = prefix.shortest_prefix(count, lambda length: tried.append(length) or length >= needed)
    assert found == (needed if needed <= count else None)
    assert len(tried) <= count.bit_length() + 2


def test_both_methods_repair_the_example_and_results_are_kept(tmp_path):
    case, rng = ZOO["example"](), np.random.default_rng(0)
    onnx.save(case.model, tmp_path / "example.onnx")
    for split in ("search", "unseen"):
        (tmp_path / f"example.{split}").mkdir()
        np.savez(tmp_path / f"example.{split}" / "0.npz", **case.sample(rng, 2))
    runner, tools = Runner(tmp_path / "bench", tmp_path), ["trtbisect", "prefix"]
    runner.benchmark("example", tools)
    ours, theirs = records = runner.saved("example", tools)
    assert ours.judgement.outcome == theirs.judgement.outcome == "right"
    assert 0 < ours.judgement.counts.nodes < theirs.judgement.counts.nodes
    assert ours.judgement.counts.matrix_flop_share < theirs.judgement.counts.matrix_flop_share
    assert min(ours.trials, theirs.trials) > 1
    assert "Polygraphy's method" in markdown(records, peer_targets(records))

    runner.benchmark("example", tools)
    assert runner.saved("example", tools) == records
    replace(runner, limit=0.001).benchmark("example", ["prefix"], again=True)
    assert runner.saved("example", tools)[1].judgement.outcome == "timed out"
    (tmp_path / "example.onnx").write_text("not a model")
    runner.benchmark("example", ["prefix"], again=True)
    crashed = runner.saved("example", tools)[1].judgement
    assert crashed.outcome == "crashed"
    assert "not an ONNX model" in crashed.note


def test_memory_includes_child_processes():
    child = [sys.executable, "-c", "print(len(b'x' * 200_000_000))"]
    cost, log = measure([sys.executable, "-c", f"import subprocess; subprocess.run({child})"], 60)
    assert (cost.code, log.strip()) == (0, "200000000")
    assert 200e6 < cost.peak_bytes < 300e6


def record(model, tool, seconds, memory, nodes, outcome="right"):
    counts = None if outcome == "crashed" else Counts(nodes, nodes // 10, 0.0, 2)
    size = 200_000_000 if model == "large" else 1000
    return Record(model, tool, size, Cost(0, seconds, memory), 1, Judgement(outcome, 0.0, counts))


def test_targets_compare_like_with_like():
    records = [
        *(record("small", "trtbisect", 1, 90, 0), record("small", "autocast", 18, 100, 4)),
        *(record("large", "trtbisect", 2, 60, 20), record("large", "autocast", 3, 100, 80)),
        *(record("hard", "trtbisect", 1, 1, 9), record("hard", "autocast", 1, 1, 0, "wrong")),
        *(record("odd", "trtbisect", 9, 1, 90), record("odd", "autocast", 1, 1, 0, "crashed")),
    ]
    right, mean_speed, each_speed, memory, nodes, matrix, _ = peer_targets(records)
    assert (right.result, right.met) == ("4 of 4", True)
    assert mean_speed.result == "3.00x over 3 models"
    assert not each_speed.met and "large (1.50x)" in each_speed.result
    assert not memory.met and "small" not in memory.result
    assert (nodes.result, nodes.met) == ("0.25x over 2 models", True)
    assert (matrix.result, matrix.met) == ("2 against 8", True)
