"""BatchNormalization as TensorRT's parser sees it: one scale and one shift for each channel."""

from collections.abc import Callable, Sequence

import numpy as np

from trtbisect.core.arrays import Array
from trtbisect.core.precision import Precision
from trtbisect.core.rounding import narrow, narrow_constant, widen
from trtbisect.graph.model import Model, Node

# Rounding alone moves a scale by a few parts in a thousand, even where epsilon is subnormal.
_MISFOLDED = 0.01


def is_inference(node: Node) -> bool:
    training = node.attribute("training_mode") or any(node.outputs[1:])
    return node.op == "BatchNormalization" and not training


def folded(
    node: Node, parameters: Sequence[Array], store: Callable[[Array], Array] = np.asarray
) -> tuple[Array, Array]:
    """`store` rounds each step, for the parser folds in the type of the parameters."""
    scale, bias, mean, variance = map(widen, parameters)
    epsilon = store(np.array(node.attribute("epsilon", 1e-5), np.float32))
    with np.errstate(all="ignore"):
        factor = store(scale / np.sqrt(store(variance + epsilon)))
        return factor, store(bias - store(mean * factor))


def needs_wide_folding(node: Node, model: Model, precision: Precision) -> bool:
    """Whether its constant statistics give another result once they are in 16 bits."""
    if not is_inference(node) or not all(name in model.constants for name in node.inputs[1:]):
        return False
    parameters = [model.constants[name] for name in node.inputs[1:]]
    rounded = [narrow_constant(array, precision) for array in parameters]
    got = folded(node, rounded, lambda array: widen(narrow(np.asarray(array), precision)))
    factor, shift = folded(node, parameters)
    return not (
        np.allclose(got[0], factor, _MISFOLDED, precision.smallest_normal)
        and np.allclose(got[1], shift, _MISFOLDED, _MISFOLDED)
    )
