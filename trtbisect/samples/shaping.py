"""The shapes that samples must have: the flags', completed by guesses that fit in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trtbisect.core.arrays import size_of
from trtbisect.graph.footprint import peak_activation_bytes
from trtbisect.graph.model import Model
from trtbisect.runtime.shapes import fixed_at
from trtbisect.samples.flags import trtexec_shapes
from trtbisect.samples.maker import Maker, Tried
from trtbisect.samples.profiles import Point, Profile
from trtbisect.samples.sizes import guesses
from trtbisect.system.memory import has_memory, require_memory
from trtbisect.system.store import ArrayStore

# Below this many input values, estimating the memory costs more than it can save.
_ESTIMATE_FROM = 1 << 12
# A guess that needs more is likely wrong, as a photo's size is for a latent image.
_PLAUSIBLE_ACTIVATIONS = 1 << 30


@dataclass(frozen=True)
class Shaping:
    model: Model
    profiles: Sequence[Profile]
    points: Sequence[Point]
    store: ArrayStore

    def allows(self, point: Point) -> bool:
        if self.profiles:
            return any(profile.holds(point) for profile in self.profiles)
        return not self.points or any(given.items() <= point.items() for given in self.points)

    def likeliest(self, given: Point, maker: Maker) -> tuple[Point, Tried | None]:
        """The first guess at which the graph runs plain noise. A lone one is not run."""
        candidates = guesses(given, maker.inputs, maker.roles, maker.flow)
        for point in self.with_room(candidates) if len(candidates) > 1 else ():
            if tried := maker.attempt(maker.plain(point), maker.combinations):
                return point, tried
        self.require_room(candidates[0])
        return candidates[0], None

    def with_room(self, points: Sequence[Point]) -> Iterator[Point]:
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
        if size_of(point) < _ESTIMATE_FROM or not has_memory(_bytes_needed(point, 0)):
            return 0
        return peak_activation_bytes(fixed_at(self.model, point))


def _bytes_needed(point: Point, activations: int) -> int:
    return max(12 * size_of(point), 2 * activations)
