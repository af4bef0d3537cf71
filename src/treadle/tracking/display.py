"""What a run prints: its notes, and a progress bar on a terminal or in a notebook, or plain lines elsewhere."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.units import show_bytes, show_seconds

_PLAIN_SECONDS = 10


def show_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


class _TerminalBar:
    def __init__(self) -> None:
        from rich import progress, table

        text = progress.TextColumn("{task.description}", markup=False, table_column=table.Column(no_wrap=True))
        # Without a refresh thread: one that held a lock at a fork would hang a loader worker.
        self._progress = progress.Progress(progress.BarColumn(20), text, transient=True, auto_refresh=False)
        self._task = self._progress.add_task("")
        self._progress.start()

    def update(self, fraction: float, text: str) -> None:
        self._progress.update(self._task, completed=100 * fraction, description=text, refresh=True)

    def close(self) -> None:
        self._progress.stop()


class _NotebookBar:
    """One output that is updated in place, so it needs no widgets."""

    def __init__(self) -> None:
        self._handle = sys.modules["IPython.display"].display({"text/plain": ""}, raw=True, display_id=True)

    def update(self, fraction: float, text: str) -> None:
        html = f'<progress value="{fraction:.4f}"></progress> <code>{text}</code>'
        self._handle.update({"text/plain": text, "text/html": html}, raw=True)

    def close(self) -> None:
        self._handle.update({"text/plain": "", "text/html": ""}, raw=True)


class Display(logging.Handler):
    """Prints the `treadle` logger's lines. A closed pipe or terminal never stops a run."""

    def __init__(self, level: int = logging.INFO) -> None:
        super().__init__(level)
        self._bar: Any = None
        live = _NotebookBar if _in_notebook() else _TerminalBar if sys.stdout and sys.stdout.isatty() else None
        self._make_bar = live
        self._pause = 0.2 if live else _PLAIN_SECONDS
        self.next_update = time.monotonic() + self._pause if level <= logging.INFO else float("inf")
        """The time before which `progress` need not be called."""

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno > logging.INFO else sys.stdout
        with contextlib.suppress(OSError, ValueError):
            print(record.getMessage(), file=stream, flush=True)

    def progress(self, done: int, total: int, steps_per_second: float, examples_per_second: float, memory: int) -> None:
        self.next_update = time.monotonic() + self._pause
        text = (
            f"step {done}/{total}  {steps_per_second:.3g} steps/s  {examples_per_second:,.0f} examples/s  "
            f"{show_bytes(memory)}  {show_seconds((total - done) / steps_per_second)} left"
        )
        if self._make_bar is None:
            logging.getLogger(__name__).info("%s", text)
            return
        with contextlib.suppress(OSError, ValueError):
            self._bar = self._bar or self._make_bar()
            self._bar.update(done / total, text)

    @contextlib.contextmanager
    def attached(self) -> Iterator["Display"]:
        logger = logging.getLogger("treadle")
        before = logger.level, logger.propagate, logger.handlers
        logger.handlers = [self, *(handler for handler in logger.handlers if not isinstance(handler, Display))]
        logger.propagate = False
        logger.setLevel(logging.INFO)
        try:
            yield self
        finally:
            level, logger.propagate, logger.handlers = before
            logger.setLevel(level)
            if self._bar is not None:
                with contextlib.suppress(OSError, ValueError):
                    self._bar.close()
