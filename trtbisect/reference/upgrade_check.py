"""The reference is the user's file, so a graph that was upgraded must be shown to equal it."""

from dataclasses import replace

from trtbisect.backends.protocol import Job
from trtbisect.core.errors import InputError
from trtbisect.core.score import AIM
from trtbisect.graph.passes.normalize import computing_only
from trtbisect.judge.judge import Expected, Judge
from trtbisect.reference.prepared import PreparedModel
from trtbisect.runtime.kernels import KernelError
from trtbisect.runtime.support import runnable_nodes, with_runtime_types
from trtbisect.runtime.walk import Executor


def check_upgrade(prepared: PreparedModel, judge: Judge, job: Job, expected: Expected) -> None:
    if prepared.before_upgrade is None:
        return
    model, lacking = with_runtime_types(prepared.before_upgrade)
    nodes = runnable_nodes(model, lacking)
    made = [name for node in nodes for name in node.outputs if name in judge.tensors]
    model = computing_only(replace(model, graph=replace(model.graph, nodes=nodes)), made)
    try:
        score = judge.score(Executor(model).walk(job.feeds(), job.seed), expected)
    except KernelError as error:
        raise InputError(
            f"The {error.node.op} {error.node.name!r} fails even in fp32 ({error}). "
            "Export the model again."
        ) from error
    if not score.passes(AIM * AIM * judge.tolerance):
        old, new = model.opsets[""], prepared.model.opsets[""]
        raise InputError(
            f"The model needs opset {new}, and upgrading it from opset {old} changes "
            f"{score.tensor!r}. Export it with opset {new}."
        )
