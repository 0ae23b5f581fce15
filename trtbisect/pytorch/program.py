"""An exported program as an ordinary module, which can be watched and traced like any other."""

import re
import types
from typing import Any

import torch
from torch import fx, nn
from torch.utils import _pytree as pytree

from trtbisect.diagnose.source_map import model_frames


class Program(nn.Module):
    """Takes the program's tensor inputs in order."""

    def __init__(self, exported: torch.export.ExportedProgram) -> None:
        super().__init__()
        unlifted = exported.module()
        # Shared rather than nested, so that weights keep their names.
        for table in ("_modules", "_parameters", "_buffers"):
            vars(self)[table] = vars(unlifted)[table]
        self.exported = exported
        self._interpreter = _Interpreter(unlifted)
        places = [node for node in exported.graph.nodes if node.op == "placeholder"]
        kinds = [spec.kind.name for spec in exported.graph_signature.input_specs]
        self._declared = {
            node.name: node
            for node, kind in zip(places, kinds, strict=True)
            if kind == "USER_INPUT"
        }

    def train(self, mode: bool = True) -> "Program":
        return self  # The mode was fixed when it was exported.

    def inputs(self) -> dict[str, torch.Tensor]:
        """Fake tensors, whose dynamic sizes are symbols."""
        values = {name: node.meta.get("val") for name, node in self._declared.items()}
        return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}

    def examples(self) -> list[torch.Tensor]:
        saved = pytree.tree_leaves(self.exported.example_inputs)
        return [leaf for leaf in saved if isinstance(leaf, torch.Tensor)] or [
            torch.zeros([_usual(size) for size in fake.shape], dtype=fake.dtype)
            for fake in self.inputs().values()
        ]

    def module_paths(self) -> set[str]:
        stacks = (node.meta.get("nn_module_stack", {}) for node in self.exported.graph.nodes)
        return {path for stack in stacks for path, _ in stack.values()}

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = dict(zip(self.inputs(), tensors, strict=True))
        leaves = [given.get(name, node.meta.get("val")) for name, node in self._declared.items()]
        results = self._interpreter.run(*leaves, enable_io_processing=False)
        return pytree.tree_unflatten(results, self.exported.call_spec.out_spec)


def _usual(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else size.node.hint or 2


class _Interpreter(fx.Interpreter):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run_node(self, n: fx.Node) -> Any:
        if n.target == "_guards_fn" or re.match(r"aten\.(_assert|sym_constrain)", str(n.target)):
            return None
        if n.op != "call_function":
            return super().run_node(n)
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        path, _ = [("", ""), *n.meta.get("nn_module_stack", {}).values()][-1]
        path = "" if path.startswith("_empty_nn_module_stack") else path
        tracer = torch._C._get_tracing_state()
        function = _traceable(n) if tracer else n.target
        scopes = _scopes(path) if tracer else []
        for scope in scopes:
            tracer.push_scope(f"Module::{scope}")
        try:
            return _as_if_at(n)(function, args, kwargs, path)
        finally:
            for _ in scopes:
                tracer.pop_scope()


def _scopes(path: str) -> list[str]:
    return re.split(r"\.(?!\d+(?:\.|$))", path) if path else []


def _traceable(node: fx.Node) -> Any:
    """torch.ops turns traced sizes into constants; the ordinary functions keep them symbolic."""
    name = getattr(node.target, "__name__", "").partition(".")[0]
    if name in ("sym_size", "sym_numel"):
        return getattr(torch.Tensor, name.removeprefix("sym_"))
    sized = any(isinstance(source.meta.get("val"), torch.SymInt) for source in node.all_input_nodes)
    if not sized or not isinstance(node.target, torch._ops.OpOverload):
        return node.target
    if name == "slice":
        return _slice
    homes = (torch, torch._C._nn, torch.Tensor)
    name = "reshape" if name == "_unsafe_view" else name
    return next((getattr(home, name) for home in homes if hasattr(home, name)), node.target)


def _slice(tensor: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    return tensor[(slice(None),) * (dim % tensor.dim()) + (slice(start, end, step),)]


_CALL = lambda function, args, kwargs, trtbisect_module_path: function(*args, **kwargs)  # noqa: E731  # fmt: skip


def _as_if_at(node: fx.Node) -> Any:
    """A caller whose frame bears the node's file and line, for the tracer and the checks."""
    frames = model_frames(node.meta.get("stack_trace") or "")
    if not frames:
        return _CALL
    file, line = frames[-1]
    code = _CALL.__code__.replace(co_filename=file, co_firstlineno=int(line), co_name="forward")
    return types.FunctionType(code, {})
