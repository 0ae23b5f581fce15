"""Reading logs, exported values, and the names in a model."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx import helper

from trtbisect.backends import trtexec_output as output
from trtbisect.backends.build_engine import read_nodes
from trtbisect.backends.logs import first_error
from trtbisect.backends.release import Release

NAMES = st.text(st.sampled_from('ab/:."[], {}\\'), min_size=1, max_size=8)
SHAPES = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
VERSIONS = st.sampled_from([(8, 5), (10, 16)])
TENSORS = arrays.arrays(st.sampled_from([np.float16, np.int64, np.uint8, np.bool_]), SHAPES)


def exported(tensors, version):
    def word(value, dtype):
        if dtype == np.uint8 and version < (10, 16):
            return bytes([value])
        return format(value, "g" if isinstance(value, float) else "d").encode()

    entries = (
        f'{{ "name" : "{name}"\n  , "dimensions" : "{"x".join(map(str, array.shape))}"\n'.encode()
        + b'  , "values" : [ '
        + b", ".join(word(value, array.dtype) for value in array.ravel().tolist())
        + b" ]\n  }\n"
        for name, array in tensors.items()
    )
    return b"[\n  " + b", ".join(entries) + b"]\n"


@given(st.dictionaries(NAMES, TENSORS, min_size=1, max_size=3), VERSIONS, st.data())
def test_an_export_restores_fp16_and_integers_exactly_unless_it_is_cut(tensors, version, data):
    text = exported(tensors, version)
    types = {name: array.dtype for name, array in tensors.items()}
    with pytest.raises(ValueError):
        cut = text[: data.draw(st.integers(0, len(text) - 2))]
        output.exported_outputs(cut, types, Release(version))
    found = output.exported_outputs(text, types, Release(version))
    assert list(found) == list(tensors)
    for name, array in tensors.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


@pytest.mark.parametrize(
    ("number", "version"),
    [("8001", (8, 0, 1)), ("8602", (8, 6, 2)), ("100300", (10, 3, 0)), ("101602", (10, 16, 2))],
)
def test_versions(number, version):
    banner = f"&&&& RUNNING TensorRT.trtexec [TensorRT v{number}] [b10] # trtexec"
    assert output.read_release(banner).version == version


def test_a_dump_whose_size_depends_on_the_data_is_not_used():
    line = "Writing file for output binding y (with datatype int32 and dimensions {}) to y.raw"
    for sizes in ("2.3", "-1.2"):
        dumps = output.read_dumps(line.format(sizes))
        assert output.raw_outputs(dumps, {"y.raw": bytes(8)}) is None


def test_the_parsers_reason_is_found_behind_its_dump_of_the_node():
    log = """[01/02/2024-03:04:05] [W] [TRT] onnx2trt_utils.cpp:366: INT64 weights
[01/02/2024-03:04:05] [E] [TRT] catchCudaError: cudaError 35
[01/02/2024-03:04:05] [E] [TRT] ModelImporter.cpp:773: While parsing node number 3 [Mod -> "y"]:
[01/02/2024-03:04:05] [E] [TRT] ModelImporter.cpp:774: --- Begin node ---
[01/02/2024-03:04:05] [E] [TRT] ModelImporter.cpp:775: input: "x"
op_type: "Mod"
[01/02/2024-03:04:05] [E] [TRT] ModelImporter.cpp:776: --- End node ---
[01/02/2024-03:04:05] [E] [TRT] ModelImporter.cpp:779: ERROR: a.cpp:48 In function importPlugin:
[8] Assertion failed: creator && "Plugin not found"
[01/02/2024-03:04:05] [E] Failed to parse onnx file"""
    assert first_error(log).endswith('Assertion failed: creator && "Plugin not found"')
    assert first_error("all is well") == ""


@given(st.lists(st.tuples(st.text(max_size=200), st.text(min_size=1)), max_size=4), st.floats())
def test_the_script_reads_the_names_that_onnx_wrote(pairs, number):
    inner = [helper.make_node("Elu", ["x"], [result], name, alpha=number) for name, result in pairs]
    body = helper.make_graph(inner, "body", [onnx.ValueInfoProto(name="state")], [])
    loop = helper.make_node("Loop", [], ["last"], "loop", body=body, count=-1)
    onnx.save(helper.make_model(helper.make_graph([loop], "top", [], [])), "model.onnx")
    assert read_nodes("model.onnx") == [
        ("loop", "Loop", ["last", "state"]),
        *((name, "Elu", [result]) for name, result in pairs),
    ]
