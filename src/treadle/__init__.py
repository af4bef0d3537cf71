"""Treadle trains a PyTorch model on whatever hardware is there, and resumes exactly."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that the command line answers without importing torch.
_HOMES = {
    "api": ["evaluate", "fit", "train"],
    "checkpoint.initial": ["read_weights"],
    "config.schema": ["Section", "Settings"],
    "data.digest": ["fingerprint"],
    "data.manifest": ["Manifest"],
    "data.mixture": ["Mixture"],
    "data.splits": ["Splits"],
    "errors": ["ChangedRunError", "CheckpointError", "DivergedError", "ExampleError", "InputError", "TreadleError"],
    "job": ["Job"],
    "optim.ema": ["ema_update"],
    "result": ["Result"],
    "run": ["Run", "load_weights"],
    "supervised": ["Supervised"],
    "task": ["Task"],
    "tools.range_test": ["lr_range"],
    "tools.verification": ["verify"],
    "tracking.records": ["Record"],
}
__all__ = [name for names in _HOMES.values() for name in names]

if TYPE_CHECKING:
    from treadle.api import evaluate as evaluate
    from treadle.api import fit as fit
    from treadle.api import train as train
    from treadle.checkpoint.initial import read_weights as read_weights
    from treadle.config.schema import Section as Section
    from treadle.config.schema import Settings as Settings
    from treadle.data.digest import fingerprint as fingerprint
    from treadle.data.manifest import Manifest as Manifest
    from treadle.data.mixture import Mixture as Mixture
    from treadle.data.splits import Splits as Splits
    from treadle.errors import ChangedRunError as ChangedRunError
    from treadle.errors import CheckpointError as CheckpointError
    from treadle.errors import DivergedError as DivergedError
    from treadle.errors import ExampleError as ExampleError
    from treadle.errors import InputError as InputError
    from treadle.errors import TreadleError as TreadleError
    from treadle.job import Job as Job
    from treadle.optim.ema import ema_update as ema_update
    from treadle.result import Result as Result
    from treadle.run import Run as Run
    from treadle.run import load_weights as load_weights
    from treadle.supervised import Supervised as Supervised
    from treadle.task import Task as Task
    from treadle.tools.range_test import lr_range as lr_range
    from treadle.tools.verification import verify as verify
    from treadle.tracking.records import Record as Record
else:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"treadle.{home}"), name)
        raise AttributeError(f"module 'treadle' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return __all__
