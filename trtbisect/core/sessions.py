"""onnxruntime sessions, most of which hold a single node."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx
import onnxruntime as ort
from onnx import helper

_FATAL_ONLY = 4
_GROW_AS_NEEDED = 1


@functools.cache
def _share_one_arena() -> None:
    # Hundreds of private arenas would each keep their largest tensor. Only sessions that opt in
    # use this one, so a caller's own sessions are unaffected.
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg(0, _GROW_AS_NEEDED, -1, -1))


def literal_options() -> Any:
    """The graph runs as it is written, with no log and no threads spinning between runs."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def single_node_model(
    node: onnx.NodeProto, inputs: Sequence[onnx.ValueInfoProto], opset: int
) -> onnx.ModelProto:
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    return helper.make_model(
        helper.make_graph([node], "kernel", inputs, outputs),
        opset_imports=[helper.make_opsetid(node.domain, opset)],
        ir_version=10,
    )


def single_node_session(
    node: onnx.NodeProto, inputs: Sequence[onnx.ValueInfoProto], opset: int, threaded: bool
) -> Any:
    """Each threaded session owns a thread pool, so ask for one only where it pays."""
    _share_one_arena()
    options = literal_options()
    options.enable_mem_pattern = False
    options.intra_op_num_threads = 0 if threaded else 1
    options.add_session_config_entry("session.use_env_allocators", "1")
    return ort.InferenceSession(
        single_node_model(node, inputs, opset).SerializeToString(),
        options,
        providers=["CPUExecutionProvider"],
        enable_fallback=0,
    )
