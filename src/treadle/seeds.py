"""Seeds that are functions of a place in the run, so that no generator state is ever saved."""

import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import torch
import xxhash

GENERATORS = ("torch", "numpy", "random")
_LOW = 0xFFFFFFFF


def derive(*place: int | str) -> int:
    """A 128-bit seed for a place such as `(seed, "step", 12)`. The parts are Python's own types."""
    return xxhash.xxh3_128_intdigest(repr(place).encode())


def seed_globals(seed: int, which: Collection[str] = GENERATORS, device: torch.device | None = None) -> None:
    """Seed the global generators named in `which`, and that of `device`."""
    # All three are Mersenne Twisters that read 32 bits, so one shared seed would give them one stream.
    if "torch" in which:
        torch.default_generator.manual_seed(seed & _LOW)
    if "numpy" in which:
        np.random.seed(seed >> 32 & _LOW)
    if "random" in which:
        random.seed(seed >> 64)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed >> 65)


def _peek(device: torch.device | None) -> dict[str, object]:
    state = torch.get_rng_state().numpy().tobytes()
    if device is not None and device.type != "cpu":
        state += torch.get_device_module(device).get_rng_state().numpy().tobytes()
    return {"torch": state, "numpy": np.random.random(), "random": random.random()}


@contextmanager
def watched(seed: int, device: torch.device | None = None) -> Iterator[set[str]]:
    """Seed every generator. After the block, the yielded set names those that it drew from."""
    seed_globals(seed, device=device)
    untouched = _peek(device)
    seed_globals(seed, device=device)
    used: set[str] = set()
    yield used
    used.update(name for name, state in _peek(device).items() if state != untouched[name])


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Hand the caller's generators back as they were."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
