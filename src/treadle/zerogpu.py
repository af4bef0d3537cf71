"""Training on Hugging Face ZeroGPU, as a chain of short GPU calls that each resume the last."""

import functools
import importlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, overload

from treadle.errors import ExampleError, InputError, TreadleError
from treadle.units import seconds

__all__ = ["Progress", "train_on_zerogpu"]

log = logging.getLogger(__name__)

Trainer = Callable[..., Any] | str | os.PathLike[str]
Size = Literal["large", "xlarge"] | None

_SHORTEST = 10
"""Seconds. A shorter call would go on starting CUDA and loading the checkpoint."""
_FRUITLESS = 3
"""Calls in a row that may end without a new checkpoint."""
_TRY_LATER = re.compile(
    "quota exceeded|exceeded your|reached its GPU limit|ZeroGPU credits|No GPU was available|Expired ZeroGPU"
)


@dataclass(frozen=True)
class Progress:
    """Where a run stands after a GPU call, or after the refusal of one."""

    state: Literal["training", "paused", "finished"]
    """The chain goes on only after `training`. After `paused`, the same call resumes the run."""
    step: int
    """The step of the newest checkpoint."""
    run_dir: Path
    message: str
    """A line to show the visitor."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """From the last GPU call that returned."""
    gpu_seconds: float = 0.0
    """The time that this chain has spent in GPU calls."""

    def __str__(self) -> str:
        return self.message


class Chain(Protocol):
    def __call__(
        self, *args: Any, run_dir: str | os.PathLike[str], mirror: str | None = None, **kwargs: Any
    ) -> Iterator[Progress]: ...


@overload
def train_on_zerogpu(
    train: Trainer, *, duration: float | str = ..., budget: float | str | None = ..., size: Size = ...
) -> Chain: ...
@overload
def train_on_zerogpu(
    *, duration: float | str = ..., budget: float | str | None = ..., size: Size = ...
) -> Callable[[Trainer], Chain]: ...
def train_on_zerogpu(
    train: Trainer | None = None, *, duration: float | str = 60, budget: float | str | None = "10m", size: Size = None
) -> Chain | Callable[[Trainer], Chain]:
    """Make a generator function that trains in GPU calls of at most `duration`, and yields after each.

    Call this, or decorate with it, before Gradio launches: that is when the platform looks for GPU functions.

    `train(*args, **settings)` builds a task, hands `settings` to `treadle.fit` and returns its result.
    `settings` has `run_dir`, `time_limit`, `save_every` and the caller's other keywords. `train` may also be
    a recipe or a YAML file, and the arguments are then its `key=value` overrides. Arguments must pickle.

    One call of the generator spends at most `budget` of the visitor's GPU time; None allows all they have.
    Its `mirror` is read and written between GPU calls, which costs no quota.
    """
    if train is None:
        return lambda train: train_on_zerogpu(train, duration=duration, budget=budget, size=size)
    try:
        longest, allowed = int(seconds(duration)), float("inf") if budget is None else seconds(budget)
    except ValueError as error:
        raise InputError(f"duration and budget: {error}.") from None
    if not 1 <= longest < 86400 or allowed < 1:  # The platform's client drops whole days.
        raise InputError("duration must be between a second and a day, and budget a second or more.")
    try:
        import spaces
    except ModuleNotFoundError:
        raise InputError("ZeroGPU needs the spaces package. Run: pip install 'treadle[zerogpu]'") from None
    function = train if callable(train) else functools.partial(_train_recipe, train)

    # The duration is an argument, since a function keeps the duration that it was first decorated with.
    @spaces.GPU(duration=lambda request, *_: request, size=size)
    def on_gpu(request: int, args: tuple[Any, ...], settings: dict[str, Any]) -> Any:
        try:
            result = function(*args, **settings)
            if not hasattr(result, "finished"):
                raise InputError("The function given to train_on_zerogpu must return what treadle.fit returns.")
        except (TreadleError, ExampleError) as error:
            return error  # If it were raised, the platform would pass on only the name of its class.
        return result.finished, dict(result.metrics)

    def chain(
        *args: Any, run_dir: str | os.PathLike[str], mirror: str | None = None, **kwargs: Any
    ) -> Iterator[Progress]:
        if "time_limit" in kwargs:
            raise InputError("The chain sets time_limit. Give train_on_zerogpu a duration or a budget.")
        folder = Path(run_dir).expanduser().absolute()

        def call(request: int, limit: float) -> Any:
            timing = {"time_limit": limit, "save_every": f"{max(limit / 4, 0.01):.2f}s"}
            return on_gpu(request, args, {"run_dir": folder, **timing, **kwargs})

        yield from _run(call, folder, mirror, longest, allowed)

    return chain


def _train_recipe(recipe: str | os.PathLike[str], /, *overrides: str, **settings: Any) -> Any:
    import treadle

    return treadle.train(recipe, [*overrides, *(f"{key}={value}" for key, value in settings.items())])


def _run(
    call: Callable[[int, float], Any], run_dir: Path, mirror: str | None, longest: int, budget: float
) -> Iterator[Progress]:
    # Each worker is forked from here, so what is loaded now costs no GPU time later.
    importlib.import_module("treadle.runner.session")
    shortest = int(min(_SHORTEST, longest, budget))
    share = 0.8  # The rest of a call is for what precedes fit: starting CUDA and building the task.
    spent, fruitless = 0.0, 0
    metrics: Mapping[str, float] = {}
    step, lag = _settle(run_dir, mirror)

    def progress(state: Any, message: str) -> Progress:
        log.info("%s", message)
        return Progress(state, step, run_dir, message + lag, metrics, spent)

    while (request := int(min(longest, budget - spent))) >= shortest:
        began, outcome = time.monotonic(), None
        try:
            outcome = call(request, share * request)
        except Exception as error:
            said = _platform_message(error)
            if "illegal duration" in said or "larger than the maximum" in said:
                if request == shortest:
                    raise InputError(f"ZeroGPU refuses even a call of {request} seconds. {said}") from None
                longest = max(request // 2, shortest)
                continue
            # The platform scales a request before it compares it with what is left.
            if left := re.search(r"(\d+)s requested vs\. (\d+)s left", said):
                longest = min(request * int(left[2]) // max(int(left[1]), 1), request - 1)
                if longest >= shortest:
                    continue
            if _TRY_LATER.search(said):
                yield progress("paused", f"Paused at step {step}; start again later to go on. {said}")
                return
            if "GPU task aborted" not in said:
                raise
        spent += min(time.monotonic() - began, request)  # Anything more was spent in the queue.
        before, (step, lag) = step, _settle(run_dir, mirror)
        if isinstance(outcome, Exception):
            raise outcome
        finished, metrics = outcome or (False, metrics)
        if finished:
            yield progress("finished", f"Finished at step {step}.")
            return
        fruitless = 0 if step > before else fruitless + 1
        if fruitless == _FRUITLESS:
            raise TreadleError(
                f"{fruitless} GPU calls in a row ended without a checkpoint past step {step}. Either a call "
                f"of {request} seconds is too short to start, take a step and save, or its process crashes. "
                "Raise duration, load data before the call, or look for the crash in the Space's log."
            )
        if outcome is None:
            share = max(share * 0.7, 0.2)
        note = "" if outcome else " The last GPU call was aborted, so the next will stop sooner."
        yield progress("training", f"Trained to step {step}.{note}")
    yield progress(
        "paused", f"Paused at step {step}, after the {budget:.0f} GPU seconds allowed. Start again to go on."
    )


def _platform_message(error: Exception) -> str:
    """What the platform said, which is all that tells its errors apart; empty for any other error."""
    import gradio

    # Gradio 4's errors have no title.
    title = getattr(error, "title", "ZeroGPU")
    return f"{title}: {error.message}" if isinstance(error, gradio.Error) else ""


def _settle(run_dir: Path, mirror: str | None) -> tuple[int, str]:
    """Level the run folder and its mirror. Gives the newest step, and a sentence if the mirror is behind."""
    from treadle.checkpoint.reading import steps_in
    from treadle.runner.folder import RunFolder
    from treadle.world import World

    level = True
    if mirror:
        with RunFolder(run_dir, str(mirror), World()).locked() as folder:
            folder.mirror.restore()
            level = folder.mirror.close()
    lag = "" if level else " The mirror is behind, so a restart of the Space would lose work: see its log."
    return max(steps_in(run_dir / "checkpoints"), default=0), lag
