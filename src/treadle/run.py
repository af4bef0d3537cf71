"""Using a run after, or while, it trains: its weights, evaluation, prediction and export."""

import copy
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from treadle.api import builder
from treadle.checkpoint.reading import locate, steps_in
from treadle.checkpoint.tensors import whole
from treadle.checkpoint.weights import write_weights
from treadle.config.schema import Settings
from treadle.engine.hardware import choose
from treadle.engine.plan import Plan
from treadle.errors import InputError, suggest
from treadle.imports import imported
from treadle.layout import ABOUT_WEIGHTS, WEIGHTS
from treadle.runner.environment import read_environment
from treadle.runner.versions import version

PathLike = str | os.PathLike[str]


def load_weights(run: PathLike) -> dict[str, Any]:
    """The weights of a run folder's newest checkpoint, or of one checkpoint, as a plain state dict."""
    return Run(run).weights("last")


class Run:
    """A run folder, or one checkpoint in it. A folder without its checkpoints still has its final weights."""

    def __init__(self, path: PathLike) -> None:
        path = Path(path).expanduser()
        only_final = (
            (path / ABOUT_WEIGHTS).is_file() and (path / WEIGHTS).is_file() and not steps_in(path / "checkpoints")
        )
        self._checkpoint = None if only_final else locate(path, parts=("model", "ema"))
        if self._checkpoint is None:
            self.path, about = path, json.loads((path / ABOUT_WEIGHTS).read_bytes())
        else:
            record = self._checkpoint.record
            self.path = self._checkpoint.path.absolute().parent.parent
            progress = record["progress"]
            current = record["final"] or progress["validated"] == progress["step"]
            metrics = {name: v for name, v in progress["metrics"].items() if current and name.startswith("val/")}
            about = {"settings": record["identity"]["settings"], "assets": record["assets"], "metrics": metrics}
        self._stored: dict[str, Any] = about["settings"]
        self.assets: dict[str, Any] = about["assets"]
        self.metrics: dict[str, float] = about.get("metrics", {})
        """The validation metrics of `weights()`; empty if those were not validated."""
        self._overrides: Sequence[str] = ()

    def _revised(self, overrides: Sequence[str] = ()) -> Settings:
        from treadle.config.compose import add_import_paths, revise

        if not self._stored["build"]:
            raise InputError(
                f"{self.path} was trained by treadle.fit, so only your script can make its task. There, use "
                "task.load_state_dict(treadle.Run(run).weights()) and treadle.evaluate(task, data), or "
                "describe the job in a YAML file with a build function."
            )
        environment = read_environment(self.path)
        origin = Path(environment.get("directory", "."))
        add_import_paths(Path.cwd(), Path(environment.get("source", "x")).parent, origin)
        return revise(
            self._stored | {"devices": 1, "device": "auto", "mirror": None}, [*self._overrides, *overrides], origin
        )

    @property
    def settings(self) -> Any:
        """Those of the stage that the weights come from."""
        return self._revised() if self._stored["build"] else Settings(**self._stored)

    @property
    def device(self) -> torch.device:
        """Where `predict` should compute: the best device here, unless an override names one."""
        return choose(self._revised().device, None, 0, 1)

    def _lazy(self, which: str) -> dict[str, Any]:
        if self._checkpoint is not None:
            return version(self._checkpoint, which)
        if which not in ("final", json.loads((self.path / ABOUT_WEIGHTS).read_bytes())["weights"]):
            raise InputError(f"{self.path} has no checkpoints left, so only its final weights, {WEIGHTS}, remain.")
        return safetensors.torch.load_file(self.path / WEIGHTS)

    def weights(self, which: str = "final") -> dict[str, Any]:
        """A state dict: `last`, `best`, `average`, a moving average by name, or `final`, which is what
        `model.safetensors` holds, or would hold if the run ended now without a choice among the best."""
        return dict(whole(self._lazy(which)))

    def export(self, output: PathLike, which: str = "final", module: str = "") -> None:
        """Write weights as safetensors; with `module`, only that submodule's, named as it names them."""
        from treadle.names import select

        weights, output = self._lazy(which), Path(output)
        if module:
            chosen = select(weights, [module], "module")
            weights = {name.removeprefix(f"{module}."): value for name, value in weights.items() if name in chosen}
        if (
            output.resolve() == (self.path / WEIGHTS).resolve()
            or (self.path / "checkpoints").resolve() in output.resolve().parents
        ):
            raise InputError(f"{output} belongs to the run. Export to another path.")
        if not output.parent.is_dir() or output.is_dir():
            raise InputError(f"Cannot write {output}. Give a file's path in a folder that exists.")
        write_weights(output, weights)

    def export_as(self, format: str, output: PathLike, which: str = "final") -> None:
        """Write the model in one of the formats that the run's recipe or YAML file lists as `exporters`."""
        exporters = self._revised().exporters
        if format not in exporters:
            known = ", ".join(["safetensors", *exporters])
            raise InputError(f"This run has no format '{format}'.{suggest(format, exporters)} It has {known}.")
        imported(exporters[format], f"exporters.{format}")(self, Path(output), which)

    def evaluate(self, overrides: Sequence[str] = (), which: str = "final") -> dict[str, float]:
        """The validation metrics, on the run's own validation data or on those that the overrides name."""
        from treadle.runner.evaluation import evaluate_weights

        settings = self._revised(overrides)
        recut = Plan.stored(self._checkpoint.record["plan"]["chosen"]).recut if self._checkpoint else None
        build = builder(settings, evaluating=True, metrics=(self.metrics or None) if which == "final" else None)
        return evaluate_weights(build, settings, self.assets, self._lazy(which), self._step, recut)

    @property
    def _step(self) -> int:
        return self._checkpoint.step if self._checkpoint else 0

    def predict(self, source: PathLike, output: PathLike | None = None, overrides: Sequence[str] = ()) -> Any:
        """Call the `predict` function of the run's recipe or YAML file, with `settings` under the overrides."""
        run = copy.copy(self)
        run._overrides = overrides
        settings = run._revised()
        if settings.predict is None:
            raise InputError("This run has no predict function. Name one in its YAML file: 'predict: module.function'.")
        return imported(settings.predict, "predict")(run, Path(source), None if output is None else Path(output))
