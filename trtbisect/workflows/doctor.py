"""`trtbisect doctor`: is it the machine? Imports no runtime, since any of them may be broken."""

from trtbisect.checkup.gather import LIBRARY_SECONDS, gather
from trtbisect.checkup.verdict import DoctorResult, examine
from trtbisect.core.errors import InputError
from trtbisect.core.progress import Progress


def doctor(
    *,
    ssh: str | None = None,
    trtexec: str | None = None,
    timeout: float | None = None,
    progress: Progress | None = None,
) -> DoctorResult:
    """Examine this machine, or the one at `ssh`. `timeout` is in seconds, for each probe."""
    if timeout is not None and not timeout > 0:
        raise InputError("--timeout must be a number of seconds above 0.")
    with (progress or Progress()).step("Probing the machine"):
        facts = gather(ssh, trtexec=trtexec, seconds=timeout or LIBRARY_SECONDS)
    if trtexec is not None and facts.trtexec is None:
        raise InputError(f"There is no trtexec at {trtexec}. Correct --trtexec, or leave it out.")
    return examine(facts)
