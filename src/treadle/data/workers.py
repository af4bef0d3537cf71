"""Loader processes.

DataLoader's own do not serve here: they die of a signal sent to the process group, their death raises at
any line of the main thread (the optimizer's too), and they cannot say which example killed them.
"""

import collections
import contextlib
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.multiprocessing  # Makes pipes pass tensors through shared memory.

from treadle.data.examples import Examples
from treadle.data.order import Ids
from treadle.errors import ExampleError, InputError, brief
from treadle.processes import STOP_SIGNALS, die_with, own_file_offsets

T = TypeVar("T")
Request = list[tuple[Ids, Ids, int | None]]
"""The ids and places of several batches."""


def _serve(examples: Examples, requests: Any, results: Connection, reading: Any, parent: int) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    die_with(parent)
    own_file_offsets()
    torch.set_num_threads(1)
    examples.on_read = lambda index: setattr(reading, "value", index)
    while True:
        request = requests.get()
        try:
            results.send([examples.batch(*part) for part in request])
        except InputError as error:
            results.send(InputError(str(error)))
        except Exception as error:  # As text, since the user's exception may not survive the pipe.
            summary = str(error) if isinstance(error, ExampleError) else f"A loader worker failed: {brief(error)}"
            results.send(ExampleError(f"{summary}\n\nIn the worker:\n{traceback.format_exc()}"))
        reading.value = -1


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """A new worker inherits this mask, so no signal finds it before it ignores them."""
    if sys.platform == "win32":
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Worker:
    def __init__(self, examples: Examples) -> None:
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._name = examples.name
        self.requests = context.Queue()  # Its feeder thread keeps a full pipe from blocking the trainer.
        self.requests.cancel_join_thread()
        self._results, sender = context.Pipe(duplex=False)
        self._reading = context.RawValue("q", -1)
        arguments = (examples, self.requests, sender, self._reading, os.getpid())
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        sender.close()

    def receive(self, request: Request) -> list[Any]:
        result = None
        if self._results in wait([self._results, self._process.sentinel]):
            with contextlib.suppress(EOFError, OSError):
                result = self._results.recv()
        if isinstance(result, Exception):
            raise result
        if result is None:
            self._process.join(1)
            ids = [int(index) for batch, *_ in request for index in batch]
            where = f"example {self._reading.value}" if self._reading.value >= 0 else f"examples {ids}"
            raise ExampleError(
                f"A loader worker died (exit code {self._process.exitcode}) while reading {where} of "
                f"{self._name}. Check that example and the free memory, or set workers=0 to see the failure."
            )
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self.requests.close()


class Workers:
    """Processes that answer requests in order, two ahead each."""

    def __init__(self, examples: Examples, count: int) -> None:
        self._examples, self._count = examples, count
        self._workers: list[_Worker] = []

    def start(self) -> None:
        with _signals_held():
            while len(self._workers) < self._count:
                self._workers.append(_Worker(self._examples))

    def map(self, requests: Iterable[tuple[T, Request]]) -> Iterator[tuple[T, list[Any]]]:
        waiting: collections.deque[tuple[T, _Worker, Request]] = collections.deque()

        def answer() -> tuple[T, list[Any]]:
            label, worker, request = waiting.popleft()
            return label, worker.receive(request)

        for index, (label, request) in enumerate(requests):
            worker = self._workers[index % self._count]
            worker.requests.put(request)
            waiting.append((label, worker, request))
            if len(waiting) > 2 * self._count:
                yield answer()
        while waiting:
            yield answer()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
