"""What is measured: the reference on a set of samples, and all that follows from it."""

from dataclasses import dataclass, replace
from functools import cached_property

from trtbisect.core.candidate import PLAIN
from trtbisect.core.errors import InputError
from trtbisect.core.findings import Cause
from trtbisect.core.plan import Pins
from trtbisect.core.progress import Progress
from trtbisect.core.results import InputScale
from trtbisect.diagnose.diagnosis import Diagnosis
from trtbisect.diagnose.input_scale import probe_input_scale
from trtbisect.reference.cases import Case, Reference
from trtbisect.samples.profiles import Profile
from trtbisect.samples.regroup import batch_of
from trtbisect.samples.sample import SampleSet
from trtbisect.search.planner import Planner
from trtbisect.verify.verifier import Workload
from trtbisect.workflows.session import Session

_SLOW_SECONDS = 0.5


@dataclass(frozen=True)
class Study:
    session: Session
    samples: SampleSet
    reference: Reference

    @cached_property
    def planner(self) -> Planner:
        session = self.session
        diagnosis = Diagnosis(session.prepared, self.reference, self.samples.generated)
        return Planner(diagnosis, session.emulator, self.reference.cases, session.progress)

    @cached_property
    def workload(self) -> Workload:
        """All cases on one engine. Its profiles are the user's, completed from the samples."""
        cases, inputs = self.reference.cases, self.session.prepared.inputs
        seen = [sample.shapes for sample in self.samples.samples]
        given = self.session.collector.profiles or [Profile({}, {}, {})]
        profiles = [profile.completed(inputs, seen) for profile in given]
        usual = (case for case in cases if profiles[0].opt.items() <= case.sample.shapes.items())
        return Workload(profiles, cases, timed=[next(usual, cases[-1])])

    def telling_case(self) -> Case:
        """The smallest case that fails with no pins, or just its worst row if that is quicker."""
        emulator = self.session.emulator
        case = emulator.telling_case(PLAIN, self.workload)
        score = emulator.scores(PLAIN, [case])[case]
        row = self._one_row(case, score.row or 0)
        hidden = not score.passes(emulator.tolerance) and not emulator.missing(
            PLAIN, [row], emulator.tolerance
        )
        return case if hidden else row

    def input_scale(self, pins: Pins) -> InputScale | None:
        session = self.session
        if not (ranges := self.samples.ranges):
            return None
        with session.progress.step("Probing larger inputs"):
            case = self._one_row(self.reference.cases[0], 0)
            return probe_input_scale(session.prepared, case, ranges, pins, session.options.timeout)

    def _one_row(self, case: Case, row: int) -> Case:
        """The whole case if it is quick to run, or if the model does not take one row."""
        if (case.sample.batch or 1) == 1 or self.reference.seconds_per_case < _SLOW_SECONDS:
            return case
        samples = [batch_of([(case.sample, row)], self.session.prepared.inputs)]
        try:
            quiet = replace(self.session, progress=Progress())
            return measure(quiet, replace(self.samples, samples=samples)).reference.cases[0]
        except InputError:
            return case


def measure(session: Session, samples: SampleSet | None = None) -> Study:
    """Run the reference: on these samples, or else on the user's, or else on generated ones."""
    if samples := samples or session.supplied_samples():
        arguments = (session.options, session.store, session.progress)
        return Study(session, samples, Reference(session.prepared, samples.samples, *arguments))
    study = measure(session, session.generated_samples(plain=False))
    faults = study.reference.faults
    if not faults or any(fault.cause is not Cause.NAN_IN_FP32 for fault in faults):
        return study
    # Silence and negative values were our idea. The model may never meet them.
    study = measure(session, session.generated_samples(plain=True))
    note = (
        f"On generated silence or negative values {faults[0].node!r} gives NaN or infinity "
        "even in fp32, so only plain noise was used. Guard it if real inputs can be so."
    )
    noted = replace(study, samples=replace(study.samples, notes=(note,)))
    return study if study.reference.faults else noted
