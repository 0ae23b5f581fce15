"""Regroup the user's rows into the batch sizes that must be tested."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from trtbisect.core.arrays import Arrays, Shape, cropped_or_repeated
from trtbisect.core.errors import InputError
from trtbisect.samples.flags import trtexec_shapes
from trtbisect.samples.inputs import Inputs, batch_size, named_sizes
from trtbisect.samples.profiles import Point, Profile
from trtbisect.samples.sample import Sample

Row = tuple[Sample, int]


def regroup(
    given: list[Sample], inputs: Inputs, profiles: Sequence[Profile], points: Sequence[Point]
) -> list[Sample]:
    """Every row at every batch size of `points`. With no such size, samples stay as they are."""
    fixed = {spec.fixed_batch for spec in inputs.values()}
    sizes = sorted(filter(None, fixed | {batch_size(inputs, point) for point in points}))
    samples = [sample for sample in given if not sizes or sample.batch is None]
    for rows in alike_rows(given, inputs):
        samples += [batch for size in sizes for batch in batches(rows, size, inputs)]
    inside = [s for s in samples if not profiles or any(p.holds(s.shapes) for p in profiles)]
    tested = {_row_shapes(sample, inputs) for sample in inside}
    for sample in samples:
        for name, shape in sample.shapes.items():
            inputs[name].check(shape, sample.label)
        if _row_shapes(sample, inputs) not in tested:
            raise InputError(
                f"{sample.label} ({trtexec_shapes(sample.shapes)}) lies outside the profile "
                f"({profiles[0]}). Widen the profile, or use samples that fit it."
            )
    return inside


def stretched(samples: Sequence[Sample], point: Point, inputs: Inputs) -> Sample:
    """A sample cropped or repeated to a shape of the profile that none has."""
    batch = batch_size(inputs, point)
    source = max(samples, key=lambda sample: (sample.batch == batch, sample.size))
    symbols = named_sizes(inputs, point)
    shapes = {
        name: point.get(name)
        or tuple(
            symbols.get(symbol, size)
            for symbol, size in zip(inputs[name].shape or shape, shape, strict=True)
        )
        for name, shape in source.shapes.items()
    }

    def load() -> Arrays:
        feeds = source.load()
        return {name: cropped_or_repeated(feeds[name], shape) for name, shape in shapes.items()}

    label = f"{source.label} stretched to {trtexec_shapes(point)}"
    return Sample(label, shapes, batch_size(inputs, shapes), load)


def alike_rows(given: Sequence[Sample], inputs: Inputs) -> list[list[Row]]:
    """The rows of the samples, in groups that can share a batch."""
    groups: dict[object, list[Row]] = defaultdict(list)
    for sample in given:
        if sample.batch:
            feeds = sample.load()
            shared = [hash(feeds[n].tobytes()) for n in inputs if inputs[n].batch_axis is None]
            rows = [(sample, row) for row in range(sample.batch)]
            groups[(_row_shapes(sample, inputs), *shared)] += rows
    return list(groups.values())


def batches(rows: Sequence[Row], size: int, inputs: Inputs) -> Iterator[Sample]:
    """The last batch is filled up from the first rows."""
    endless = itertools.cycle(rows)
    for _ in range(0, len(rows), size):
        yield batch_of(list(itertools.islice(endless, size)), inputs)


def batch_of(rows: Sequence[Row], inputs: Inputs) -> Sample:
    first, row = rows[0]
    label = first.label + (f" row {row}" if first.batch != 1 else "")
    if len(rows) > 1:
        label = f"the batch of {len(rows)} from {label}"
    shapes = dict(zip(inputs, _row_shapes(first, inputs, len(rows)), strict=True))
    return Sample(label, shapes, len(rows), functools.partial(_gather, rows, inputs))


def _row_shapes(sample: Sample, inputs: Inputs, batch: int = 1) -> tuple[Shape, ...]:
    return tuple(
        tuple(
            batch if axis == spec.batch_axis and sample.batch else size
            for axis, size in enumerate(sample.shapes[name])
        )
        for name, spec in inputs.items()
    )


def _gather(rows: Sequence[Row], inputs: Inputs) -> Arrays:
    loaded = {sample: sample.load() for sample in {sample for sample, _ in rows}}
    return {
        name: loaded[rows[0][0]][name]
        if spec.batch_axis is None
        else np.concatenate(
            [loaded[sample][name].take([row], spec.batch_axis) for sample, row in rows],
            spec.batch_axis,
        )
        for name, spec in inputs.items()
    }
