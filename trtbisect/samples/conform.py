"""Fit the user's arrays to the model's inputs: names, element types and the batch axis."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trtbisect.core.arrays import Array, Arrays
from trtbisect.core.errors import InputError, first_line, listed
from trtbisect.core.rounding import is_narrow, widen
from trtbisect.graph.model import Dimension
from trtbisect.samples.inputs import Inputs, InputSpec, unknown_input

_MOST_UNIT_AXES = 8


def conform(label: str, given: Any, inputs: Inputs, half_inputs: Mapping[str, Any]) -> Arrays:
    """`half_inputs` has the dtypes of inputs that the user's model takes in 16 bits."""
    defaults = {name: spec.default for name, spec in inputs.items() if spec.default is not None}
    required = [name for name in inputs if name not in defaults]
    if not isinstance(given, Mapping) or list(given) == ["arr_0"] != required:
        if len(required) != 1:
            raise InputError(
                f"{label} holds one unnamed array, but the model takes {listed(inputs)}. "
                "Save them by name with numpy.savez."
            )
        given = {required[0]: given["arr_0"] if isinstance(given, Mapping) else given}
    given = {**defaults, **given}
    if missing := [name for name in inputs if name not in given]:
        if strangers := [name for name in given if name not in inputs]:
            raise unknown_input(strangers[0], label, inputs)
        raise InputError(f"{label} has no array for {listed(missing)}. Add it under that name.")
    feeds = {
        name: _shaped(_typed(given[name], spec, label), spec, label)
        for name, spec in inputs.items()
    }
    return rounded_to_inputs(feeds, half_inputs)


def rounded_to_inputs(feeds: Arrays, half_inputs: Mapping[str, Any]) -> Arrays:
    """The reference must not see digits that the model's own inputs cannot carry."""
    with np.errstate(all="ignore"):
        return feeds | {name: widen(feeds[name].astype(t)) for name, t in half_inputs.items()}


def _typed(value: Any, spec: InputSpec, label: str) -> Array:
    advice = f"Save it as {spec.dtype}."
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (ValueError, TypeError) as error:
        problem = f"{spec.name!r} in {label} is not an array ({first_line(error)})."
        raise InputError(f"{problem} {advice}") from error
    if spec.dtype.hasobject:
        return array.astype(object)
    if array.dtype.kind not in "biuf" and not is_narrow(array):
        raise InputError(f"{spec.name!r} in {label} holds {array.dtype}, not numbers. {advice}")
    with np.errstate(all="ignore"):
        result = array.astype(spec.dtype, order="C", copy=False)
    if spec.dtype.kind in "biu" and not np.array_equal(result, array):
        raise InputError(
            f"{spec.name!r} in {label} holds {array.dtype} values that are not {spec.dtype} "
            f"values, which the model takes. {advice}"
        )
    return result


def _with_missing_axes(array: Array, shape: Sequence[Dimension], batch_axis: int | None) -> Array:
    """The batch axis, and axes that are fixed at 1, can be left out."""
    optional = [axis for axis, size in enumerate(shape) if size == 1 or axis == batch_axis]
    optional.sort(key=lambda axis: axis != batch_axis)
    for added in itertools.combinations(optional[:_MOST_UNIT_AXES], len(shape) - array.ndim):
        fitted = np.expand_dims(array, added)
        if all(
            size == fitted.shape[axis] or axis == batch_axis or not isinstance(size, int)
            for axis, size in enumerate(shape)
        ):
            return fitted
    return array


def _shaped(array: Array, spec: InputSpec, label: str) -> Array:
    if spec.shape is not None:
        if array.ndim < len(spec.shape):
            array = _with_missing_axes(array, spec.shape, spec.batch_axis)
        elif spec.shape == () and array.shape == (1,):
            array = array.reshape(())
    spec.check(array.shape, label, free_axis=spec.batch_axis)
    if spec.batch_axis is not None and array.ndim and not array.shape[spec.batch_axis]:
        raise InputError(f"{spec.name!r} in {label} has no rows. Save at least one.")
    return array
