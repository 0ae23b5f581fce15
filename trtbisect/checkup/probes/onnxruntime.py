"""Which onnxruntime packages are installed, and which of their providers really load."""

import importlib.metadata
import re

from trtbisect.checkup.probes.reporting import report, run_probe

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))

# These all unpack into the one folder `onnxruntime`.
_BUILDS = re.compile(r"onnxruntime(-(gpu|directml|openvino|rocm|migraphx|qnn|training|silicon))?")


def probe() -> None:
    installed = {
        (item.name or "").lower().replace("_", "-"): item.version
        for item in importlib.metadata.distributions()
    }
    report(distributions={name: installed[name] for name in filter(_BUILDS.fullmatch, installed)})

    import onnxruntime
    from onnx import TensorProto, helper

    report(version=onnxruntime.__version__, listed=onnxruntime.get_available_providers())
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    loaded = []
    for provider in filter(
        onnxruntime.get_available_providers().__contains__, (CPU, CUDA, TENSORRT)
    ):
        if provider == CUDA and hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # Finds the CUDA libraries that pip installed.
        # A provider that cannot load falls back to the CPU, and only the session tells.
        session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[provider])
        if provider in session.get_providers():
            loaded.append(provider)
            report(loaded=loaded)


if __name__ == "__main__":
    run_probe(probe)
