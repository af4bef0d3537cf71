"""The whole step as one CUDA graph: forward, backward, clipping, optimizer and averages."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from treadle.engine.objective import Counts, Pass
from treadle.engine.step import Guard, Outcome, Stepper
from treadle.errors import brief
from treadle.trees import map_tensors, tensors_in

log = logging.getLogger(__name__)

_WARM_UP = 3


def _form(each: Pass) -> str:
    """Everything about a pass that a graph would freeze."""
    counts = {name: count if isinstance(count, Tensor) else count > 0 for name, count in each.counts.named.items()}
    return repr(map_tensors(lambda tensor: (tensor.shape, tensor.dtype), (each.batch, counts)))


class GraphStepper(Stepper):
    """The warm-up steps are real ones, and capturing runs nothing, so the run is the same as an eager one.
    A step of any other form than the captured one runs eagerly."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._stream = torch.cuda.Stream(self.device)
        self._graph: Any = None
        self._eager_steps: float = _WARM_UP if self.on_device else float("inf")

    def run(self, step: int, passes: Sequence[Pass], totals: Counts, guard: Guard, seeds: bool = True) -> Outcome:
        (each,) = passes
        if self._graph is None and self._eager_steps == 0:
            self._capture(step, each)
        if self._graph is None or _form(each) != self._captured_form:
            self._eager_steps -= 1
            main = torch.cuda.current_stream(self.device)
            self._stream.wait_stream(main)
            try:
                with torch.cuda.stream(self._stream), self._watch() if self._eager_steps == 0 else nullcontext():
                    return super().run(step, passes, totals, guard)
            finally:
                main.wait_stream(self._stream)
        for fixed, fresh in zip(self._inputs, tensors_in((each.batch, each.counts.named)), strict=True):
            fixed.copy_(fresh)
        self.seed_pass(step, each.key, 0)
        self.whole = False
        self._graph.replay()
        skipped, norm, *values = self._outputs.clone().unbind()
        return Outcome([(dict(zip(self._names, values, strict=True)), each.counts)], skipped, norm)

    @contextmanager
    def _watch(self) -> Iterator[None]:
        """Give up if the last warm-up step waits for the device: a failed capture can leave CUDA unusable."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if any("called a synchronizing" in str(warning.message) for warning in caught):
            log.warning("Not using a CUDA graph: the step reads a value back from the device.")
            self._eager_steps = float("inf")

    def _capture(self, step: int, each: Pass) -> None:
        batch, named = map_tensors(Tensor.clone, (each.batch, each.counts.named))
        fixed = Pass(batch, Counts(each.counts.examples, named), each.key)
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        try:
            # The loader's and the store's threads may use CUDA meanwhile.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                outcome = super().run(step, [fixed], fixed.counts, nullcontext, seeds=False)
                values = outcome.measured[0][0]
                scalars: Any = (outcome.skipped, outcome.norm, *values.values())
                self._outputs = torch.stack(
                    [(self._zero + scalar).double() for scalar in scalars if scalar is not None]
                )
        except Exception as error:
            torch.cuda.set_stream(main)
            log.warning("Not using a CUDA graph: capturing the step raised %s.", brief(error))
            self._eager_steps = float("inf")
        else:
            self._graph, self._names, self._captured_form = graph, list(values), _form(each)
            self._inputs = tensors_in((batch, named))
        self.whole = True
