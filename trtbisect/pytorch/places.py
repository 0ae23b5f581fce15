"""Name the module and the source line that something belongs to."""

import ast
import functools
import inspect
import linecache
import traceback
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import NamedTuple

from torch import nn

from trtbisect.core.errors import first_line
from trtbisect.diagnose.source_map import is_model_file

PATH_VARIABLE = "trtbisect_module_path"
"""A frame with a local of this name says which module it stands for."""

_FILLERS = ("append", "extend", "insert", "update")


class Place(NamedTuple):
    module: str | None = None
    source: str | None = None


class Assignment(NamedTuple):
    method: str
    source: str
    code: str


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def here(paths: Mapping[int, str]) -> Place:
    """The innermost module and line of the model that is running. `paths` is keyed by id."""
    return _innermost(traceback.walk_stack(inspect.currentframe()), paths)


def place_of(error: BaseException, paths: Mapping[int, str]) -> Place:
    return _innermost(reversed(list(traceback.walk_tb(error.__traceback__))), paths)


def _innermost(frames: Iterable[tuple[FrameType, int]], paths: Mapping[int, str]) -> Place:
    module = source = None
    for frame, line in frames:
        if frame.f_globals.get("__name__") == "trtbisect.pytorch.runner":
            break  # Beyond it lies our caller's code.
        if module is None:
            module = frame.f_locals.get(PATH_VARIABLE, paths.get(id(frame.f_locals.get("self"))))
        if source is None and is_model_file(frame.f_code.co_filename):
            source = f"{frame.f_code.co_filename}:{line}"
    return Place(module or None, source)


def error_text(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    if "TorchScript" in first_line(error):
        return lines[-1][:300].rstrip(".")  # Its own traceback comes first.
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}"


def assignments(owner: nn.Module, name: str) -> list[Assignment]:
    """The statements of the owner's classes that set or fill `self.<name>`, `__init__` first."""
    found = [
        Assignment(method, f"{file}:{statement.lineno}", ast.unparse(statement))
        for file, method, statement in statements(owner)
        if _sets(statement, name)
    ]
    return sorted(found, key=lambda assignment: assignment.method != "__init__")


def declared_at(owner: nn.Module, name: str) -> str | None:
    return next((assignment.source for assignment in assignments(owner, name)), None)


def statements(owner: nn.Module) -> Iterator[tuple[str, str, ast.stmt]]:
    """Each simple statement in the methods that the user wrote, with its file and method."""
    for kind in type(owner).__mro__:
        for method, member in vars(kind).items():
            if not inspect.isfunction(member):
                continue
            code = getattr(inspect.unwrap(member), "__code__", member.__code__)
            if not is_model_file(code.co_filename):
                continue
            text = "".join(linecache.getlines(code.co_filename))
            if function := _functions(text).get(code.co_firstlineno):
                for node in ast.walk(function):
                    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr):
                        yield code.co_filename, method, node


@functools.lru_cache(maxsize=32)
def _functions(text: str) -> dict[int, ast.FunctionDef]:
    try:
        tree = ast.parse(text)
    except SyntaxError:  # The file has been edited since it was imported.
        return {}
    return {
        min([node.lineno, *(part.lineno for part in node.decorator_list)]): node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    }


def _sets(statement: ast.stmt, name: str) -> bool:
    targets: list[ast.expr] = []
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AnnAssign | ast.AugAssign):
        targets = [statement.target]
    elif isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        method = call.func.attr if isinstance(call.func, ast.Attribute) else ""
        if method.startswith("register_") and call.args:
            return isinstance(call.args[0], ast.Constant) and call.args[0].value == name
        if method.endswith("_") or method in _FILLERS:
            targets = [call.func]
    return any(
        isinstance(node, ast.Attribute) and node.attr == name and isinstance(node.value, ast.Name)
        for target in targets
        for node in ast.walk(target)
    )
