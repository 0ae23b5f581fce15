"""Build the set of samples that a verdict rests on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trtbisect.core.arrays import Arrays, size_of
from trtbisect.core.errors import listed
from trtbisect.graph.flow import Flow
from trtbisect.graph.footprint import peak_activation_bytes
from trtbisect.runtime.shapes import fixed_at
from trtbisect.samples.conform import rounded_to_inputs
from trtbisect.samples.flags import trtexec_shapes
from trtbisect.samples.generate import Generator, choose_roles, data_ranges, schedule
from trtbisect.samples.inputs import Inputs
from trtbisect.samples.profiles import Point, Profile
from trtbisect.samples.regroup import regroup, stretched
from trtbisect.samples.roles import Role
from trtbisect.samples.sample import Sample, SampleSet
from trtbisect.samples.sizes import guesses
from trtbisect.system.memory import has_memory, require_memory
from trtbisect.system.store import ArrayStore

# Below this many input values, estimating the memory costs more than it can save.
_ESTIMATE_FROM = 1 << 12
# A guess that needs more is likely wrong, as a photo's size is for a latent image.
_PLAUSIBLE_ACTIVATIONS = 1 << 30


@dataclass(frozen=True)
class Collector:
    flow: Flow
    inputs: Inputs
    half_inputs: Mapping[str, Any]
    profiles: Sequence[Profile]
    points: Sequence[Point]
    store: ArrayStore

    def supplied(self, kept: list[Sample], accepts: Callable[[Arrays], bool]) -> SampleSet:
        for point in self.points:
            self.require_room(point, inputs_only=True)
        samples = regroup(kept, self.inputs, self.profiles, self.points)
        self.require_room(max(samples, key=lambda sample: sample.size).shapes)
        reached: dict[bool, list[str]] = {True: [], False: []}
        for point in self.points:
            if not any(point.items() <= sample.shapes.items() for sample in samples):
                sample = stretched(samples, point, self.inputs)
                self.require_room(sample.shapes)
                runs = accepts(sample.load())
                samples += [sample] * runs
                reached[runs].append(trtexec_shapes(point))
        notes = (
            f"To test {listed(reached[True])}, a sample was cropped or repeated to that shape.",
            f"No sample fits the profile's shape {listed(reached[False])}, so it was not tested.",
        )
        shown = tuple(note for note, shapes in zip(notes, reached.values(), strict=True) if shapes)
        return SampleSet(samples, len(kept), generated=False, notes=shown)

    def generated(
        self,
        ranges: Mapping[str, tuple[float, float]],
        seed: int,
        plain: bool,
        accepts: Callable[[Arrays], bool],
    ) -> SampleSet:
        roles = choose_roles(self.inputs, self.flow, ranges, plain)
        points = [self._complete(point, roles, accepts) for point in self.points or [{}]]
        generator = Generator(self.inputs, roles, seed, plain)
        samples = [
            Sample.keep(
                f"generated sample {number} ({trtexec_shapes(point)})",
                rounded_to_inputs(generator.feeds(point), self.half_inputs),
                self.inputs,
                self.store,
            )
            for number, point in enumerate(schedule(points, self.inputs), 1)
        ]
        return SampleSet(samples, len(samples), True, data_ranges(roles, self.inputs))

    def _complete(
        self, given: Point, roles: Mapping[str, Role], accepts: Callable[[Arrays], bool]
    ) -> Point:
        candidates = guesses(given, self.inputs, roles, self.flow)
        if len(candidates) > 1:
            probe = Generator(self.inputs, roles, seed=0, plain=True)
            for point in self._with_room(candidates):
                if accepts(probe.feeds(point)):
                    return point
        # If none was accepted, this or the reference run reports why.
        self.require_room(candidates[0])
        return candidates[0]

    def _with_room(self, points: Sequence[Point]) -> Iterator[Point]:
        """Those that fit in memory, with the implausibly large ones last."""
        large = []
        for point in points:
            activations = self._activations(point)
            if not has_memory(_bytes_needed(point, activations)):
                continue
            if activations > _PLAUSIBLE_ACTIVATIONS:
                large.append(point)
            else:
                yield point
        yield from large

    def require_room(self, point: Point, inputs_only: bool = False) -> None:
        what, advice = f"Running {trtexec_shapes(point)}", "Use a smaller profile or sample."
        require_memory(_bytes_needed(point, 0), what, advice)
        if not inputs_only:
            require_memory(_bytes_needed(point, self._activations(point)), what, advice)

    def _activations(self, point: Point) -> int:
        if size_of(point) < _ESTIMATE_FROM:
            return 0
        return peak_activation_bytes(fixed_at(self.flow.model, point))


def _bytes_needed(point: Point, activations: int) -> int:
    return max(12 * size_of(point), 2 * activations)
