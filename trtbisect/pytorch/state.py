"""Record what a module remembers between calls, and put it back."""

import copy
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from trtbisect.pytorch.members import TORCH_OWN, all_modules, contents, plain_attributes, tensors_in

Key = tuple[str, str]
"""A module's path and the name of its attribute."""

_ABSENT = object()
_HOOK_TABLES = {name for name in TORCH_OWN if name.startswith("_forward")}


@dataclass(frozen=True)
class _Kept:
    value: Any
    clones: list[torch.Tensor]
    is_buffer: bool = False


def _changeable(value: Any) -> list[torch.Tensor]:
    return [
        tensor
        for tensor in tensors_in(value)
        if not isinstance(tensor, nn.Parameter)
        and not nn.parameter.is_lazy(tensor)
        and tensor.layout is torch.strided
    ]


def _shallow(value: Any) -> Any:
    return copy.copy(value) if type(value) in (list, dict, deque) else value


def _keep(value: Any, is_buffer: bool) -> _Kept:
    return _Kept(_shallow(value), [t.detach().clone() for t in _changeable(value)], is_buffer)


def _identical(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.shape == right.shape and bool(
        ((left == right) | (left.isnan() & right.isnan())).all()
    )


def _numbers(value: Any) -> list[Any]:
    return [repr(item) for _, item in contents(value) if isinstance(item, int | float | None)]


class State:
    """The buffers, attributes and hooks of every module. Parameters are assumed not to change."""

    def __init__(self, root: nn.Module) -> None:
        self.modules = all_modules(root)
        self._kept: dict[Key, _Kept] = {}
        for path, module in self.modules.items():
            for name, value in plain_attributes(module).items():
                self._kept[path, name] = _keep(value, is_buffer=False)
            for name, value in module._buffers.items():
                self._kept[path, name] = _keep(value, is_buffer=True)
        self._hooks = [
            (table, dict(table))
            for module in self.modules.values()
            for name, table in vars(module).items()
            if name in _HOOK_TABLES
        ]

    def differences(self, other: "State") -> list[Key]:
        absent = _Kept(_ABSENT, [])
        differing = []
        for key in self._kept | other._kept:
            mine, theirs = self._kept.get(key, absent), other._kept.get(key, absent)
            if (
                len(mine.clones) != len(theirs.clones)
                or _numbers(mine.value) != _numbers(theirs.value)
                or not all(map(_identical, mine.clones, theirs.clones))
            ):
                differing.append(key)
        return differing

    def restore(self, only: Collection[Key] | None = None) -> None:
        # A first call may add hooks and set a flag that says so. The two must go back together.
        for table, hooks in self._hooks:
            table.clear()
            table.update(hooks)
        for path, module in self.modules.items() if only is None else ():
            for name in plain_attributes(module):
                if (path, name) not in self._kept:
                    del vars(module)[name]
        for (path, name), kept in self._kept.items():
            if only is not None and (path, name) not in only:
                continue
            module = self.modules[path]
            (module._buffers if kept.is_buffer else vars(module))[name] = _shallow(kept.value)
            for tensor, clone in zip(_changeable(kept.value), kept.clones, strict=False):
                if not _identical(tensor, clone):
                    tensor.data = clone.clone()
