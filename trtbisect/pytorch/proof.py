"""Prove an export: onnxruntime must give what torch gives, at every shape and on fresh values."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from trtbisect.core.arrays import Array, Arrays, relative_error, shape_text
from trtbisect.core.errors import first_line
from trtbisect.core.findings import figure
from trtbisect.core.sessions import literal_options
from trtbisect.graph import ops
from trtbisect.graph.flow import Flow
from trtbisect.graph.read import read_model

# fp32 noise around a result that should be zero.
_NEGLIGIBLE = 1e-6
_SELECTIONS = ops.BY_SCORE | {"NonMaxSuppression"}


@dataclass(frozen=True)
class Verdict:
    error: float = 0.0
    problem: str | None = None
    near_tie: bool = False
    """The difference lies behind a selection, which may break ties either way."""


class Prover:
    def __init__(self, path: Path, limit: float) -> None:
        self._limit = limit
        self.flow = Flow(read_model(path)[0])
        chosen = (n.outputs[-1] for n in self.flow.nodes.values() if n.op in _SELECTIONS)
        self._selected = self.flow.downstream(chosen)
        options = literal_options()
        options.enable_cpu_mem_arena = False
        self._session: Any = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def check(self, feeds: Arrays, expected: Arrays) -> Verdict:
        try:
            results = self._session.run(list(expected), feeds)
        except Exception as error:
            reason = first_line(error).rpartition("Status Message: ")[2].rstrip(". ")
            node = str(error).partition("Name:'")[2].partition("'")[0]
            return Verdict(
                problem=f"onnxruntime fails{f' at {node!r}' if node else f' ({reason})'}"
            )
        worst, near_tie = 0.0, False
        for (name, wanted), got in zip(expected.items(), results, strict=True):
            if got.shape != wanted.shape:
                shapes = f"{shape_text(got.shape)}, and {shape_text(wanted.shape)} in torch"
                return Verdict(problem=f"{name!r} has the shape {shapes}")
            difference = _difference(got, wanted)
            if difference <= self._limit:
                worst = max(worst, difference)
            elif name in self._selected:
                near_tie = True
            else:
                return Verdict(difference, f"{name!r} differs from torch by {figure(difference)}")
        return Verdict(worst, near_tie=near_tie)


def _difference(got: Array, wanted: Array) -> float:
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    error = relative_error(got, wanted) if wanted.size else 0.0
    tiny = error > 1e-4 and np.allclose(got, wanted, rtol=0, atol=_NEGLIGIBLE)
    return 0.0 if tiny else error
