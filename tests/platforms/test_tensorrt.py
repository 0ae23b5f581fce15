import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import standins
from tests.graphs import noise, save
from trtbisect import Options
from trtbisect.backends.release import Release
from trtbisect.core.candidate import FP32, PLAIN
from trtbisect.core.precision import Precision
from trtbisect.platforms.tables import dotted, packed_version, table
from trtbisect.platforms.tensorrt import ANY_TENSORRT, Behaviour, Effect, TensorRT
from trtbisect.reference.prepared import PreparedModel

ROWS = table("tensorrt")["importers"]
releases = st.tuples(st.integers(8, 11), st.integers(0, 9), st.integers(0, 20))


def test_every_row_has_a_source_and_is_documented():
    page = (Path(__file__).parents[2] / "docs/tensorrt.md").read_text("utf-8")
    for row in ROWS:
        assert row["source"] and row["what"] and all(map(onnx.defs.has, row["ops"]))
        assert "precision" in row or set(row["ops"]) <= set(re.findall(r"\w+", page))


@given(releases)
def test_every_way_of_writing_a_version_gives_the_same(release):
    major, minor, patch = release
    packed = f"{major}{minor}{patch:02}" if major < 10 else f"{major}{minor:02}{patch:02}"
    assert packed_version(packed) == Release.parse(f"v{dotted(release)}.post1").version == release


@given(releases | st.just((1, 7)), releases, st.sampled_from(ROWS))
def test_more_releases_never_behave_better(first, second, row):
    one = Behaviour.of(first, "auto")
    both = one.including(second, "auto")
    found = [row in each.rows(Effect(row["effect"]), row["ops"][0]) for each in (one, both)]
    assert found == sorted(found)
    assert row in ANY_TENSORRT.rows(Effect(row["effect"]), row["ops"][0])
    assert both.weak == (8 <= first[0] < 10 and second[0] < 10)


def test_rtx_is_the_newest_release_unless_a_row_says_otherwise():
    rtx = Behaviour.of((1, 7, 1), "auto")
    assert TensorRT((1, 7)).has("strong_typing") and not rtx.may_be_weak
    assert rtx.rows(Effect.STEPS, "ReduceSumSquare")
    assert not rtx.rows(Effect.STEPS, "ReduceL2") and not rtx.rows(Effect.STEPS, "CumSum")


@pytest.mark.parametrize(
    ("release", "candidate", "int8"),
    [("8.5", PLAIN, True), ("8.5", FP32, True), ("10.3", PLAIN, True), ("11.0", PLAIN, False)],
)
def test_a_weakly_typed_build_of_a_quantised_model_may_use_int8(release, candidate, int8):
    text = """g (float[4] x) => (float[4] y) {
        q = QuantizeLinear(x, scale) d = DequantizeLinear(q, scale) y = Relu(d) }"""
    save(text, scale=abs(noise(1)[0]))
    converter = PreparedModel.load(Path("model.onnx"), Precision.FP16).converter
    assert Release.parse(release).recipe(Options(), converter, candidate).int8 == int8


@pytest.mark.parametrize(
    ("builder", "flags", "dtype"),
    [("11", [], np.float16), ("10.3", [], np.float32), ("11", ["--jetpack=6.2"], np.float32)],
)
def test_the_release_that_builds_is_a_target_too(builder, flags, dtype, cli, monkeypatch, tmp_path):
    standins.install(monkeypatch, tmp_path, builder)
    text = "g (float[3, 1, 4] x) => (float[3, 1, 1, 4] y) { y = GRU<hidden_size = 4>(x, w, w) }"
    save(text, w=noise(1, 12, 4) / 3)
    assert cli("run", "model.onnx", "--backend=trtexec", *flags).code == 0
    weights = onnx.load("model.trtbisect/mixed.onnx").graph.initializer
    assert onnx.numpy_helper.to_array(next(w for w in weights if w.name == "w")).dtype == dtype
