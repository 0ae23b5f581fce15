"""At what scale of input would overflow begin?"""

import bisect
from collections.abc import Mapping

from trtbisect.core.errors import BackendError
from trtbisect.core.plan import Pins
from trtbisect.core.results import InputScale
from trtbisect.reference.cases import Case
from trtbisect.reference.evidence import all_pins
from trtbisect.reference.overflow import overflow_evidence
from trtbisect.reference.prepared import PreparedModel
from trtbisect.reference.survey import Survey
from trtbisect.runtime.kernels import KernelError

# The bounds that inputs really have: standardised images, bytes, 12-bit scans and 16-bit audio.
_BOUNDS = (4, 16, 64, 255, 1024, 4095, 32767)


def probe_input_scale(
    prepared: PreparedModel,
    case: Case,
    ranges: Mapping[str, tuple[float, float]],
    pins: Pins,
    timeout: float,
) -> InputScale | None:
    """Scales the generated data up, and bisects for the first overflow that `pins` leave open."""
    low = min((bounds[0] for bounds in ranges.values()), default=0.0)
    high = max((bounds[1] for bounds in ranges.values()), default=0.0)
    if not (peak := max(-low, high)):
        return None
    feeds = case.sample.load()
    culprits: dict[float, str | None] = {}

    def overflows(factor: float) -> bool:
        survey = Survey(prepared, case.judge, headroom=1, timeout=timeout)
        try:
            scaled = {name: (feeds[name] * factor).astype(feeds[name].dtype) for name in ranges}
            survey.run(feeds | scaled, "", case.job.seed)
        except (KernelError, BackendError):
            return True
        evidence = overflow_evidence(
            survey.headroom, survey.extents, prepared.flow, prepared.converter
        )
        exposed = prepared.flow.in_order(all_pins(evidence) - pins)
        culprits[factor] = next(iter(exposed), None)
        return bool(exposed or survey.non_finite.findings)

    factors = [bound / peak for bound in _BOUNDS if bound > peak]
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
