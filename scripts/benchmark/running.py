"""Run the tools on one model, and judge what they wrote."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from scripts.benchmark.judging import judge_file, reference_study
from scripts.benchmark.measure import Cost, measure
from scripts.benchmark.records import CRASHED, GAVE_UP, TIMED_OUT, UNJUDGED, Judgement, Record
from scripts.benchmark.tools import TOOLS, Task, peer_python
from scripts.benchmark.voices import VOICES
from trtbisect.core.files import write_text

_NOTE_LENGTH = 300


@dataclass(frozen=True)
class Runner:
    work_dir: Path
    models_dir: Path
    limit: float | None = None
    """Replaces each tool's own time limit."""

    def model_file(self, model: str) -> Path:
        return self.models_dir / f"{model}.onnx"

    def record_file(self, model: str, tool: str) -> Path:
        return self.work_dir / "results" / model / f"{tool}.json"

    def task(self, model: str, tool: str) -> Task:
        inputs = self.models_dir / f"{model}.search"
        return Task(self.model_file(model), inputs, self.record_file(model, tool).with_suffix(""))

    def saved(self, model: str, tools: Sequence[str]) -> list[Record]:
        files = [self.record_file(model, tool) for tool in tools]
        return [Record.load(file) for file in files if file.exists()]

    def benchmark(self, model: str, tools: Sequence[str], again: bool = False) -> None:
        """Saves each result as soon as it is known, and skips what an earlier call saved."""
        for tool in tools:
            if again or not self.record_file(model, tool).exists():
                self._run(model, tool)
        waiting = [r for r in self.saved(model, tools) if r.judgement.outcome == UNJUDGED]
        if not waiting:
            return
        unseen = self.models_dir / f"{model}.unseen"
        with reference_study(self.model_file(model), unseen) as study:
            for record in waiting:
                judgement = judge_file(study, self.task(model, record.tool).output, model in VOICES)
                replace(record, judgement=judgement).save(self.record_file(model, record.tool))

    def _run(self, model: str, name: str) -> None:
        tool, task, file = TOOLS[name], self.task(model, name), self.record_file(model, name)
        python = peer_python(self.work_dir) if tool.in_peer_environment else sys.executable
        file.unlink(missing_ok=True)
        shutil.rmtree(task.folder, ignore_errors=True)
        task.folder.mkdir(parents=True)
        # Reading it here means that no tool is the one to pay for a cold disk cache.
        size = len(task.model.read_bytes())
        cost, log = measure([python, "-m", *tool.arguments(task)], self.limit or tool.limit)
        write_text(file.with_suffix(".log"), log)
        judgement = _first_impression(task, cost, log)
        Record(model, name, size, cost, tool.count_trials(task, log), judgement).save(file)
        print(f"{model}, {name}: {cost.seconds:.1f} s, {judgement.outcome}", file=sys.stderr)


def _first_impression(task: Task, cost: Cost, log: str) -> Judgement:
    if cost.code is None:
        return Judgement(TIMED_OUT)
    if cost.code == 0 and task.output.exists():
        return Judgement(UNJUDGED)
    if cost.code < 0:
        return Judgement(CRASHED, note=f"Killed by signal {-cost.code}.")
    _, traceback, rest = log.rpartition("Traceback (most recent call last):\n")
    if traceback:
        exception = next((line for line in rest.splitlines() if line[:1].strip()), "")
        return Judgement(CRASHED, note=exception[:_NOTE_LENGTH])
    return Judgement(GAVE_UP, note=log.strip().rpartition("\n")[2][:_NOTE_LENGTH])
