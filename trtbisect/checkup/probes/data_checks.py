"""Does clean data stay clean on the device?"""

from collections.abc import Callable

import numpy as np

from trtbisect.checkup.probes.reporting import report
from trtbisect.core.arrays import Array

COUNT = 1 << 20


def check_device(
    round_trip: Callable[[Array], Array], square_plus_self: Callable[[Array], Array]
) -> None:
    random = np.random.default_rng(0)
    noise = random.standard_normal(COUNT, np.float32)
    checks = {"round_trip": _outcome(round_trip(noise.copy()), noise)}
    report(checks=checks)
    # For quarters up to 8, x * x + x is exact even in fp16, fused or not.
    quarters = random.integers(1, 33, COUNT) / 4
    for name, dtype in (("fp32", np.float32), ("fp16", np.float16)):
        expected = (quarters * quarters + quarters).astype(dtype)
        checks[name] = _outcome(square_plus_self(quarters.astype(dtype)), expected)
        report(checks=checks)


def _outcome(got: Array, expected: Array) -> str:
    if got.tobytes() == expected.tobytes():
        return "ok"
    return "wrong" if np.isfinite(got).all() else "nan"
