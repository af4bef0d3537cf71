"""Step, log, evaluate, save, stop."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from treadle.data.loader import Loaded, Loader, Sizes
from treadle.data.stream import Stream
from treadle.engine.evaluate import Fetch
from treadle.engine.objective import Counts, Pass, add_counts, count
from treadle.engine.step import Stepper
from treadle.loop.progress import Progress
from treadle.loop.ranking import Ranking
from treadle.loop.reporting import Reporter
from treadle.loop.saving import Saver
from treadle.loop.stopping import Paused, Stop
from treadle.tracking.records import Record
from treadle.trees import to_device
from treadle.units import Interval
from treadle.world import World

EPOCH = Interval(1, "epoch")


@dataclass
class Loop:
    progress: Progress
    total: int
    stream: Stream
    loader: Loader
    stepper: Stepper
    schedule: Callable[[int], float]
    validate: Callable[[Fetch, bool], dict[str, float]] | None
    """Its second argument says whether this is the last step."""
    ranking: Ranking
    reporter: Reporter
    saver: Saver
    stop: Stop
    world: World
    log_every: Interval
    eval_every: Interval
    keep_every: Interval | None
    counted_as: Mapping[str, str] | None = None
    after_step: Callable[[], None] = lambda: None
    under_way: Sizes | None = None
    """Of the step that is being computed."""

    def run(self) -> None:
        """Train to the end, or raise `Paused` between two whole steps. Either way, the caller saves."""
        progress = self.progress
        self._save_wanted = False
        if progress.reported < progress.step:  # The run was paused during this step's validation.
            self._conclude()
        passed = {rollback["start"]: rollback["end"] for rollback in progress.rollbacks}
        with self.loader.open(self.stream.draws(progress.cursor, self.total - progress.step, passed)) as batches:
            while progress.step < self.total and not progress.stopped_early:
                self._step(batches)
                self._conclude()

    def _conclude(self) -> None:
        progress, last = self.progress, self.progress.step == self.total
        epochs = progress.previous_cursor / self.reporter.epoch_size, self.reporter.epoch

        def due(interval: Interval | None) -> bool:
            return interval is not None and interval.ends(progress.step, *epochs)

        logs, prints = last or due(self.log_every), last or due(EPOCH)
        validates = self.validate is not None and (last or due(self.eval_every))
        if due(self.keep_every) and progress.step not in progress.permanent:
            progress.permanent.append(progress.step)
        if logs or prints or validates:
            self.reporter.settle()
            metrics = self._validate(last) if validates else {}
            self.reporter.report(logs or progress.stopped_early, prints, metrics)
        progress.reported = progress.step
        kept = (validates or self.keep_every) and progress.step in progress.keep
        if (kept or self._save_wanted or due(self.saver.every)) and not (last or progress.stopped_early):
            self.save()

    def _step(self, batches: Iterator[Loaded]) -> None:
        progress, stepper, began = self.progress, self.stepper, time.perf_counter()
        self.saver.store.check()
        draw, pieces = self._load(batches)
        counts = [count(stepper.task, piece.batch, len(piece.positions), self.counted_as) for piece in pieces]
        totals = add_counts(counts)
        votes = self._agree({"save": 1} if self.saver.overdue() else {}, totals.named)
        self._save_wanted = "save" in votes
        if self.world.size > 1:
            totals = Counts(len(draw.ids), {name[6:]: n for name, n in votes.items() if name.startswith("count/")})
        sizes = self.under_way = self.loader.sizes(draw, pieces)
        passes = [
            Pass(to_device(piece.batch, stepper.device), own, int(piece.positions[0]) if own.examples else -1)
            for piece, own in zip(pieces, counts, strict=True)
        ]
        loaded = time.perf_counter()

        stepper.optimizer.set_rate(self.schedule(progress.step - progress.first_step))
        abandons = self.world.size == 1 and self.stop.steps_are_slow
        outcome = stepper(progress.step, passes, totals, self.stop.interruptible if abandons else nullcontext)
        self.under_way = None

        for rollback in progress.rollbacks if draw.start != progress.cursor else ():
            if progress.cursor <= rollback["start"] < draw.start:
                self.reporter.outputs.event({"event": "rollback", **rollback})
        progress.step, progress.previous_cursor, progress.cursor = (progress.step + 1, progress.cursor, draw.end)
        progress.rate = stepper.optimizer.rate
        self.reporter.add(draw, outcome, sizes)
        self.after_step()
        seconds, ended = self.reporter.outputs.seconds, time.perf_counter()
        seconds["data"] += loaded - began
        seconds["compute"] += ended - loaded
        self.stop.timed(ended - began)

    def _load(self, batches: Iterator[Loaded]) -> Any:
        """The next item or, if this rank wants to stop, an empty one: the others must still hear its vote."""
        with suppress(Paused), self.stop.interruptible():
            if not self.stop.vote():
                return next(batches)
        return None, []

    def _agree(self, wishes: dict[str, Any], counts: Mapping[str, Any]) -> Mapping[str, Any]:
        """The one exchange on the host in a step: counts, and wishes to save or stop."""
        if self.stop.reason:
            wishes |= self.stop.vote()
        if self.world.size > 1:
            wishes |= {f"count/{name}": value for name, value in counts.items()}
        votes = self.world.sum(wishes)
        if votes:
            self.stop.obey(votes)
        return votes

    def fetch(self, batches: Iterator[Loaded]) -> Loaded:
        """For evaluation, which a pause abandons."""
        loaded: Loaded = self._load(batches)
        self._agree({}, {})
        return loaded

    def _validate(self, last: bool) -> dict[str, float]:
        assert self.validate is not None
        began = time.perf_counter()
        metrics = self.validate(self.fetch, last)
        self.reporter.outputs.seconds["eval"] += time.perf_counter() - began
        self.ranking.update(self.progress, metrics)
        self.progress.metrics |= metrics
        self.progress.validated, self.stop.progressed = self.progress.step, True
        return metrics

    def save(self, wait: bool = False) -> None:
        self.reporter.settle()
        progress, outputs, began = self.progress, self.reporter.outputs, time.perf_counter()
        self.saver.save(wait)
        outputs.seconds["save"] += time.perf_counter() - began
        outputs.tell(Record("save", progress.step, self.reporter.epoch, MappingProxyType(dict(progress.metrics))))
