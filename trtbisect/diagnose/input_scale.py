"""At what scale of input would overflow begin?"""

import bisect

import numpy as np

from trtbisect.core.errors import BackendError
from trtbisect.core.plan import Pins
from trtbisect.core.results import InputScale
from trtbisect.judge.judge import Judge
from trtbisect.reference.evidence import all_pins
from trtbisect.reference.overflow import overflow_evidence
from trtbisect.reference.prepared import PreparedModel
from trtbisect.reference.survey import Survey
from trtbisect.runtime.kernels import KernelError
from trtbisect.samples.sample import Alternative

# The bounds that inputs really have: standardised images, bytes, 12-bit scans and 16-bit data.
_BOUNDS = (4, 16, 64, 255, 1024, 4095, 32767, 65535)


def probe_input_scale(
    prepared: PreparedModel, judge: Judge, data: Alternative, pins: Pins, timeout: float
) -> InputScale | None:
    """Scales the data up, and bisects for the first overflow that `pins` leave open."""
    low, high = data.bounds or (0, 0)
    if not (peak := max(-low, high)):
        return None
    culprits: dict[float, str | None] = {}

    @np.errstate(over="ignore")
    def overflows(factor: float) -> bool:
        survey = Survey(prepared, judge, headroom=1, timeout=timeout)
        try:
            for feeds in (sample.load() for sample in data.samples[:2]):
                scaled = {n: (feeds[n] * factor).astype(feeds[n].dtype) for n in data.varied}
                survey.run(feeds | scaled, "", 0)
        except (KernelError, BackendError):
            return True
        evidence = overflow_evidence(
            survey.headroom, survey.extents, prepared.flow, prepared.converter
        )
        exposed = prepared.flow.in_order(all_pins(evidence) - pins)
        culprits[factor] = next(iter(exposed), None)
        return bool(exposed or survey.non_finite.findings)

    factors = [bound / peak for bound in _BOUNDS if bound > 1.01 * peak]
    try:
        first = bisect.bisect_left(factors, True, key=overflows)
    except MemoryError:
        return None  # Larger values can set larger sizes. The verdict does not need this probe.
    safe = factors[first - 1] if first else 1.0
    if first == len(factors):
        return InputScale((low * safe, high * safe))
    factor = factors[first]
    return InputScale(
        (low * safe, high * safe), (low * factor, high * factor), culprits.get(factor)
    )
