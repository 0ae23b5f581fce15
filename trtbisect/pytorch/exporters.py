"""torch's two ONNX exporters behind one signature."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
from torch import nn

from trtbisect.core.arrays import Arrays
from trtbisect.diagnose.source_map import (
    MODULE_PREFIX,
    STACK_KEY,
    is_model_file,
    model_frames,
    scoped_module,
)
from trtbisect.graph.wire import nested_graphs
from trtbisect.pytorch.axes import BATCH, Layout
from trtbisect.pytorch.epsilons import optimize
from trtbisect.pytorch.places import joined
from trtbisect.pytorch.program import Program
from trtbisect.pytorch.runner import Runner
from trtbisect.pytorch.watch import OnCpu

TRACER = "TorchScript"
DYNAMO = "dynamo"

_FIRST_DYNAMO_OPSET = 18
_LAST_TRACER_OPSET = 20
_JETPACK_4_OPSET = 13
# The newest that every TensorRT from 8.6 on reads.
_USUAL_OPSET = 17


@dataclass(frozen=True)
class Exporter:
    name: str
    opset: int


@dataclass(frozen=True)
class Request:
    runner: Runner
    layout: Layout
    feeds: Arrays
    outputs: dict[str, bool]
    """For each output, whether its first axis is the batch."""
    redirect_devices: bool


def exporters_for(module: nn.Module, opset: int | None) -> list[Exporter]:
    """In the order to try them: first the one that writes this opset without conversion."""
    tracer = Exporter(TRACER, opset or _USUAL_OPSET)
    if isinstance(module, torch.jit.ScriptModule):
        return [tracer] if opset else [tracer, Exporter(TRACER, _LAST_TRACER_OPSET)]
    dynamo = Exporter(DYNAMO, opset or _FIRST_DYNAMO_OPSET)
    if tracer.opset > _LAST_TRACER_OPSET:
        return [dynamo]
    native = tracer.opset >= _FIRST_DYNAMO_OPSET or (isinstance(module, Program) and not opset)
    return [dynamo, tracer] if native else [tracer, dynamo]


def export(exporter: Exporter, request: Request, path: Path) -> list[str]:
    """Returns the source lines at which tracing turned a tensor or a size into a constant."""
    request.runner.initial.restore()
    with (
        warnings.catch_warnings(record=True) as caught,
        OnCpu() if request.redirect_devices else contextlib.nullcontext(),
        _attention_at(exporter.opset),
        torch.no_grad(),
    ):
        warnings.simplefilter("always")
        (_trace if exporter.name == TRACER else _capture)(request, exporter.opset, path)
    _finish(path, request, exporter)
    frozen = [
        warning
        for warning in caught
        if warning.category is torch.jit.TracerWarning and is_model_file(warning.filename)
    ]
    # Conversions to booleans are mostly harmless assertions about shapes.
    frozen.sort(key=lambda w: ("-packages" in w.filename, "boolean" in str(w.message)))
    return [f"{warning.filename}:{warning.lineno}" for warning in frozen]


@contextlib.contextmanager
def _attention_at(opset: int) -> Iterator[None]:
    """torch offers attention from opset 14, though only its causal mask needs more than 13."""
    if opset != _JETPACK_4_OPSET:
        yield
        return
    from torch.onnx import symbolic_opset14

    name = "aten::scaled_dot_product_attention"
    torch.onnx.register_custom_op_symbolic(
        name, symbolic_opset14.scaled_dot_product_attention, opset
    )
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic(name, opset)


class _Flat(nn.Module):
    """The model with tensors in and a tuple out."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.training = False
        self._run = runner.forward
        if isinstance(runner.module, torch.jit.ScriptModule):
            self.model = runner.module
            return
        # Shared rather than nested, so that nodes and weights keep the user's own paths.
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(self)[table] = vars(runner.module)[table]

    def train(self, mode: bool = True) -> "_Flat":
        return self

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._run(tensors).values())


def _trace(request: Request, opset: int, path: Path) -> None:
    runner = request.runner
    module: nn.Module = _Flat(runner)
    tensors = runner.tensors(request.feeds)
    if isinstance(runner.module, torch.jit.ScriptModule):
        module = torch.jit.trace(module, tensors, check_trace=False)
    batched = {name: {0: BATCH} for name, has_batch in request.outputs.items() if has_batch}
    torch.onnx.export(
        module,
        tensors,
        str(path),
        dynamo=False,
        opset_version=opset,
        input_names=runner.signature.names,
        output_names=list(request.outputs),
        dynamic_axes={**request.layout.dynamic, **batched},
        verbose=True,  # Otherwise the nodes lose their source lines.
    )


def _capture(request: Request, opset: int, path: Path) -> None:
    runner = request.runner
    if isinstance(runner.module, Program):
        program = runner.module.exported
    else:
        axes = request.layout.dynamic.values()
        shapes = tuple(dict.fromkeys(dynamic, torch.export.Dim.AUTO) for dynamic in axes)
        tensors = runner.tensors(request.feeds)
        program = torch.export.export(
            _Flat(runner), tensors, dynamic_shapes=(shapes,), strict=False
        )
    converted = torch.onnx.export(
        program, dynamo=True, opset_version=opset, optimize=False, verbose=False
    )
    assert converted is not None
    optimize(converted)
    # Named last, since until now one value may stand for several inputs and outputs.
    graph = converted.model.graph
    for values, names in ((graph.inputs, runner.signature.names), (graph.outputs, request.outputs)):
        for value, name in zip(values, names, strict=False):
            value.name = name
    converted.save(path)


def _finish(path: Path, request: Request, exporter: Exporter) -> None:
    model = onnx.load(path, load_external_data=False)
    written = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    if written != exporter.opset:
        raise RuntimeError(f"it cannot convert this model from opset {written}")
    _declare_inputs(model.graph, request.layout)
    module = request.runner.module
    scripted = isinstance(module, torch.jit.ScriptModule)
    paths = (
        module.module_paths() if isinstance(module, Program) else set(request.runner.paths.values())
    )
    for node in (node for graph in nested_graphs(model.graph) for node in graph.node):
        if scripted:
            node.name = re.sub(r"^/model(?=/)", "", node.name)
        # Most of a recorded stack is torch's own code, and ours.
        if node.doc_string:
            frames = _own_frames(node.doc_string)
            node.doc_string = "".join(f"{file}({line}): forward\n" for file, line in frames[::-1])
        if (scoped := scoped_module(node.name)) and (own := _real_path(scoped, paths)) != scoped:
            node.doc_string = f"{MODULE_PREFIX}{own}\n{node.doc_string}"
        for entry in node.metadata_props:
            if entry.key == STACK_KEY:
                frames = _own_frames(entry.value)
                entry.value = "\n".join(f'File "{file}", line {line}' for file, line in frames)
    onnx.save(model, path)


def _real_path(scoped: str, paths: set[str]) -> str:
    """The tracer names the second call of `relu` relu_1, which might also be a module's name."""
    path = ""
    for part in scoped.split("."):
        names = (joined(path, part), joined(path, re.sub(r"_\d+$", "", part)))
        path = next((name for name in names if name in paths), names[0])
    return path


def _own_frames(stack: str) -> list[tuple[str, str]]:
    inner = re.split(r"(?m)^.*trtbisect[/\\]pytorch[/\\]runner\.py\(\d+\).*$", stack)[0]
    return model_frames(inner)


def _declare_inputs(graph: onnx.GraphProto, layout: Layout) -> None:
    """Gives the axes their names, and brings back inputs that were dropped for being unused."""
    found = {value.name: value for value in graph.input}
    declared = []
    renames: dict[str, str] = {}
    for name, spec in layout.inputs.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(spec.dtype)
        value = found.pop(name, None) or onnx.helper.make_tensor_value_info(name, dtype, spec.shape)
        for axis, symbol in layout.dynamic[name].items():
            if own := value.type.tensor_type.shape.dim[axis].dim_param:
                renames.setdefault(own, symbol)
        declared.append(value)
    declared = [
        onnx.ValueInfoProto.FromString(v.SerializeToString()) for v in (*declared, *found.values())
    ]
    del graph.input[:]
    graph.input.extend(declared)
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in renames:
                dim.dim_param = renames[dim.dim_param]
