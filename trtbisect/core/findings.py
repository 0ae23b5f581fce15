"""What went wrong, where, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trtbisect.core.label import Label


class Cause(Label):
    OVERFLOW = "overflow"
    LOW_HEADROOM = "low_headroom"
    UNDERFLOW = "underflow"
    CONSTANT_OUT_OF_RANGE = "constant_out_of_range"
    MASKED_ROW = "masked_row"
    LOST_DIGITS = "lost_digits"
    ACCUMULATED_ROUNDING = "accumulated_rounding"
    ACCUMULATOR = "accumulator"
    ENGINE_ONLY = "engine_only"
    WRONG_IN_FP32 = "wrong_in_fp32"
    BAKED_BATCH = "baked_batch"
    NAN_WEIGHT = "nan_weight"
    NAN_INPUT = "nan_input"
    NAN_IN_FP32 = "nan_in_fp32"
    STATE_DRIFT = "state_drift"
    INPUT_RANGE = "input_range"
    INPUT_VARIATION = "input_variation"
    UNREACHED_BRANCH = "unreached_branch"
    UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Finding:
    """One origin. `victim` is the node at which its damage first shows."""

    cause: Label
    message: str
    node: str | None = None
    op: str | None = None
    victim: str | None = None
    details: Mapping[str, float | str] = field(default_factory=dict)
    remedy: str | None = None
    warning: bool = False
    """It does not fail the command."""
    module: str | None = None
    """The path of the torch module."""
    source: str | None = None
    """As `file:line`."""


def span_text(bounds: tuple[float, float]) -> str:
    return "..".join(map(figure, bounds))


def figure(value: float) -> str:
    """A number as an engineer would write it: 350, 0.042, 2.3e7."""
    if 100 <= abs(value) < 1e5:
        return f"{value:.0f}"
    mantissa, _, exponent = f"{value:.2g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa
