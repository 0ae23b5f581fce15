"""What each TensorRT release can do, and so how a request becomes a build."""

import re
from dataclasses import dataclass

from trtbisect.core.candidate import FP32, PLAIN, Candidate
from trtbisect.core.errors import InputError
from trtbisect.core.options import Options
from trtbisect.core.plan import Pins
from trtbisect.core.precision import Precision
from trtbisect.core.results import BackendInfo
from trtbisect.core.rounding import PRECISIONS
from trtbisect.core.version import VERSION
from trtbisect.graph.passes.convert import Converter

# Before 8.4 the default is 16 MiB in trtexec and nothing in Python, which few models can build in.
_OLD_DEFAULT_WORKSPACE = 1024.0


@dataclass(frozen=True)
class Recipe:
    strong: bool
    model: Candidate
    """The file that the builder reads."""
    flag: Precision | None = None
    """The 16-bit type that a weakly typed builder may choose."""
    layers: Pins = frozenset()
    """The nodes whose layers must stay in fp32."""
    tf32: bool = False
    workspace: float | None = None


@dataclass(frozen=True)
class Release:
    version: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> "Release":
        return cls(tuple(map(int, re.findall(r"\d+", text)[:3])))

    def __str__(self) -> str:
        return f"TensorRT{'-RTX' * self.is_rtx} {self.number}"

    @property
    def number(self) -> str:
        return ".".join(map(str, self.version))

    @property
    def is_rtx(self) -> bool:
        """TensorRT-RTX counts from 1, and has the interface of TensorRT 11."""
        return self.version < (4,)

    def since(self, *version: int) -> bool:
        return self.is_rtx or self.version >= version

    def typing(self, options: Options) -> str:
        """How pins are applied. Refuses options that this release cannot honour."""
        if not self.since(8):
            raise InputError(f"{self} is too old. Use TensorRT 8.0 or later.")
        if options.precision is Precision.BF16 and not self.since(9):
            raise InputError(f"{self} has no bf16. Use --fp16, or TensorRT 10 or later.")
        if options.typing == "strong" and not self.since(9):
            raise InputError(f"{self} has no strong typing. Leave out --typing strong.")
        if options.typing == "weak" and self.since(11):
            raise InputError(f"{self} has no weak typing. Leave out --typing weak.")
        if options.typing == "auto":
            return "strong" if self.since(10) else "weak"
        return options.typing

    def recipe(self, options: Options, converter: Converter, candidate: Candidate) -> Recipe:
        strong = self.typing(options) == "strong"
        workspace = options.workspace or (None if self.since(8, 4) else _OLD_DEFAULT_WORKSPACE)
        # Only the plain engine keeps trtexec's default, for TF32 has no more digits than fp16.
        plain = candidate == PLAIN
        if strong and (self.since(11) or not plain):
            return Recipe(True, candidate, tf32=plain, workspace=workspace)
        # 16-bit bindings need the builder's flag.
        if candidate == FP32 and not PRECISIONS.keys() & converter.io_types.values():
            return Recipe(False, FP32, workspace=workspace)
        layers = converter.in_fp32(candidate)
        return Recipe(False, FP32, converter.precision, layers, plain, workspace)


def identity(info: BackendInfo, options: Options, *more: object) -> str:
    """Everything about a backend that could change a result."""
    return repr((VERSION, info, options.precision.value, options.workspace, options.ssh, *more))
