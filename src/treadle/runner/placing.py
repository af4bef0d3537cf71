"""Putting a task on its device, or its shards on theirs."""

from contextlib import AbstractContextManager, ExitStack

import torch

from treadle.config.schema import Settings
from treadle.engine.hardware import Hardware, switches
from treadle.engine.plan import state_bytes
from treadle.errors import ChangedRunError, DivergedError
from treadle.loop.health import Spike
from treadle.loop.stopping import Paused
from treadle.parallel.materialize import is_meta, materialize
from treadle.parallel.strategy import Replicated, Solo
from treadle.task import Task
from treadle.world import World


def reference_precision(settings: Settings) -> str:
    """That of the probe, and of the figures that describe the final weights: fp32, unless another was asked for."""
    return settings.precision if settings.precision in ("bf16", "fp16") else "fp32"


def torch_switches(settings: Settings) -> AbstractContextManager[None]:
    matmul = settings.matmul_precision or ("high" if settings.precision == "tf32" else "highest")
    return switches(matmul, settings.cudnn.model_dump(), settings.deterministic)


def place(
    task: Task, strategy: str, hardware: Hardware, world: World, seed: int, unwrap: ExitStack | None = None
) -> Solo:
    """When `unwrap` closes in a way that all ranks share, a sharded task becomes whole again."""
    if strategy == "fsdp":
        from treadle.parallel.sharded import Sharded

        home = hardware.device if state_bytes(task) < 2 * hardware.memory else torch.device("cpu")
        sharded = Sharded(task, hardware.device, seed, min(world.gather(hardware.memory)))

        def make_whole(kind: type[BaseException] | None, *_: object) -> None:
            if kind in (None, Paused, Spike, ChangedRunError, DivergedError):
                sharded.unwrap(home)

        if unwrap is not None:
            unwrap.push(make_whole)
        return sharded
    if is_meta(task):
        materialize(task, seed)
    task.to(hardware.device)
    return Solo() if world.size == 1 else Replicated(task, hardware.device)


def summary(task: Task) -> str:
    sizes = {True: 0, False: 0}
    for parameter in task.parameters():
        sizes[parameter.requires_grad] += parameter.numel()
    return f"{type(task).__name__}: {sizes[True]:,} trainable and {sizes[False]:,} frozen parameters"
