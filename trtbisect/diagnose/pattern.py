"""What does the failure in a sweep go with?"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from trtbisect.core.results import Cell
from trtbisect.core.score import Score


@dataclass(frozen=True)
class Observation:
    cell: Cell
    score: Score
    row_shapes: str
    """The shapes apart from the batch size."""
    some_samples_pass: bool
    depends_on_place: bool


def describe(observations: Sequence[Observation]) -> tuple[str | None, str]:
    """A keyword and a sentence."""
    failing = [item for item in observations if not item.cell.ok]
    if not failing:
        return None, "Every cell passes."
    first = min(item.cell.batch for item in failing)

    def differs_within(group: Callable[[Observation], Hashable]) -> bool:
        verdicts = defaultdict(set)
        for item in observations:
            verdicts[group(item)].add(item.cell.ok)
        return any(len(seen) > 1 for seen in verdicts.values())

    if any(item.depends_on_place for item in failing):
        follows, text = "position", "a row's result depends on its place or neighbours in the batch"
    elif differs_within(lambda item: (item.cell.batch, item.row_shapes)):
        names = ", ".join(dict.fromkeys(item.cell.profile for item in failing))
        follows, text = "profile", f"the failure follows the profile ({names})"
    elif differs_within(lambda item: item.row_shapes):
        follows, text = "batch", "the failure follows the batch size"
    elif len(failing) < len(observations):
        follows, text = "shape", f"the failure follows the shape, first at {failing[0].cell.shapes}"
    elif any(item.some_samples_pass for item in failing):
        follows, text = "samples", "the failure follows certain samples, not the batch size"
    else:
        follows, text = (
            "everything",
            "every sample fails in every cell, so it is not the batch size",
        )
    return follows, f"Batch {first} is the first to fail; {text}."
