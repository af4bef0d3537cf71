"""One call that trains: devices, ranks, the run folder and the signals around its stages."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from treadle.config.schema import Settings
from treadle.engine.hardware import Hardware, available, choose
from treadle.errors import PAUSED, InputError, TreadleError
from treadle.loop.stopping import JOB_END, OBSERVER, Paused, Stop
from treadle.parallel import ranks
from treadle.result import Result
from treadle.runner.context import Build, Context
from treadle.runner.folder import RunFolder, new_folder
from treadle.runner.planning import LIMIT_FILE
from treadle.runner.stages import Stages
from treadle.seeds import preserved
from treadle.tracking.display import Display
from treadle.tracking.outputs import Outputs
from treadle.tracking.records import Observer
from treadle.world import World

log = logging.getLogger(__name__)

_MIRROR_GRACE = 20
"""The seconds that the mirror gets after a signal. A kill usually follows at 30."""


def find_place(settings: Settings) -> tuple[World, torch.device]:
    devices = settings.devices
    gpus = devices if isinstance(devices, list) else None
    if devices == "auto":
        wanted = sum(device.type == "cuda" for device in available()) if settings.device != "cpu" else 1
    else:
        wanted = len(devices) if isinstance(devices, list) else devices
    world = ranks.place(max(wanted, 1))
    device = choose(settings.device, gpus, world.local_rank, world.local_size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if device.type == "cuda" and settings.precision == "bf16" and not torch.cuda.is_bf16_supported():
        raise InputError(f"{torch.cuda.get_device_name(device)} cannot run bf16. Use precision=fp16 or auto.")
    return world, device


def _watch_for_restart(folder: Path, stop: Stop) -> None:
    """Ranks that were started here take a lower micro-batch limit by starting again."""

    def stamp() -> int | None:
        return (folder / LIMIT_FILE).stat().st_mtime_ns if (folder / LIMIT_FILE).exists() else None

    if launcher := ranks.launcher():
        before = stamp()
        launcher.should_restart = lambda: stamp() != before and stop.reason is None


def _close(context: Context, stages: Stages, finished: bool) -> None:
    stop, folder = context.stop, context.folder
    if stop.impatient:
        if folder.mirror:
            folder.mirror.close(0)
        return
    try:
        folder.store.wait()
    finally:
        with suppress(TreadleError):
            if finished or stop.reason:
                context.outputs.mark(stages.progress.step, "finish" if finished else "pause", reason=stop.reason)
        if folder.mirror:
            left = max(stop.deadline - time.monotonic() - 0.5, 1.0)
            patience = min(left, _MIRROR_GRACE) if stop.signalled else left
            folder.mirror.close(None if patience == float("inf") else patience)
        context.outputs.close(finished, stop.deadline - 0.5)


def run(
    build: Build,
    settings: Settings,
    name: str,
    began: float,
    observers: Sequence[Observer] = (),
    returns_task: bool = False,
    details: dict[str, Any] | None = None,
) -> Result:
    """`name` starts the name of a new run folder, and `began` is when the time limit began."""
    if settings.trackers:
        from treadle.tracking.trackers import check

        check([tracker.model_dump() for tracker in settings.trackers])
    world, device = find_place(settings)
    level = logging.ERROR if world.rank else logging.WARNING if settings.quiet else logging.INFO
    stop, finished = Stop(began, settings.time_limit), False
    with ExitStack() as stack:
        display = stack.enter_context(Display(level).attached())
        stack.enter_context(stop.listening())
        stack.enter_context(preserved(device))
        world = stack.enter_context(ranks.joined(world, device))
        if world.size > 1 and (launcher := ranks.launcher()):
            stop.relay = launcher.relay
        path = settings.run_dir or Path(world.first(lambda: new_folder(name)))
        folder = stack.enter_context(RunFolder(path, settings.mirror, world).locked())
        if settings.run_dir and world.size > 1:
            _watch_for_restart(folder.path, stop)
        outputs = Outputs(display, observers, lambda: stop.request(OBSERVER))
        hardware = Hardware.of(device, world.local_size)
        context = Context(settings, world, hardware, folder, outputs, stop, returns_task, details or {})
        stages = Stages(context, build)
        try:
            stages.run()
            finished = True
        except Paused:
            advice = "Run the same command again" if settings.run_dir else f"Run it again with run_dir={path}"
            level = logging.INFO if stop.reason == OBSERVER else logging.WARNING
            log.log(level, "Paused at step %d by %s. %s to continue.", stages.progress.step, stop.reason, advice)
        finally:
            _close(context, stages, finished)
        world.close()  # No rank goes on to read the run folder before it is complete.
        if not finished and world.rank == 0 and settings.run_dir:
            stop.requeue()
        if stop.reason == "SIGINT":
            raise KeyboardInterrupt
        if stop.signalled or (stop.reason == JOB_END and not finished):
            raise SystemExit(PAUSED)
    return Result(stages.progress.step, finished, dict(stages.progress.metrics), path)
