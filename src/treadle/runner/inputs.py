"""A job's task and data, checked and made ready."""

import json
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from treadle.checkpoint.tensors import check_storable
from treadle.config.schema import Settings
from treadle.config.validate import with_defaults
from treadle.data.cut import Cut
from treadle.data.examples import Examples, TensorExamples, examples_of
from treadle.data.loader import Loader
from treadle.data.order import Ids, Source, order_of
from treadle.data.recut import Recut, longest_below_rungs
from treadle.data.stream import Stream
from treadle.engine.hardware import Hardware
from treadle.engine.plan import choose_workers, keeps_data_on_device
from treadle.engine.probe import short_examples
from treadle.errors import InputError
from treadle.job import Job
from treadle.parallel.strategy import Solo
from treadle.runner.context import Build
from treadle.seeds import derive, seed_globals
from treadle.task import Task
from treadle.trees import encode
from treadle.world import World


def _task_of(job: Any) -> Task:
    if not isinstance(job, Job):
        raise InputError(f"build returned a {type(job).__name__}. Return treadle.Job(task, train, val).")
    task = (
        vars(job.task).get("_modules", {}).get("_orig_mod", job.task) if isinstance(job.task, nn.Module) else job.task
    )
    if not isinstance(task, Task):
        raise InputError(
            f"The task is a {type(task).__name__}, not a treadle.Task. Wrap a model as "
            "treadle.Supervised(model, loss_fn), or subclass treadle.Task and return the loss from forward(batch)."
        )
    if not task.overrides("forward"):
        raise InputError(f"{type(task).__name__} needs a forward(self, batch) that returns its loss.")
    return task


def _lengths_of(job: Job) -> Ids | None:
    given = job.lengths if job.lengths is not None or not isinstance(job.train, Source) else job.train.lengths
    if given is None:
        return None
    lengths = np.asarray(given.cpu() if isinstance(given, Tensor) else given)
    if lengths.shape != (len(job.train),) or lengths.dtype.kind not in "iu" or lengths.min() < 0:
        raise InputError(
            f"lengths must hold one integer, 0 or more, for each of the {len(job.train)} training examples, "
            f"but has shape {lengths.shape} and type {lengths.dtype}."
        )
    return lengths.astype(np.int64, copy=False)


class Layout(NamedTuple):
    """How the examples of a step are spread over ranks and passes."""

    limit: int
    recut: Recut | None
    hardware: Hardware
    world: World
    strategy: Solo


@dataclass
class Inputs:
    settings: Settings
    """With the job's defaults."""
    job: Job
    task: Task
    train: Examples
    validation: dict[str, Examples]
    """By the prefix of their metrics."""
    lengths: Ids | None
    seed: int

    @classmethod
    def build(cls, build: Build, settings: Settings, assets: dict[str, Any] | None, stage: int = 0) -> "Inputs":
        seed_globals(derive(settings.seed, "build"))
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(settings.seed)
        job = build(settings, assets)
        task = _task_of(job)
        settings = with_defaults(settings, {**job.defaults, **({"compile": True} if task is not job.task else {})})
        try:
            json.dumps(job.assets)
        except (TypeError, ValueError) as error:
            raise InputError(f"The job's assets must be JSON data: {error}") from None
        seed = derive(settings.seed, "stage", stage)
        train = examples_of(job.train, job.collate, derive(seed, "examples"), "train")
        named = isinstance(job.val, dict) and all(isinstance(name, str) for name in job.val)
        sets = {f"val/{name}": data for name, data in job.val.items()} if named else {"val": job.val}
        validation = {
            name: examples_of(data, job.collate, derive(settings.seed, name), name)
            for name, data in sets.items()
            if data is not None
        }
        if not validation and (settings.keep.best or settings.early_stopping):
            raise InputError("keep.best and early_stopping go by a validation metric. Pass a validation set.")
        return cls(settings, job, task, train, validation, _lengths_of(job), seed)

    def initialise_lazy_layers(self) -> None:
        """Layers such as `LazyLinear` learn their shapes from a first batch."""
        if any(map(nn.parameter.is_lazy, self.task.parameters())):
            ids = short_examples(self.job.train, self.lengths)[:2]
            batch = self.train.batch(ids, ids)
            seed_globals(derive(self.settings.seed, "lazy"))
            with torch.no_grad():
                self.task.eval()(batch)

    def check_storable(self) -> None:
        tensors: dict[str, Tensor] = {}
        for name, value in self.task.state_dict().items():
            encode(value, tensors, name)
        for name, tensor in tensors.items():
            check_storable(name, tensor)

    def stream(self, cursor: int) -> Stream:
        settings = self.settings
        if settings.batch_length and self.lengths is None:
            raise InputError("batch_length needs the examples' lengths. Pass lengths=, one integer for each.")
        regular = settings.batch_length is None and cursor % settings.batch_size == 0
        order = order_of(self.job.train, derive(self.seed, "order"), settings.batch_size if regular else None)
        return Stream(order, settings.batch_size, self.lengths, settings.batch_length)

    def loader(self, examples: Examples, layout: Layout) -> Loader:
        """With an even cut."""
        limit, _, hardware, world, strategy = layout
        resident = isinstance(examples, TensorExamples) and keeps_data_on_device(self.task, examples, hardware, world)
        if isinstance(examples, TensorExamples):
            examples.keep_on(hardware.device if resident else torch.device("cpu"))
        workers = choose_workers(self.settings.workers, examples, hardware, world)
        pin_for = hardware.device if hardware.device.type == "cuda" and not resident else None
        return Loader(examples, Cut(limit, world.rank, world.size), workers, pin_for, strategy.lockstep)

    def training_loader(self, layout: Layout) -> Loader:
        loader = replace(self.loader(self.train, layout), lengths=self.lengths)
        if layout.recut is None or self.lengths is None:
            return loader
        rungs = longest_below_rungs(self.lengths) if layout.recut.few_shapes else None
        return loader.by_length(self.lengths, layout.recut, rungs)
