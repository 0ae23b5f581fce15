"""Optimisation profiles, checked against the model's inputs."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from trtbisect.core.arrays import Shape, shape_text
from trtbisect.core.errors import InputError, listed
from trtbisect.core.options import Shapes
from trtbisect.samples.flags import matching, parse_shapes
from trtbisect.samples.inputs import Inputs, unknown_input

Point = Mapping[str, Shape]
"""One concrete shape for each of some inputs."""

_FLAGS = ("--minShapes", "--optShapes", "--maxShapes")


@dataclass(frozen=True)
class Profile:
    min: Point
    opt: Point
    max: Point

    @property
    def points(self) -> tuple[Point, Point, Point]:
        return self.min, self.opt, self.max

    def holds(self, point: Point) -> bool:
        return all(
            _at_most(self.min[name], shape) and _at_most(shape, self.max[name])
            for name, shape in point.items()
            if name in self.opt
        )

    def __str__(self) -> str:
        return ", ".join(f"{name} {self.span_text(name)}" for name in self.opt)

    def span_text(self, name: str) -> str:
        return "..".join(dict.fromkeys(map(shape_text, (self.min[name], self.max[name]))))

    @classmethod
    def spanning(cls, seen: Sequence[Point], usual: Point, inputs: Inputs) -> "Profile":
        span = cls({}, {}, {}).completed(inputs, seen)
        return cls(span.min, {name: usual[name] for name in span.opt}, span.max)

    def completed(self, inputs: Inputs, seen: Iterable[Point]) -> "Profile":
        """For just the dynamic inputs; those that it leaves out span the shapes in `seen`."""
        low, opt, high = map(dict, self.points)
        seen = [point for point in seen if self.holds(point)]
        for name in (name for name in inputs if inputs[name].dynamic and name not in opt and seen):
            axes = list(zip(*(point[name] for point in seen), strict=False))
            low[name], high[name] = tuple(map(min, axes)), tuple(map(max, axes))
            at_opt = (p for p in seen if all(p[key] == self.opt[key] for key in self.opt))
            opt[name] = next(at_opt, seen[-1])[name]
        kept = [name for name in opt if inputs[name].dynamic]
        return Profile(*({name: point[name] for name in kept} for point in (low, opt, high)))


def _at_most(left: Shape, right: Shape) -> bool:
    return len(left) == len(right) and all(a <= b for a, b in zip(left, right, strict=True))


def _each(shapes: Shapes | Sequence[Shapes] | None) -> Sequence[Shapes]:
    return [shapes] if isinstance(shapes, str | Mapping) else shapes or []


def resolve_point(shapes: Shapes, flag: str, inputs: Inputs) -> dict[str, Shape]:
    point: dict[str, Shape] = {}
    parsed = parse_shapes(shapes, flag)
    # An exact name beats a wildcard, so wildcards go first.
    for pattern in sorted(parsed, key=lambda name: name in inputs):
        if not pattern and len(inputs) != 1:
            raise InputError(f"{flag} needs a name before the shape: one of {listed(inputs)}.")
        if not (names := matching(pattern, inputs)):
            raise unknown_input(pattern, flag, inputs)
        for name in names:
            inputs[name].check(parsed[pattern], flag)
            point[name] = parsed[pattern]
    return point


def resolve_profiles(
    inputs: Inputs,
    bounds: Sequence[Shapes | Sequence[Shapes] | None],
    shapes: Shapes | Sequence[Shapes] | None,
) -> tuple[list[Profile], list[Point]]:
    """The profiles that the min, opt and max flags describe, and every point to test."""
    columns = [
        [resolve_point(entry, flag, inputs) for entry in _each(given)]
        for given, flag in zip(bounds, _FLAGS, strict=True)
    ]
    if len({len(column) for column in columns} - {0}) > 1:
        raise InputError(f"Give {', '.join(_FLAGS)} the same number of times: once per profile.")
    extra = [resolve_point(entry, "--shapes", inputs) for entry in _each(shapes)]
    rows = itertools.zip_longest(*columns, fillvalue={})
    profiles = [_profile(*row) for row in rows] or [Profile(point, point, point) for point in extra]
    for point in extra:
        if not any(profile.holds(point) for profile in profiles):
            raise InputError(f"--shapes lies outside the profile ({profiles[0]}). Correct either.")
    points = [*(point for profile in profiles for point in profile.points), *extra]
    return profiles, [point for index, point in enumerate(points) if point not in points[:index]]


def _profile(low: Point, opt: Point, high: Point) -> Profile:
    opt = {**low, **high, **opt}
    profile = Profile({**opt, **low}, opt, {**opt, **high})
    for name, (left, right) in itertools.product(opt, ((0, 2), (0, 1), (1, 2))):
        smaller, larger = profile.points[left][name], profile.points[right][name]
        if not _at_most(smaller, larger):
            raise InputError(
                f"For {name!r}, {_FLAGS[left]} {shape_text(smaller)} is larger than "
                f"{_FLAGS[right]} {shape_text(larger)}. A profile needs min <= opt <= max."
            )
    return profile
