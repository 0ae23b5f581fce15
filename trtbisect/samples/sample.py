"""One run's worth of inputs, and a set of those."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trtbisect.core.arrays import Arrays, Shape, shapes_of, size_of
from trtbisect.samples.inputs import Inputs, batch_size
from trtbisect.system.store import ArrayStore, Stored


@dataclass(frozen=True, eq=False)
class Sample:
    label: str
    shapes: Mapping[str, Shape]
    batch: int | None
    load: Stored

    @classmethod
    def keep(cls, label: str, feeds: Arrays, inputs: Inputs, store: ArrayStore) -> "Sample":
        shapes = shapes_of(feeds)
        return cls(label, shapes, batch_size(inputs, shapes), store.keep(feeds))

    @property
    def size(self) -> int:
        return size_of(self.shapes)


@dataclass(frozen=True)
class SampleSet:
    samples: list[Sample]
    count: int
    """How many were supplied or generated, before any regrouping."""
    generated: bool
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The range of each generated input that holds data, as opposed to ids or a mask."""
    notes: tuple[str, ...] = ()
