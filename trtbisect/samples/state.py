"""Find the outputs that a caller feeds back in: a key-value cache, or a recurrent state."""

import re
from collections.abc import Iterator

from trtbisect.graph import ops
from trtbisect.graph.flow import Flow
from trtbisect.graph.model import Model
from trtbisect.samples.clues import MOVES

_TENSES = {"past", "present", "prev", "previous", "next", "new", "old", "updated"}
_SIDES = {"in", "input", "out", "output"}
_STATE_NAME = re.compile(r"(?i)state|cache|past|prev|mem|(^|[^a-z])[hc]x?($|[^a-z])")
_HELPER_NAME = re.compile(r"(?i)mask|pos|len")
# As in h0 and hn, state and stateN, r1i and r1o.
_ENDINGS = (("", ""), ("", "n"), ("0", "n"), ("0", "1"), ("i", "o"))


def fed_back(flow: Flow) -> dict[str, str]:
    """For each input that is a state, the output that holds its next value."""
    model = flow.model
    stems = {_stem(name): name for name in model.graph.outputs}
    pairs: dict[str, str] = {}
    for index, name in enumerate(model.graph.inputs):
        leads = index == 0 and not _STATE_NAME.search(name)
        for output in () if leads else (*_by_name(name, stems), *_by_graph(name, flow)):
            if can_feed(output, name, model) and output not in pairs.values():
                pairs[name] = output
                break
    drivers = (
        name
        for name in model.graph.inputs
        if name not in model.defaults and not _HELPER_NAME.search(name)
    )
    if pairs and all(name in pairs for name in drivers):
        del pairs[next(iter(pairs))]  # Something must bring new data at each step.
    return pairs


def can_feed(output: str, name: str, model: Model) -> bool:
    made, taken = model.type_of(output).shape, model.type_of(name).shape
    if not (model.is_float(name) and model.is_float(output)) or taken is None:
        return False
    if made is None:
        return True
    return len(made) == len(taken) and all(
        a == b
        for a, b in zip(made, taken, strict=True)
        if isinstance(a, int) and isinstance(b, int)
    )


def _stem(name: str) -> str:
    spaced = re.sub(r"key_?values?", "", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    words = re.findall(r"[a-z]+|[0-9]+", spaced)
    stem = "".join(word for word in words if word not in _TENSES | _SIDES)
    # "past" and "present" make a pair, while "input_1" and "output_1" do not.
    return stem if re.search("[a-z]", stem) or _TENSES & set(words) else f"\0{name}"


def _by_name(name: str, stems: dict[str, str]) -> Iterator[str]:
    stem = _stem(name)
    for ending, other in _ENDINGS:
        if stem.endswith(ending) and (found := stems.get(stem.removesuffix(ending) + other)):
            yield found


def _by_graph(name: str, flow: Flow) -> Iterator[str]:
    """The last state of a recurrent layer that it starts, or itself with something appended."""
    same = flow.downstream([name], lambda node: node.op in MOVES - {"Concat"})
    results = []
    for node in (node for value in sorted(same) for node in flow.consumers(value)):
        if node.op in ops.RECURRENT:
            states = zip(node.inputs[5:7], node.outputs[1:], strict=False)
            results += [last for first, last in states if first in same and last]
        elif node.op == "Concat" and node.inputs[0] == name:
            # A cache is also read further on, which tells it from a mere joining of inputs.
            results += [out for out in node.outputs if flow.consumers(out)]
    moved = flow.downstream(results, lambda node: node.op in MOVES)
    return (output for output in flow.model.graph.outputs if output in moved)
