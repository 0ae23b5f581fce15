"""Explain why the graph cannot run a sample even in fp32."""

from collections.abc import Iterable

from trtbisect.core.arrays import Arrays
from trtbisect.core.errors import InputError
from trtbisect.graph.model import Node
from trtbisect.reference.prepared import PreparedModel
from trtbisect.runtime.kernels import KernelError
from trtbisect.samples.sample import Sample


class BakedBatch(InputError):
    def __init__(self, node: str, message: str) -> None:
        super().__init__(message)
        self.node = node


def explain_failure(error: KernelError, sample: Sample, prepared: PreparedModel) -> InputError:
    node = error.node
    baked = _baked_batch(node.outputs, sample, prepared) if node.op != "Gather" else None
    return baked or InputError(
        f"The model cannot run {sample.label}, even in fp32: the {node.op} {node.name!r} fails "
        f"({error}). Give shapes or inputs that it accepts, with --shapes, --val-range or --inputs."
    )


def check_batch_survives(results: Arrays, sample: Sample, prepared: PreparedModel) -> None:
    """A Reshape to [1, -1] runs at any batch size, but folds all rows into one."""
    symbols = {
        spec.shape[spec.batch_axis]
        for spec in prepared.inputs.values()
        if spec.shape and spec.batch_axis is not None and spec.fixed_batch is None
    }
    for name in results.keys() & set(prepared.model.graph.outputs):
        declared, shape = prepared.declared_outputs[name].shape, results[name].shape
        promised = bool(declared and shape and declared[0] in symbols - {None})
        if (
            promised
            and shape[0] != sample.batch
            and (baked := _baked_batch([name], sample, prepared))
        ):
            raise baked


def _baked_batch(
    values: Iterable[str], sample: Sample, prepared: PreparedModel
) -> InputError | None:
    flow = prepared.flow
    makers = {flow.producer[v].name for v in flow.upstream(values) if v in flow.producer}
    for name in flow.in_order(makers):
        node = flow.nodes[name]
        if (size := _fixed_batch(node, prepared)) and sample.batch not in (None, size):
            target = prepared.model.constants[node.inputs[1]].tolist()
            return BakedBatch(
                name,
                f"The Reshape {name!r} has batch size {size} baked into its shape {target}, so the "
                f"model cannot run a batch of {sample.batch}. Export it with a dynamic batch axis "
                f"(reshape to x.shape[0] or -1), or keep the profile at batch {size}.",
            )
    return None


def _fixed_batch(node: Node, prepared: PreparedModel) -> int | None:
    """The leading size that a Reshape forces on a tensor whose leading size is open."""
    if node.op != "Reshape" or node.inputs[0] not in prepared.flow.varying:
        return None
    target = prepared.model.constants.get(node.inputs[1])
    source = prepared.model.type_of(node.inputs[0]).shape
    if target is None or not target.size or target[0] <= 0:
        return None
    return None if source and isinstance(source[0], int) else int(target[0])
