"""Run the reference on every sample, and keep what candidates are compared with."""

import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trtbisect.backends.protocol import Job
from trtbisect.core.arrays import Array
from trtbisect.core.errors import InputError
from trtbisect.core.progress import Progress
from trtbisect.judge.judge import Judge, is_vocoded
from trtbisect.judge.residue import is_residue
from trtbisect.reference.evidence import Evidence
from trtbisect.reference.overflow import overflow_evidence
from trtbisect.reference.prepared import PreparedModel
from trtbisect.reference.shape_faults import check_batch_survives, explain_failure
from trtbisect.reference.survey import Survey
from trtbisect.runtime.kernels import KernelError
from trtbisect.runtime.ties import phases
from trtbisect.samples.roles import holds_flags
from trtbisect.samples.sample import Sample
from trtbisect.system.store import ArrayStore, Stored


@dataclass(frozen=True, eq=False)
class Case:
    """A sample with its expected results."""

    sample: Sample
    expected: Stored
    job: Job
    masks: Sequence[Array] = ()
    """Batch by tokens, for each mask among the inputs that has some padding."""
    residues: Collection[str] = ()
    """Results that are zero but for fp32's own rounding."""


class Reference:
    def __init__(
        self, prepared: PreparedModel, store: ArrayStore, headroom: float, timeout: float
    ) -> None:
        self._prepared = prepared
        self._store = store
        self.survey = Survey(prepared, headroom, timeout)
        self.judge = Judge(prepared.targets, prepared.precision)
        self.cases: list[Case] = []
        self._masks = [
            name
            for name, spec in prepared.inputs.items()
            if len(spec.shape or ()) == 2 and holds_flags(spec)
        ]

    def add(self, samples: Sequence[Sample], progress: Progress) -> None:
        self.cases += map(self.run, progress.each("Running the fp32 reference", samples))

    def run(self, sample: Sample) -> Case:
        seed = zlib.crc32(ascii(sample.label).encode())
        feeds = sample.load()
        try:
            surveyed = self.survey.run(feeds, sample.label, seed)
        except KernelError as error:
            raise explain_failure(error, sample, self._prepared) from error
        except MemoryError as error:
            raise InputError(
                f"Memory ran out on {sample.label}. Use a smaller profile or sample."
            ) from error
        check_batch_survives(surveyed.results, sample, self._prepared)
        flow, extents = self._prepared.flow, self.survey.extents
        residues = [name for name in surveyed.results if is_residue(name, flow, extents)]
        self.judge.learn(surveyed.results, sample.batch, residues)
        phase_matters = any(
            not is_vocoded(surveyed.results[target.name], target, sample.batch)
            for target in self._prepared.targets
            if target.drifting and target.delivered
        )
        unwanted = phases(surveyed.choices) if phase_matters else {}
        choices = {key: array for key, array in surveyed.choices.items() if key not in unwanted}
        stored = self._store.keep(choices) if choices else None
        job = Job(sample.load, seed, surveyed.iterations, stored)
        masks = [feeds[name] != 0 for name in self._masks if not feeds[name].all()]
        return Case(sample, self._store.keep(surveyed.results), job, masks, residues)

    def overflows(self) -> list[Evidence]:
        prepared, survey = self._prepared, self.survey
        return overflow_evidence(survey.headroom, survey.extents, prepared.flow, prepared.converter)

    @property
    def seconds_per_case(self) -> float:
        """A rough cost of one emulated run, from counts so that it is the same on any machine."""
        survey = self.survey
        total = 5e-5 * survey.steps + 4e-9 * survey.elements + 3e-11 * sum(survey.flops.values())
        return total / len(self.cases)
