"""Find Reshapes that cannot take what they get at one set of input shapes."""

import math
from collections.abc import Iterator, Mapping

from trtbisect.core.arrays import Shape, shape_text
from trtbisect.core.findings import Cause, Finding
from trtbisect.core.precheck_results import Obstacle
from trtbisect.graph.model import Model
from trtbisect.readiness.obstacles import obstacle
from trtbisect.runtime.shapes import known_shape
from trtbisect.samples.flags import trtexec_shapes


def impossible_reshapes(
    model: Model, fixed: Model, shapes: Mapping[str, Shape]
) -> Iterator[Finding]:
    """`fixed` is `model` at these shapes."""
    for node in fixed.graph.nodes:
        if node.op != "Reshape" or node.domain or len(node.inputs) < 2:
            continue
        source, target = known_shape(fixed.type_of(node.inputs[0])), node.inputs[1]
        if source is None or target not in fixed.constants:
            continue
        wanted = fixed.constants[target].reshape(-1).tolist()
        if not _fits(source, wanted, bool(node.attribute("allowzero"))):
            symbolic = model.type_of(node.inputs[0]).shape
            batch = symbolic and wanted and not isinstance(symbolic[0], int) and wanted[0] > 0
            baked = bool(batch and wanted[0] != source[0])
            what = f"batch size {wanted[0]}" if baked else "a size"
            yield obstacle(
                Cause.BAKED_BATCH if baked else Obstacle.PROFILE,
                f"The Reshape {node.name!r} has {what} baked into its shape {wanted}, so it cannot "
                f"take the {shape_text(source)} that it gets for {trtexec_shapes(shapes)}.",
                "Export with that axis dynamic (reshape to x.shape[0] or -1), or keep the profile "
                "at the size that the model was exported with.",
                node,
            )


def _fits(source: Shape, target: list[int], allow_zero: bool) -> bool:
    sizes = [
        source[axis] if size == 0 and not allow_zero and axis < len(source) else size
        for axis, size in enumerate(target)
    ]
    volume, given = math.prod(source), math.prod(size for size in sizes if size != -1)
    return (given == 0 or volume % given == 0) if -1 in sizes else volume == given
