"""Decide which axes are dynamic, and at which shapes the export is traced and proved."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from trtbisect.core.arrays import Shape, size_of
from trtbisect.graph.model import Dimension
from trtbisect.pytorch.feeds import Feeds
from trtbisect.pytorch.program import Program
from trtbisect.pytorch.runner import ForwardError
from trtbisect.samples.inputs import Inputs
from trtbisect.samples.profiles import Point, resolve_point

BATCH = "batch"

_MOST_TRIES = 24

BatchAxes = Mapping[str, int]


@dataclass(frozen=True)
class Layout:
    inputs: Inputs
    """A dynamic axis has a name in place of its size."""
    points: list[Point]
    """The shapes that the user needs, the usual ones first."""
    other_batch: Point | None
    """If the user needs just one batch size, shapes with another."""
    refusal: ForwardError | None = None
    """Why torch itself takes no other batch size."""

    @property
    def traced_at(self) -> Point:
        """Exporters take an axis of size 1 for a constant, so this avoids those."""

        def ones(point: Point) -> int:
            return sum(point[n][axis] == 1 for n, axes in self.dynamic.items() for axis in axes)

        return min([*self.points, *filter(None, [self.other_batch])], key=ones)

    @property
    def dynamic(self) -> dict[str, dict[int, str]]:
        return {
            name: {
                axis: size for axis, size in enumerate(spec.shape or ()) if isinstance(size, str)
            }
            for name, spec in self.inputs.items()
        }

    def with_fixed_batch(self) -> "Layout":
        inputs = {
            name: replace(
                spec,
                shape=tuple(
                    usual if size == BATCH else size
                    for size, usual in zip(spec.shape or (), self.points[0][name], strict=True)
                ),
            )
            for name, spec in self.inputs.items()
        }
        return Layout(inputs, self.points, None)


def lay_out(feeds: Feeds, working: Point) -> Layout:
    """`working` has shapes that the model is known to run on."""
    batch_axes, refusal = _batch_axes(feeds, working)
    usual = [profile.opt for profile in feeds.profiles[:1]]
    given = [*usual, *(point for point in feeds.points if point not in usual)]
    points = [_completed(point, working, batch_axes) for point in given]
    sampled = sorted((sample.shapes for sample in feeds.samples), key=size_of)
    points = points or [working, *(p for p in sampled[:1] + sampled[-1:] if p != working)]
    flagged = {name for point in given for name in point}
    symbols: dict[tuple[int, tuple[int, ...]], str] = {}
    inputs = {}
    for name in sorted(feeds.inputs, key=lambda name: name not in flagged):
        seen = [point[name] for point in (*points, *([] if name in flagged else sampled))]
        shape: list[Dimension] = []
        for axis, sizes in enumerate(zip(*seen, strict=False)):
            if axis == batch_axes.get(name) and (not refusal or len(set(sizes)) > 1):
                shape.append(BATCH)
            elif len(set(sizes)) == 1:
                shape.append(sizes[0])
            else:
                # TensorRT requires axes of one name to be equal, so only a follower shares one.
                own = f"{name}_axis{axis}"
                leader = symbols.setdefault((axis, sizes[: len(points)]), own)
                shape.append(own if name in flagged or sampled else leader)
        inputs[name] = replace(
            feeds.inputs[name], shape=tuple(shape), batch_axis=batch_axes.get(name)
        )
    inputs = {name: inputs[name] for name in feeds.inputs}
    batches = {point[name][axis] for point in points for name, axis in batch_axes.items()}
    single = len(batches) == 1
    other = _rebatched(points[0], batch_axes) if single and not refusal else None
    layout = Layout(inputs, points, other, refusal if single else None)
    module = feeds.runner.module
    return _as_declared(layout, module) if isinstance(module, Program) else layout


def _as_declared(layout: Layout, program: Program) -> Layout:
    """A program is valid only for the shapes that it was exported for."""
    inputs = {}
    for (name, spec), fake in zip(layout.inputs.items(), program.inputs().values(), strict=True):
        shape = tuple(
            size if isinstance(size, int) else own if isinstance(own, str) else f"{name}_axis{axis}"
            for axis, (size, own) in enumerate(zip(fake.shape, spec.shape or (), strict=True))
        )
        inputs[name] = replace(spec, shape=shape)
    for point in layout.points:
        resolve_point(point, "The profile", inputs)
    batched = [spec for spec in inputs.values() if spec.batch_axis is not None]
    is_open = all(BATCH in (spec.shape or ()) for spec in batched)
    return Layout(inputs, layout.points, layout.other_batch if is_open else None)


def _batch_axes(feeds: Feeds, working: Point) -> tuple[BatchAxes, ForwardError | None]:
    """Axis 0 of the first input, and in the others whichever axis the model lets go with it."""
    ranked = sorted(filter(working.__getitem__, working), key=lambda name: len(working[name]) < 2)
    if not ranked:
        return {}, None
    lead = ranked[0]
    points = [working, *feeds.points]
    choices: list[list[int | None]] = [[0]]
    for name in ranked[1:]:
        shared = [point for point in points if name in point and lead in point]
        alike = [
            axis
            for axis in range(len(working[name]))
            if all(point[name][axis] == point[lead][0] for point in shared)
        ]
        choices.append([*alike, None])
    tried = []
    for choice in itertools.islice(itertools.product(*choices), _MOST_TRIES):
        axes = {name: axis for name, axis in zip(ranked, choice, strict=True) if axis is not None}
        try:
            feeds.runner.run(feeds.at(_rebatched(working, axes)))
            return axes, None
        except ForwardError as error:
            tried.append((axes, error))
    return tried[0]


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _rebatched(point: Point, axes: BatchAxes) -> Point:
    size = 3 if any(point[name][axis] == 2 for name, axis in axes.items()) else 2
    return {**point, **{name: _with_size(point[name], axis, size) for name, axis in axes.items()}}


def _completed(point: Point, working: Point, batch_axes: BatchAxes) -> Point:
    """An input that the flags leave out follows one that they name, as a mask follows its ids."""
    batch = next((point[name][axis] for name, axis in batch_axes.items() if name in point), None)
    completed = {}
    for name, shape in working.items():
        for axis, size in enumerate(shape):
            leaders = [
                other
                for other in point
                if working[other][axis : axis + 1] == (size,) and axis != batch_axes.get(other)
            ]
            if axis == batch_axes.get(name):
                shape = _with_size(shape, axis, batch or size)
            elif leaders:
                shape = _with_size(shape, axis, point[leaders[0]][axis])
        completed[name] = point.get(name, shape)
    return completed
