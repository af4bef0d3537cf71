"""How to run a job on this hardware: chosen by rules and counted work, never by a stopwatch."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from treadle.data.examples import Examples, TensorExamples
from treadle.data.recut import Recut
from treadle.engine import fastpaths
from treadle.engine.hardware import RATES, Hardware
from treadle.engine.objective import counts_on_device
from treadle.engine.probe import Work
from treadle.engine.recutting import Recutter
from treadle.engine.rehearsal import Rehearsal
from treadle.errors import InputError
from treadle.processes import is_daemon, usable_cores
from treadle.task import Task
from treadle.trees import tensors_in
from treadle.world import World, local

log = logging.getLogger(__name__)

_COMPILE_SECONDS = 60


@dataclass(frozen=True)
class Plan:
    """As a wish, a field may be `"auto"`."""

    precision: str
    micro_batch: Any
    channels_last: Any
    compile: Any
    cuda_graph: Any
    recut: Recut | None = None

    @classmethod
    def stored(cls, fields: Mapping[str, Any]) -> "Plan":
        return replace(cls(**fields), recut=Recut(**fields["recut"]) if fields.get("recut") else None)

    def describe(self, share: int) -> list[str]:
        paths = {"channels-last": self.channels_last, "compiled": self.compile, "CUDA graph": self.cuda_graph}
        cut = [f"micro-batches of {self.micro_batch}"] if self.micro_batch < share else []
        cut += ["re-cut by length" + ", in few shapes" * self.recut.few_shapes] if self.recut else []
        return [self.precision, *cut, *(name for name, on in paths.items() if on)]


def state_bytes(task: nn.Module) -> int:
    """This rank's weights, with gradients and two moments for those that train."""
    return sum(local(p).numel() * p.element_size() * (4 if p.requires_grad else 1) for p in task.parameters())


def choose_strategy(wish: str, task: nn.Module, hardware: Hardware, world: World) -> str:
    if world.size == 1:
        return "solo"
    if wish != "auto":
        return wish
    return world.first(lambda: "fsdp" if state_bytes(task) > 0.6 * hardware.memory else "ddp")


def choose_workers(wish: Any, examples: Examples, hardware: Hardware, world: World) -> int:
    if isinstance(examples, TensorExamples):
        return 0
    if is_daemon():
        if wish not in ("auto", 0):
            log.info("Loading without workers: a daemon process cannot start any. The result is the same.")
        return 0
    if wish != "auto":
        return int(wish)
    workers, first = automatic_workers(hardware.device, world.local_size), np.zeros(1, np.int64)
    # A forked process cannot use the GPU.
    return workers if workers and all(t.is_cpu for t in tensors_in(examples.batch(first, first))) else 0


def automatic_workers(device: torch.device, local_ranks: int) -> int:
    # On a CPU the cores are busy with the step, and without fork a script needs a main guard.
    if device.type == "cpu" or sys.platform != "linux":
        return 0
    return max(0, min(8, usable_cores() // local_ranks - 1))


def keeps_data_on_device(task: Task, examples: Examples, hardware: Hardware, world: World) -> bool:
    fits = isinstance(examples, TensorExamples) and examples.nbytes < hardware.memory / 8
    # Ranks add their counts on the host, and a task's own counts must be known there too.
    needs_host = world.size > 1 or (task.overrides("counts") and not counts_on_device(task))
    return fits and hardware.device.type != "cpu" and not needs_host


def room_for_reuse(task: Task, activation_bytes: float, hardware: Hardware, world: World) -> float:
    """The memory that reusing the blocks of activations and gradients may take; 0 unless it is ample."""
    need = state_bytes(task) + activation_bytes
    if hardware.device.type != "cpu" or world.size > 1 or need >= hardware.memory / 4:
        return 0
    return min(2e9 + 3 * need, hardware.memory / 3)


def is_coupled(task: Task) -> bool:
    """Whether an example's loss depends on the others in its pass. The task must be in its training mode."""
    norms = (m for m in task.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    return task.couples_examples or any(norm.training or norm.running_mean is None for norm in norms)


@dataclass
class Planner:
    task: Task
    hardware: Hardware
    world: World
    rehearsal: Rehearsal
    work: Work
    share: int
    """The most examples that a rank has in a step."""
    steps: int
    ragged: bool
    recutter: Recutter | None = None
    """None without lengths."""

    def choose(self, wish: Plan) -> Plan:
        """Settle each `auto`, and drop the fast paths that fail their rehearsal."""
        sharded = self.rehearsal.probe.strategy.lockstep
        most = min(self.world.gather(self._fitting() if wish.micro_batch == "auto" else wish.micro_batch))
        limit = min(self.share, most)
        self.check_cut(limit)
        most = min(most, self.share * self.world.size)  # A rank with short examples takes more than its share.
        recut = self._recut(most, limit)
        precision, recut = self._precision(wish.precision, limit, recut)
        channels_last = wish.channels_last and not sharded and bool(fastpaths.convolutions(self.task))
        if channels_last and wish.channels_last == "auto":
            kind = self.hardware.device.type
            pays = kind == "cpu" or (kind == "cuda" and precision != "fp32")
            channels_last = self._passes("channels_last", pays and self.work.flops * limit > 1e7)
        compile_ = bool(wish.compile) and (wish.compile is True or (not sharded and self._compiling_pays()))
        if compile_ and (reason := next(filter(None, self.world.gather(self._no_compiler())), None)):
            log.warning("Not compiling: %s.", reason)
            compile_ = False
        if compile_ and (wish.compile == "auto" or self.world.size > 1):
            compile_ = self._passes("compile", True)
        self.rehearsal.forget()
        one_pass = self.world.size == 1 and limit == self.share and not recut
        static = self.task.static and not self.ragged and not compile_ if wish.cuda_graph == "auto" else wish.cuda_graph
        captures = bool(self.hardware.device.type == "cuda" and one_pass and static)
        return Plan(precision, most if recut else limit, channels_last, compile_, captures, recut)

    def _recut(self, most: int, even_limit: int) -> Recut | None:
        if self.recutter is None:
            return None
        recut = self.recutter.terms(self._fitting())
        if not self.recutter.pays(recut, most, even_limit):
            return None
        coupled = "the examples interact (BatchNorm or couples_examples)" if is_coupled(self.task) else None
        if objection := coupled or self.recutter.objection(even_limit):
            log.warning("Not re-cutting by length: %s.", objection)
            return None
        return replace(recut, counted_as=self.recutter.counted_as())

    def _precision(self, wish: str, limit: int, recut: Recut | None) -> tuple[str, Recut | None]:
        """In half precision a CPU builds new kernels for each new shape, so there the re-cut keeps to a few."""
        halves = wish in ("bf16", "fp16") or (wish == "auto" and self._bf16_pays(limit, few_shapes=True))
        rounded = None
        if recut and self.recutter and all(self.world.gather(halves and self.hardware.device.type == "cpu")):
            rounded = replace(recut, few_shapes=True) if self.recutter.can_round() else None
        if wish == "auto":
            few_shapes = bool(rounded if recut else self.recutter and self.recutter.has_few_shapes())
            wish = "bf16" if self._passes("bf16", self._bf16_pays(limit, few_shapes)) else "fp32"
        return wish, rounded if rounded and wish in ("bf16", "fp16") else recut

    def _no_compiler(self) -> str | None:
        return fastpaths.compiler_missing(self.hardware.device)

    def _passes(self, path: str, wanted: bool) -> bool:
        if not all(self.world.gather(wanted)):
            return False
        if objection := self.rehearsal.objection(path, self.ragged):
            log.warning("Not using %s: in the rehearsal %s.", path, objection)
        return not objection

    def _fitting(self) -> int:
        room = 0.85 * self.hardware.memory - state_bytes(self.task)
        return max(1, int(room // max(1.5 * self.work.activation_bytes, 1)))

    def _bf16_pays(self, limit: int, few_shapes: bool) -> bool:
        weights = list(self.task.parameters())
        if "bf16" not in self.hardware.precisions or any(p.dtype != torch.float32 for p in weights):
            return False
        flops = self.work.flops * limit
        if self.hardware.device.type != "cpu":
            return flops > 1e8
        # A CPU pays for each cast, and builds new kernels for each new shape.
        least = 1e8 if not self.ragged else 3e9 if few_shapes else 5e10
        return flops > least and flops > 96 * sum(p.numel() for p in weights)

    def _compiling_pays(self) -> bool:
        """Fusing saves about two trips of each activation through memory."""
        if self.hardware.device.type == "mps" or self.ragged:
            return False
        arithmetic, traffic = RATES[self.hardware.device.type]
        saved = 2 * self.share * self.work.activation_bytes / traffic
        step = self.share * self.work.flops / arithmetic + 3 * saved
        worthwhile = saved > 0.1 * step and saved > (5e-3 if self.hardware.device.type == "cpu" else 5e-4)
        return worthwhile and saved * self.steps > 5 * _COMPILE_SECONDS

    def check_cut(self, limit: int) -> None:
        """Refuse a cut that would change the gradient, or say what it changes if that cannot be helped."""
        if limit >= self.share and self.world.size == 1:
            return
        if is_coupled(self.task):
            log.warning(
                "This task's examples interact (BatchNorm or couples_examples), and each pass sees at most "
                "%d of them. Batch statistics and contrasts cover those, not the whole step.",
                limit,
            )
        elif (error := self.rehearsal.cut_error(limit)) is not None:
            raise InputError(
                f"This run cuts each step into passes of at most {limit}, but the task's gradient changes by "
                f"{error:.1%} when a batch is cut. If its loss is a mean over tokens or frames, define "
                "counts(batch) to say how many (and mask the padding). If its examples interact, as in a "
                "contrastive loss, set couples_examples = True; if the loss is a sum, set sums_losses = True."
            )
