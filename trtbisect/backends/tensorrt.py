"""TensorRT 8.5 and later, and TensorRT-RTX, through Polygraphy in child processes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from trtbisect.backends.isolated import IsolatedEngine, Worker
from trtbisect.backends.plugins import Plugins
from trtbisect.backends.protocol import Build, EngineFailure
from trtbisect.backends.release import Release, identity
from trtbisect.backends.trial_models import TrialModels
from trtbisect.core.files import existing_file
from trtbisect.core.options import Options
from trtbisect.core.results import BackendInfo
from trtbisect.graph.passes.convert import Converter
from trtbisect.system.machines import LocalMachine

CLASSIC, RTX = "tensorrt", "tensorrt_rtx"


def polygraphy_worker(library: str, machine: LocalMachine, plugins: Plugins) -> Worker:
    settings = {"library": library, "plugins": plugins.paths}
    return Worker("trtbisect.backends.polygraphy_child", machine, settings)


class TensorRT:
    def __init__(
        self,
        converter: Converter,
        options: Options,
        worker: Worker,
        plugins: Plugins,
        release: Release,
        device: str | None,
    ) -> None:
        self.info = BackendInfo("tensorrt", False, release.number, device, release.typing(options))
        self.identity = identity(self.info, options, plugins.identity)
        self._converter = converter
        self._options = options
        self._worker = worker
        self._release = release
        self._models = TrialModels(converter, worker.machine, options.timeout)

    @contextmanager
    def build(self, build: Build) -> Iterator[IsolatedEngine]:
        machine = self._worker.machine
        recipe = self._release.recipe(self._options, self._converter, build.candidate)
        engine = machine.folder / f"{machine.fresh_name()}.engine"
        cache = machine.folder / "timing.cache"
        with machine.removing([engine.name]):
            try:
                with self._models.placed(recipe.model, build.marked) as model:
                    self._worker.ask(
                        "build",
                        "The build",
                        self._options.timeout,
                        model=str(machine.folder / model),
                        engine=str(engine),
                        strong=recipe.strong,
                        flag=recipe.flag and recipe.flag.value,
                        layers=sorted(recipe.layers),
                        int8=recipe.int8,
                        tf32=recipe.tf32,
                        workspace=recipe.workspace,
                        timing_cache=None if self._release.is_rtx else str(cache),
                        profiles=[
                            {
                                name: [point[name] for point in profile.points]
                                for name in profile.opt
                            }
                            for profile in build.profiles
                        ],
                    )
            except EngineFailure:
                machine.remove([cache.name])  # It may be half written.
                raise
            yield self._engine(engine)

    def load(self, engine: Path) -> nullcontext[IsolatedEngine]:
        return nullcontext(self._engine(existing_file(engine, "engine").absolute()))

    def _engine(self, file: Path) -> IsolatedEngine:
        model = self._converter.model
        return IsolatedEngine(self._worker, file, file, model, self._options.timeout)
