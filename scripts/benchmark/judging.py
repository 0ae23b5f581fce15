"""Judge any tool's converted model in true fp16, on inputs that the tool was not given."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scripts.benchmark.counting import count_fp32
from scripts.benchmark.naming import with_original_names
from scripts.benchmark.records import RIGHT, WRONG, Judgement
from scripts.benchmark.voices import score_voice
from trtbisect.backends.emulate import Emulation
from trtbisect.core.errors import InputError
from trtbisect.core.options import Options
from trtbisect.core.progress import Progress
from trtbisect.core.score import Score
from trtbisect.graph.infer import checker_complaint
from trtbisect.graph.read import read_model
from trtbisect.reference.prepared import typed
from trtbisect.verify.emulated import follow, settle
from trtbisect.workflows.session import open_session
from trtbisect.workflows.study import Study, measure


@contextmanager
def reference_study(model: Path, inputs: Path) -> Iterator[Study]:
    with open_session(model, Options(inputs=inputs, backend="emulate"), Progress()) as session:
        yield measure(session)


def judge_file(study: Study, path: Path, voice: bool = False) -> Judgement:
    prepared, reference, options = study.session.prepared, study.reference, study.session.options
    try:
        model = with_original_names(typed(read_model(path)[0]), prepared.model)
    except InputError as error:
        return Judgement(WRONG, note=str(error))
    counts = count_fp32(model, reference.survey.flops)
    # A peer may rename or fuse away inner tensors, but not the outputs.
    made = {name for node in model.graph.nodes for name in node.outputs}
    if lost := [t.name for t in prepared.judged if t.delivered and t.name not in made]:
        return Judgement(WRONG, counts=counts, note=f"It has no output {lost[0]!r}.")
    if voice:
        score = Score.worst(score_voice(model, prepared.model, case) for case in reference.cases)
    else:
        shared = [target.name for target in prepared.judged if target.name in made]
        engine = Emulation(model, shared, options.timeout)
        score = Score.worst(
            settle(engine, case, follow(engine, case), set()) for case in reference.cases
        )
    notes = [f"{score.tensor or 'The run'}: {score.problem}."] if score.problem else []
    # Only a note: the emulator runs mismatched types, and the numbers are what is compared.
    if (complaint := checker_complaint(model)) and not checker_complaint(prepared.model):
        notes.append(f"onnx's checker rejects it: {complaint}")
    return Judgement(
        RIGHT if score.passes(options.tolerance) else WRONG,
        score.error if math.isfinite(score.error) else None,
        counts,
        " ".join(notes),
    )
