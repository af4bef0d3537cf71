"""The plan across resumes and failures: kept while its conditions hold, and lowered when a step needs it."""

import gc
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from treadle.config.schema import Settings
from treadle.data.loader import Sizes
from treadle.engine.fastpaths import compiler_missing, is_compiler_error
from treadle.engine.hardware import is_out_of_memory
from treadle.engine.plan import Plan, Planner
from treadle.errors import RestartError, TreadleError, brief
from treadle.files import replacing

log = logging.getLogger(__name__)

LIMIT_FILE = "micro_batch.json"
"""Left by a rank that ran out of memory, for all ranks to read when they start again."""
_WISHES = ("precision", "micro_batch", "channels_last", "compile", "cuda_graph")


def wish_of(settings: Settings) -> Plan:
    return Plan(**{name: getattr(settings, name) for name in _WISHES})


def precision_changes(stored: Mapping[str, Any], settings: Settings, hardware: str) -> list[str]:
    """On other hardware the precision may have to change. On the same, that is another job."""
    asked, was = stored["asked"], stored["chosen"]["precision"]
    lines = []
    if settings.precision not in ("auto", was):
        lines.append(f"precision: {was} -> {settings.precision}")
    if settings.matmul_precision != asked["matmul_precision"]:
        lines.append(f"matmul_precision: {asked['matmul_precision']} -> {settings.matmul_precision}")
    return lines if asked["device"] == hardware else []


def _within(plan: Plan, limits: Mapping[str, int]) -> Plan:
    """A re-cut is limited by rows times length, since its pass of most rows is the one with the shortest."""
    recut = plan.recut
    if recut and "length" in limits:
        recut = replace(recut, pass_length=min(recut.pass_length, limits["length"]))
    rows = min(plan.micro_batch, limits.get("rows", plan.micro_batch))
    return replace(plan, micro_batch=rows, recut=recut, cuda_graph=False)


def _limit_of(plan: Plan) -> str:
    return f"a pass's padded length to {plan.recut.pass_length}" if plan.recut else f"micro_batch to {plan.micro_batch}"


class Planning:
    def __init__(self, settings: Settings, planner: Planner, folder: Path, stored: Mapping[str, Any] | None) -> None:
        self._planner, self._limit_file = planner, folder / LIMIT_FILE
        world, wish = planner.world, wish_of(settings)
        self._wish = wish
        self.asked = {name: getattr(wish, name) for name in _WISHES} | {
            "hardware": world.first(lambda: planner.hardware.signature),
            "ranks": world.size,
            "device": world.first(lambda: planner.hardware.model),
            "matmul_precision": settings.matmul_precision,
            "sharded": planner.rehearsal.probe.strategy.lockstep,
            "share": planner.share,
        }
        lowered = world.first(self._read_limit)
        self.kept = stored is not None and stored["asked"] == self.asked
        """Whether the arithmetic is that of the stored plan."""
        usable = stored is not None and not (stored["chosen"]["compile"] and compiler_missing(planner.hardware.device))
        if stored and self.kept and all(world.gather(usable)):
            self.plan = Plan.stored(stored["chosen"])
        else:
            if stored and stored["asked"]["hardware"] == self.asked["hardware"]:
                same = [key for key in ("precision", "channels_last") if getattr(wish, key) == "auto"]
                wish = replace(wish, **{key: stored["chosen"][key] for key in same})
            elif stored:
                log.info("The hardware has changed (it was %s), so the plan is made anew.", stored["asked"]["hardware"])
            self.plan = planner.choose(wish)
        if lowered and (plan := _within(self.plan, lowered)) != self.plan:
            log.info("Lowering %s, since a larger pass ran out of memory.", _limit_of(plan))
            planner.check_cut(plan.micro_batch)
            self.plan = plan

    @property
    def record(self) -> dict[str, Any]:
        return {"asked": self.asked, "chosen": asdict(self.plan)}

    def _read_limit(self) -> dict[str, int] | None:
        left = json.loads(self._limit_file.read_bytes()) if self._limit_file.is_file() else {}
        return left["limits"] if left.get("asked") == self.asked else None

    def remedy(self, error: Exception, sizes: Sizes, first_step: bool) -> Callable[[], None] | None:
        """How to change the plan so that a step with passes of these sizes may succeed, if anything can.

        Call the result once `error`, whose frames hold the step's tensors, is gone.
        """
        plan, alone = self.plan, self._planner.world.size == 1
        picked = {"precision": "fp32", "channels_last": False}
        picked = {
            k: plain for k, plain in picked.items() if getattr(self._wish, k) == "auto" and getattr(plan, k) != plain
        }
        if is_out_of_memory(error):
            if sizes.rows == 1:
                raise TreadleError(
                    f"Out of memory with a single example in a pass ({brief(error)}). Try recompute=true, "
                    "precision=bf16, strategy=fsdp on more devices, or shorter examples."
                ) from error
            by_length = plan.recut and sizes.largest
            limits = {"length": sizes.largest // 2} if by_length else {"rows": -(-sizes.rows // 2)}
            plan = _within(plan, limits)
            log.warning("Out of memory with %d examples in a pass. Lowering %s.", sizes.rows, _limit_of(plan))
            if not alone:
                raise self._restart(limits, plan) from None
        elif alone and plan.compile and is_compiler_error(error):
            plan = replace(plan, compile=False)
            log.warning("Not compiling: the compiler raised %s.", brief(error))
        elif alone and first_step and picked and type(error) in (RuntimeError, TypeError, NotImplementedError):
            # The rehearsal ran in evaluation mode, so it did not see code that only training runs.
            plan = replace(plan, **picked)  # type: ignore[arg-type]
            log.warning("Trying the first step again in plain fp32: it raised %s.", brief(error))
        else:
            return None

        def apply() -> None:
            gc.collect()
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()
            if plan.micro_batch < self.plan.micro_batch:
                self._planner.check_cut(plan.micro_batch)
            self.plan = plan

        return apply

    def _restart(self, limits: dict[str, int], plan: Plan) -> TreadleError:
        """The other ranks are inside this step's collectives, so all must start again from a checkpoint."""
        own = self._limit_file.with_suffix(f".{self._planner.world.rank}")
        with replacing(own) as file:
            file.write(json.dumps({"asked": self.asked, "limits": limits}).encode())
        own.replace(self._limit_file)
        return RestartError(
            f"Out of memory. The same command continues from the last checkpoint, lowering {_limit_of(plan)}."
        )
