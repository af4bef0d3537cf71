"""A profiler trace of a few steps."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from treadle.runner.context import Context

log = logging.getLogger(__name__)


@contextmanager
def profiled(context: Context, on: bool) -> Iterator[Callable[[], None]]:
    """Yields what to call after each step. The trace leaves out the first two, which warm up."""
    if not on or context.world.rank > 0:
        yield lambda: None
        return

    def write(profiler: torch.profiler.profile) -> None:
        path = context.folder.path / "profile.json"
        profiler.export_chrome_trace(str(path))
        log.info("Wrote the profile %s, which opens in Perfetto or chrome://tracing.", path)

    steps = torch.profiler.schedule(wait=1, warmup=1, active=5, repeat=1)
    with torch.profiler.profile(schedule=steps, on_trace_ready=write, record_shapes=True) as profiler:
        yield profiler.step
