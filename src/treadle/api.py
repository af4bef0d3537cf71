"""Training from Python, with a task in hand or from a recipe or YAML file."""

import inspect
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.config.schema import Settings
from treadle.config.trajectory import as_json, short_hash, trajectory
from treadle.config.validate import stages_of, validate
from treadle.errors import InputError
from treadle.imports import imported
from treadle.result import Result
from treadle.tracking.records import Observer

if TYPE_CHECKING:
    from treadle.runner.context import Build
    from treadle.task import Task


def settings_for_fit(keywords: dict[str, Any]) -> Settings:
    if hasattr(keywords.get("optimizer"), "param_groups"):
        raise InputError(
            "optimizer is an optimizer object. Describe it instead: optimizer={'name': 'adamw', 'lr': 1e-3}."
        )
    if recipe_only := sorted(keywords.keys() & {"build", "predict", "exporters"}):
        raise InputError(f"{recipe_only[0]} belongs in a YAML file, since fit is given the task itself.")
    settings = validate(Settings, keywords)
    stages_of(settings)
    return settings


def fit(
    task: "Task",
    train: Any,
    val: Any = None,
    *,
    collate: Callable[[list[Any]], Any] | None = None,
    lengths: Any = None,
    observers: Sequence[Observer] = (),
    **settings: Any,
) -> Result:
    """Train `task` in place, or continue the run in `run_dir`. The other keywords are `Settings`.

    `train` and `val` are map-style datasets; `val` may also be a dict of them by name. `collate` joins a list
    of examples into a batch, and `lengths` has one integer for each training example.

    At `time_limit` this returns with `finished=False`. SIGTERM saves and exits with status 75; Ctrl-C saves
    and raises `KeyboardInterrupt`.
    """
    began = time.monotonic()
    checked = settings_for_fit(settings)
    from treadle.job import Job
    from treadle.runner import session

    job = Job(task, train, val, collate, lengths)
    return session.run(lambda *_: job, checked, type(task).__name__.lower(), began, observers, returns_task=True)


def evaluate(
    task: "Task", data: Any, *, collate: Callable[[list[Any]], Any] | None = None, **settings: Any
) -> dict[str, float]:
    """The metrics of `task`, as it is, on a test set or a dict of them. Nothing is written.

    Of the settings, `batch_size`, `micro_batch`, `device`, `precision` and `workers` matter.
    """
    from treadle.job import Job
    from treadle.runner.evaluation import evaluate_weights

    job, modes = Job(task, None, data, collate), [(module, module.training) for module in task.modules()]
    try:
        metrics = evaluate_weights(
            lambda *_: job, settings_for_fit(settings | {"strategy": "ddp"}), {}, None, task.current_step, None
        )
    finally:
        for module, mode in modes:
            module.training = mode
    return {name.removeprefix("val/"): value for name, value in metrics.items()}


def builder(settings: Settings, **extras: Any) -> "Build":
    """The `build` function of these settings. It gets the assets, and each extra, if it has a parameter for them."""
    function = imported(settings.build or "", "build")
    parameters = dict(inspect.signature(function).parameters)
    extras = {"evaluating": False, "metrics": None} | extras
    keywords = {name: value for name, value in extras.items() if parameters.pop(name, None)}
    return lambda settings, assets: function(*(settings, assets)[: len(parameters)], **keywords)


def job_name(path: Path) -> str:
    from treadle.config.compose import RECIPES

    return f"{path.parent.name}-{path.stem}".removesuffix("-default") if RECIPES in path.parents else path.stem


def with_run_dir(settings: Settings, path: Path) -> Settings:
    """Without a `run_dir`, equal settings get the same folder, so the same command resumes."""
    if settings.run_dir is not None:
        return settings
    stages = [as_json(stage) for stage in stages_of(settings)]
    named_by = ("build", "precision", "matmul_precision", "resume_from")
    key = short_hash([trajectory(stage) | {name: stage[name] for name in named_by} for stage in stages])
    return settings.model_copy(update={"run_dir": Path("runs", f"{job_name(path)}-{key}")})


def train_composed(settings: Settings, path: Path, began: float, observers: Sequence[Observer] = ()) -> Result:
    from treadle.runner import session

    details = {"source": str(path)}
    return session.run(
        builder(settings), with_run_dir(settings, path), job_name(path), began, observers, details=details
    )


def train(recipe: str | os.PathLike[str], overrides: Sequence[str] = (), observers: Sequence[Observer] = ()) -> Result:
    """`treadle train` from Python: a recipe's name or a YAML file, and `key=value` overrides."""
    began = time.monotonic()
    from treadle.config.compose import compose, locate

    path = locate(os.fspath(recipe))
    return train_composed(compose(path, overrides), path, began, observers)
