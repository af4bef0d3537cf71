"""The tensors that a stage trains, and their way into and out of checkpoints."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint.reading import Checkpoint
from treadle.checkpoint.store import Parts
from treadle.checkpoint.tensors import shard_for, whole
from treadle.checkpoint.weights import assign, weights_of
from treadle.config.schema import Settings
from treadle.errors import InputError, listed
from treadle.optim.ema import MovingAverage
from treadle.optim.optimizer import Optimizer
from treadle.optim.scaler import LossScale
from treadle.task import Task

log = logging.getLogger(__name__)


def make_optimizer(task: Task, settings: Settings) -> Optimizer:
    chosen = settings.optimizer
    options = chosen.extra | ({} if chosen.lr is None else {"lr": chosen.lr})
    return Optimizer(task, chosen.name, options, [group.model_dump() for group in chosen.groups])


def carry_over(task: Task, weights: Mapping[str, Any]) -> None:
    """Load the weights that the stage before ended with, as far as this stage's task has them."""
    own = weights_of(task)
    fitting = {n: w for n, w in weights.items() if n in own and getattr(w, "shape", 0) == getattr(own[n], "shape", 0)}
    if not fitting:
        raise InputError("This stage's task shares no weight with the stage before. Keep their names and shapes.")
    if fresh := [name for name in own if name not in fitting]:
        log.info("New in this stage, and so freshly initialised: %s", listed(fresh, 8))
    assign(task, fitting)


class State:
    """Make it once the weights have their values and their layout."""

    def __init__(self, task: Task, settings: Settings, device: torch.device, precision: str) -> None:
        self.task = task
        self.optimizer = make_optimizer(task, settings)
        self.scaler = LossScale(device) if precision == "fp16" else None
        self.averages = {
            name: MovingAverage(task, ema.decay, ema.warmup, ema.modules) for name, ema in settings.ema.items()
        }

    def parts(self) -> Parts:
        return {
            "model": weights_of(self.task),
            "optimizer": self.optimizer.state(),
            "scaler": self.scaler.state() if self.scaler else {},
            "ema": {f"{n}/{key}": t for n, average in self.averages.items() for key, t in average.tensors.items()},
        }

    @property
    def aliases(self) -> dict[str, dict[str, str]]:
        return {name: average.aliases for name, average in self.averages.items()}

    @torch.no_grad()
    def load(self, checkpoint: Checkpoint, optimizer_name: str) -> None:
        """All but the weights. What a branch's source did not have starts anew."""

        def read(like: Tensor | None, value: Any) -> Any:
            return whole(value) if like is None else shard_for(like, value)

        saved_name = checkpoint.record["identity"]["settings"]["optimizer"]["name"]
        if saved_name == optimizer_name:
            self.optimizer.load(checkpoint.part("optimizer"), read)
        else:
            log.warning("The optimizer starts anew: the checkpoint has the state of %s.", saved_name)
        if self.scaler:
            self.scaler.load(whole(checkpoint.part("scaler")))
        saved = checkpoint.part("ema")
        for name, average in self.averages.items():
            for key, tensor in average.tensors.items():
                if f"{name}/{key}" in saved:
                    tensor.copy_(shard_for(tensor, saved[f"{name}/{key}"]))
