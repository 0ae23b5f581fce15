"""Tiny seeded ONNX models, each with a known fp16 fault or known to have none."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import wraps

from . import (
    constants,
    control_flow,
    drowned,
    healthy,
    hidden,
    inside,
    not_precision,
    overflow,
    rounding,
    streams,
    underflow,
)
from .case import Case

__all__ = ["ZOO", "Case"]


def _with_story(generator: Callable[[], Case]) -> Callable[[], Case]:
    @wraps(generator)
    def generate() -> Case:
        return replace(generator(), story=generator.__doc__ or "")

    return generate


_THEMES = (
    overflow,
    underflow,
    constants,
    rounding,
    streams,
    inside,
    hidden,
    drowned,
    control_flow,
    not_precision,
    healthy,
)

ZOO: dict[str, Callable[[], Case]] = {
    generator.__name__: _with_story(generator)
    for theme in _THEMES
    for generator in theme.GENERATORS
}
