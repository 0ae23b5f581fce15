"""Which rows of the importers' table bear on a node."""

from collections.abc import Callable

from trtbisect.core.precision import Precision
from trtbisect.graph.flow import sequence_lengths
from trtbisect.graph.model import Model, Node
from trtbisect.platforms.tensorrt import Behaviour, Effect, Row

FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS = 13


def quirk(
    behaviour: Behaviour,
    effect: Effect,
    node: Node,
    model: Model,
    precision: Precision | None = None,
) -> Row | None:
    for row in () if node.domain else behaviour.rows(effect, node.op):
        if row.get("precision", precision) != precision:
            continue
        if "name" in row and node.attribute(row["name"]) != _encoded(row["found"]):
            continue
        if "when" not in row or _TESTS[row["when"]](node, model):
            return row
    return None


def missing_states(node: Node) -> list[int]:
    """The positions of the initial states that a recurrent layer leaves out."""
    positions = (5, 6) if node.op == "LSTM" else (5,)
    return [index for index in positions if not any(node.inputs[index : index + 1])]


def softmax_axes(node: Node, opset: int, rank: int) -> tuple[int, ...]:
    if opset >= FIRST_OPSET_WITH_ONE_SOFTMAX_AXIS:
        return (node.attribute("axis", -1),)
    return tuple(range(node.attribute("axis", 1) % rank, rank))


def _encoded(value: object) -> object:
    return value.encode() if isinstance(value, str) else value


def _open_ended(clip: Node, model: Model) -> bool:
    """A constant lower bound alone makes another kind of layer, which is sound."""
    low, high = (*clip.inputs, "", "")[1:3]
    return not low or not (high or low in model.constants)


def _per_axis(node: Node, model: Model) -> bool:
    return any(size != 1 for size in model.type_of(node.inputs[1]).shape or ())


_TESTS: dict[str, Callable[[Node, Model], bool]] = {
    "has_lengths": lambda node, _: bool(sequence_lengths(node)),
    "no_initial_state": lambda node, _: bool(missing_states(node)),
    "one_sided": lambda node, _: (
        not (node.attribute("detect_negative", 1) and node.attribute("detect_positive", 1))
    ),
    "open_ended": _open_ended,
    "per_axis": _per_axis,
    "scaled": lambda node, _: node.attribute("alpha", 1) != 1 or node.attribute("beta", 1) != 1,
}
