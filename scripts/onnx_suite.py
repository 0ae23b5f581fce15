"""Pass the converter and the emulator over the test cases that ship in the `onnx` package."""

import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto
from onnx.backend.test.loader import DATA_DIR, load_model_tests

from trtbisect import InputError, Precision
from trtbisect.backends.emulate import Emulation
from trtbisect.backends.protocol import Job, RunFailure
from trtbisect.core.candidate import PLAIN
from trtbisect.graph.infer import checker_complaint
from trtbisect.graph.read import read_model
from trtbisect.graph.write import write_model
from trtbisect.reference.prepared import PreparedModel, typed
from trtbisect.runtime.kernels import KernelError
from trtbisect.runtime.walk import Executor

KINDS = ("node", "simple")
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def cases() -> Iterator[tuple[str, onnx.ModelProto, Sequence[Any]]]:
    """Each case that has a float input or output, with its inputs."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = [test for kind in KINDS for test in load_model_tests(kind=kind)]
    for test in tests:
        if test.model is not None:
            model, inputs = test.model, test.data_sets[0][0]
        else:
            model = onnx.load(Path(test.model_dir, "model.onnx"))
            inputs = sorted(Path(test.model_dir, "test_data_set_0").glob("input_*.pb"))
        values = (*model.graph.input, *model.graph.output)
        if any(value.type.tensor_type.elem_type in FLOATS for value in values):
            yield test.name, model, inputs
    for path in sorted(Path(DATA_DIR, "light").glob("*.onnx")):
        yield path.stem, onnx.load(path), [np.ones((1, 3, 224, 224), np.float32)]


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, Path):
        value = onnx.load_tensor(value)
    return (
        onnx.numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)
    )


def outcome(model: onnx.ModelProto, inputs: Sequence[Any], folder: Path) -> str:
    """Starts with "ok", "refused" or, if something is to be mended, "FAULT"."""
    onnx.save(model, folder / "source.onnx")
    try:
        prepared = PreparedModel.load(folder / "source.onnx", Precision.FP16)
        arrays = (as_array(value) for value in inputs)
        feeds = {
            name: array.astype(spec.dtype)
            for (name, spec), array in zip(prepared.inputs.items(), arrays, strict=False)
        }
        expected = Executor(prepared.analysed).walk(feeds)
    except InputError as error:
        return f"refused: {error}"
    except KernelError as error:
        return f"refused: {error.node.op} fails in fp32: {error}"
    write_model(prepared.converter.convert(PLAIN), folder / "mixed.onnx")
    mixed = typed(read_model(folder / "mixed.onnx")[0])
    if (complaint := checker_complaint(mixed)) and not checker_complaint(prepared.model):
        return f"FAULT: {complaint}"
    try:
        got = Emulation(mixed, list(expected), 60).run(Job(lambda: feeds))
    except RunFailure as failure:
        return f"FAULT: {failure}"
    if any(got[name].dtype != wanted.dtype for name, wanted in expected.items()):
        return "FAULT: another output type"
    return "ok"


def main() -> int:
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name, model, inputs in cases():
            result = outcome(model, inputs, Path(folder))
            counts[result.partition(":")[0]] += 1
            if result != "ok":
                print(f"{name}: {result}")
    print(f"onnx {onnx.__version__}: {dict(counts)}")
    return int("FAULT" in counts)


if __name__ == "__main__":
    sys.exit(main())
