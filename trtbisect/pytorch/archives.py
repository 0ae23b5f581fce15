"""Open TorchScript and .pt2 files, refusing those that would run more than tensor operators.

torch.jit.load unpickles only TorchScript classes, but it runs their `__setstate__`, and TorchScript
has operators that read and write files. torch.export.load trusts its file completely: it unpickles,
loads compiled libraries, evaluates size expressions and guards, and pastes names into Python code.
"""

import ast
import io
import json
import pickle
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from trtbisect.core.errors import InputError, TrtbisectError
from trtbisect.pytorch.checkpoints import load_plain
from trtbisect.pytorch.places import error_text
from trtbisect.system.memory import require_memory

_FILE_ACCESS = re.compile(
    rb"(?:(?<!\bself)\.(?:\s|\\|#[^\n]*\n)*|getattr\([^\n]*[\"'])(save|from_file)\b"
)
_GPU = re.compile(rb'(?<=torch\.device\()"cuda(:\d+)?"')
_OPERATOR = re.compile(
    r"torch\.ops\.(?!\w+\.(save|from_file)\b)(?!.*\.__(?!i?(and|x?or|[lr]shift)__\b))"
    r"(higher_order\.\w+|\w+\.\w+\.\w+)|torch\._?sym_\w+|math\.(trunc|floor|ceil)"
    r"|_operator\.(eq|ne|[lg][et]|neg|pos|mul|add|sub|(floor|true)div|mod|pow|and_|or_|[lr]shift"
    r"|getitem)"
)
_NAME = re.compile(r"[\w .+/-]*")
_SIZE_FUNCTION = re.compile(r"[A-Z][A-Za-z]*|floor|ceiling")
_SIZE_SYNTAX = (
    *(ast.Expression, ast.Call, ast.keyword, ast.Name, ast.Load, ast.Constant, ast.Tuple),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
)
_COPIED = re.compile(
    r"archive_format|archive_version|byteorder|version|\.data/\w+"
    r"|data/(weights/weight|constants/tensor)_\d+"
)
_PICKLED = re.compile(r"data/(weights|constants|sample_inputs)/model\.pt|serialized_\w+\.pt")
_DESCRIBING = re.compile(
    r"models/model\.json|serialized_exported_program\.json|data/\w+/model_\w+_config\.json"
)


class _Unsafe(Exception):
    """Says what the file holds."""


@contextmanager
def _opening(path: Path, kind: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            require_memory(3 * size, f"Opening {path}", "Use a machine with more memory.")
            yield archive
    except _Unsafe as error:
        raise InputError(
            f"{path} holds {error}, so opening it could run code or touch files. "
            "Pass the model's own code instead, as net.py:build with --weights."
        ) from error
    except TrtbisectError:
        raise
    except Exception as error:
        raise InputError(
            f"torch {torch.__version__} cannot open {path} as {kind} ({error_text(error)}). "
            "Save it again with this version of torch, or pass its code as net.py:build."
        ) from error


def open_script(path: Path) -> torch.jit.ScriptModule:
    """torch sees only a copy, whose code was checked and moved to the CPU."""
    copy = io.BytesIO()
    with _opening(path, "TorchScript") as archive:
        with zipfile.ZipFile(copy, "w") as checked:
            for name in dict.fromkeys(archive.namelist()):
                data = archive.read(name)
                checked.writestr(
                    name, _checked_code(data) if name.lower().endswith(".py") else data
                )
        copy.seek(0)
        return torch.jit.load(copy, map_location="cpu")


def _checked_code(code: bytes) -> bytes:
    if found := _FILE_ACCESS.search(code):
        raise _Unsafe(f"a call of torch.{found[1].decode()}")
    # Tracing on a GPU writes it into the code. The padding keeps the source map in step.
    return _GPU.sub(lambda device: b'"cpu"'.ljust(len(device[0])), code)


def open_program(path: Path, folder: Path) -> torch.export.ExportedProgram:
    """torch sees only a copy in `folder`, of the parts that were checked and moved to the CPU."""
    copy = folder / "checked.pt2"
    with _opening(path, "an exported program") as archive:
        with zipfile.ZipFile(copy, "w") as checked:
            _copy_checked(archive, checked)
        program = torch.export.load(copy)
    copy.unlink()
    return program


def _copy_checked(archive: zipfile.ZipFile, checked: zipfile.ZipFile) -> None:
    # Before torch 2.8 the members had no common folder.
    old = "serialized_exported_program.json" in archive.namelist()
    for member in dict.fromkeys(archive.namelist()):
        name = member if old else member.partition("/")[2]
        target = name if old else f"program/{name}"
        if name.startswith("data/aotinductor/"):
            raise _Unsafe("compiled AOTInductor libraries")
        if _DESCRIBING.fullmatch(name):
            checked.writestr(target, json.dumps(_checked(json.loads(archive.read(member)))))
        elif _PICKLED.fullmatch(name):
            checked.writestr(target, _plain_pickle(archive.read(member)))
        elif _COPIED.fullmatch(name):
            with archive.open(member) as source, checked.open(target, "w", force_zip64=True) as to:
                shutil.copyfileobj(source, to)


def _plain_pickle(data: bytes) -> bytes:
    if not data:
        return data
    saved = io.BytesIO()
    try:
        torch.save(load_plain(io.BytesIO(data)), saved)
    except pickle.UnpicklingError as error:
        raise _Unsafe("pickled objects other than tensors") from error
    return saved.getvalue()


def _checked(value: Any, key: str = "", in_node: bool = False) -> Any:
    """A part of the program's JSON, with its devices set to the CPU and its guards left out."""
    if key in ("device", "as_device") and isinstance(value, dict) and "type" in value:
        return {"type": "cpu", "index": None}
    if key == "guards_code" and isinstance(value, list):
        return []
    if (key == "use_pickle" and value) or key in ("__enum__", "default_factory_module"):
        raise _Unsafe("pickled or imported Python objects")
    if isinstance(value, list):
        return [_checked(item, key, in_node) for item in value]
    if isinstance(value, dict):
        if key == "metadata" and all(isinstance(item, str) for item in value.values()):
            return {
                name: value[name]
                for name in ("stack_trace", "nn_module_stack", "torch_fn")
                if name in value
            }
        in_node = "target" in value or (in_node and key != "graph")
        return {_name(name): _checked(item, name, in_node) for name, item in value.items()}
    if isinstance(value, str):
        _check_text(value, key, in_node)
    return value


def _check_text(text: str, key: str, in_node: bool) -> None:
    if key in ("target", "as_operator"):
        if not _OPERATOR.fullmatch(text):
            raise _Unsafe(f"a call of {text[:80]!r}")
    elif key == "expr_str":
        _check_size(text)
    elif key in ("in_spec", "out_spec", "context") and text[:1] in ("[", "{", '"'):
        _checked(json.loads(text))
    elif not (in_node and key in ("as_string", "as_strings")):  # Those are quoted properly.
        _name(text)


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise _Unsafe(f"the name {text[:80]!r}, which torch would paste into Python code")
    return text


def _check_size(expression: str) -> None:
    for node in ast.walk(ast.parse(expression, mode="eval")):
        plain = isinstance(node, _SIZE_SYNTAX)
        if isinstance(node, ast.Call):
            plain = isinstance(node.func, ast.Name) and bool(_SIZE_FUNCTION.fullmatch(node.func.id))
        elif isinstance(node, ast.Name):
            plain = bool(
                re.fullmatch(r"[a-z]{1,3}\d+|true|false|(int_)?oo", node.id)
                or _SIZE_FUNCTION.fullmatch(node.id)
            )
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            plain = bool(re.fullmatch(r"[a-z]{1,3}\d+|[-+.\de]+", node.value))
        if not plain:
            raise _Unsafe(f"the size expression {expression[:80]!r}")
