"""A local stand-in for ZeroGPU, after the `spaces` 0.51 client and with its error messages.

Each call forks a daemon, pickles its arguments and result, runs on a secondary thread and is killed at
its deadline.
"""

import multiprocessing
import pickle
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gradio

OVERTIME = Path("overtime")


def overrun():
    """In a worker: hang, and move the platform's clock on to the deadline."""
    OVERTIME.touch()
    threading.Event().wait()


def _work(function, arguments, pipe):
    with ThreadPoolExecutor(1) as pool:
        try:
            pipe.send((pool.submit(function, *pickle.loads(arguments)).result(), None))
        except Exception as error:
            traceback.print_exc()
            pipe.send((None, type(error).__name__))


class Platform:
    """Takes the place of the `spaces` module. Every granted call is charged in full."""

    def __init__(self):
        self.quota, self.longest = 10_000, 2400
        self.refusal = None
        self.asked, self.granted, self.sizes = [], [], []

    def GPU(self, *, duration, size):
        self.sizes.append(size)
        return lambda function: lambda *args: self._call(function, args, duration(*args))

    def _call(self, function, args, duration):
        self.asked.append(duration)
        scaled = round(duration * 1.5)
        if self.refusal:
            raise self.refusal
        if scaled > self.longest:
            message = f"The requested GPU duration ({scaled}s) is larger than the maximum allowed"
            raise gradio.Error(message, title="ZeroGPU illegal duration")
        if scaled > self.quota:
            message = f"You have exceeded your free ZeroGPU quota ({scaled}s requested vs. {self.quota}s left). "
            raise gradio.Error(message + "Try again in 5:00:00. ", title="ZeroGPU quota exceeded")
        self.quota -= scaled
        self.granted.append(duration)

        context = multiprocessing.get_context("fork")
        results, pipe = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=(function, pickle.dumps(args), pipe), daemon=True)
        worker.start()
        pipe.close()
        deadline = time.monotonic() + duration
        try:
            while not results.poll(0.01):
                if time.monotonic() > deadline or OVERTIME.exists():
                    worker.kill()
            value, failure = results.recv()
        except EOFError:
            value, failure = None, "GPU task aborted"
        finally:
            worker.kill()
            worker.join()
            OVERTIME.unlink(missing_ok=True)
        if failure:
            raise gradio.Error(failure, title="ZeroGPU worker error")
        return value
