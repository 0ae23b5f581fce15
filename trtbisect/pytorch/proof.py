"""Prove an export: onnxruntime must give what torch gives, at every shape and on fresh values."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from trtbisect.core.arrays import Arrays
from trtbisect.core.errors import first_line
from trtbisect.core.findings import figure
from trtbisect.core.precision import Precision
from trtbisect.core.score import Score
from trtbisect.core.sessions import literal_options
from trtbisect.graph.flow import Flow
from trtbisect.graph.passes.normalize import normalized
from trtbisect.graph.read import read_model
from trtbisect.judge.allowances.reruns import reruns
from trtbisect.judge.judge import Expected, Judge
from trtbisect.judge.tensors import judged_tensors
from trtbisect.reference.prepared import typed

# fp32 noise around a result that should be zero.
_NEGLIGIBLE = 1e-6


class Prover:
    def __init__(self, path: Path, limit: float) -> None:
        self._limit = limit
        self.flow = Flow(normalized(typed(read_model(path)[0])))
        options = literal_options()
        options.enable_cpu_mem_arena = False
        self._session: Any = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def check(self, feeds: Arrays, wanted: Arrays) -> Score:
        """Its `problem` says why it fails, if it does."""
        try:
            got = dict(zip(wanted, self._session.run(list(wanted), feeds), strict=True))
        except Exception as error:
            reason = first_line(error).rpartition("Status Message: ")[2].rstrip(". ")
            node = str(error).partition("Name:'")[2].partition("'")[0]
            return Score.failing(f"onnxruntime fails{f' at {node!r}' if node else f' ({reason})'}")
        flow, model = self.flow, self.flow.model
        wanted = {name: np.asarray(array, got[name].dtype) for name, array in wanted.items()}
        tensors = {tensor.name: tensor for tensor in judged_tensors(flow, model.graph.nodes, False)}
        wanted = {name: array for name, array in wanted.items() if name in tensors}
        judge = Judge(flow, list(tensors.values()), Precision.FP16, self._limit)
        zeros = [
            n for n, a in wanted.items() if a.dtype.kind == "f" and np.all(abs(a) < _NEGLIGIBLE)
        ]
        judge.learn(expected := Expected(lambda: wanted, residues=zeros))
        score = judge.score(got, expected, reruns(model, judge.near_ties, feeds, 0, {}))
        if score.passes(self._limit):
            return score
        how = f"has {score.problem}" if score.problem else f"differs by {figure(score.error)}"
        return replace(score, problem=f"{score.tensor!r} {how}, compared with torch")
