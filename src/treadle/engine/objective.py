"""From a task's means to a loss whose gradient does not depend on how the step was cut."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.errors import InputError, suggest
from treadle.parallel.strategy import Losses
from treadle.supervised import Supervised
from treadle.task import Task

Scalar = Tensor | float
Values = dict[str, Scalar]


def is_loss(name: str) -> bool:
    return name == "loss" or name.startswith("loss/")


class Counts(NamedTuple):
    """What the means of a pass, or of a whole step, are over. A count on an accelerator stays there."""

    examples: int
    named: Mapping[str, Scalar]

    def of(self, name: str) -> Scalar:
        if name in self.named:
            return self.named[name]
        return self.named.get("loss", self.examples) if is_loss(name) else self.examples


class Pass(NamedTuple):
    batch: Any
    counts: Counts
    key: int = 0
    """Tells this pass from the others of its step, to seed it."""


def counts_on_device(task: Task) -> bool:
    """Whether a count may stay on an accelerator. A term whose count is 0 then cannot be left out of the
    backward pass, which only torch's own losses survive."""
    return type(task).counts is Supervised.counts


def count(task: Task, batch: Any, examples: int, counted_as: Mapping[str, str] | None = None) -> Counts:
    if not examples:
        return Counts(0, {})
    named = task.counts(batch)
    if not isinstance(named, Mapping):
        raise InputError(f"counts() returned a {type(named).__name__}. Return a dict, such as {{'loss': tokens}}.")
    counts: dict[str, Any] = {name: _scalar(value, f"counts()['{name}']") for name, value in named.items()}
    for name, value in counts.items():
        if isinstance(value, Tensor) and (value.is_cpu or not counts_on_device(task)):
            counts[name] = value.tolist()
    if counted_as:
        counts |= {metric: counts[loss] for metric, loss in counted_as.items() if loss in counts}
    return Counts(examples, counts)


def add_counts(parts: Sequence[Counts]) -> Counts:
    if len(parts) == 1:
        return parts[0]
    named: Values = {}
    for part in parts:
        for name, value in part.named.items():
            named[name] = named.get(name, 0) + value
    return Counts(sum(part.examples for part in parts), named)


def _scalar(value: Any, what: str) -> Scalar:
    if isinstance(value, Tensor):
        if value.ndim == 0:
            return value
        if value.numel() == 1:
            return value.reshape(())
        raise InputError(f"{what} has shape {tuple(value.shape)}, but must be a scalar. Reduce it, as with .mean().")
    if isinstance(value, (float, int, np.number, Real)):
        return float(value)
    raise InputError(f"{what} is a {type(value).__name__}, but must be a scalar tensor or a number.")


def named_outputs(output: Any, method: str) -> Mapping[str, Any]:
    if isinstance(output, Tensor):
        return {"loss": output}
    if not isinstance(output, Mapping):
        raise InputError(
            f"{method}() returned a {type(output).__name__}. Return the loss as a tensor, or a dict such as "
            "{'loss': loss, 'accuracy': accuracy}."
        )
    return output


def values_of(output: Any) -> Values:
    """`forward`'s result, checked."""
    values = {name: _scalar(value, f"forward()'s '{name}'") for name, value in named_outputs(output, "forward").items()}
    losses = [name for name in values if is_loss(name)]
    if not losses:
        raise InputError(f"forward() returned {list(values)}, but no 'loss' or 'loss/<term>'. Name the loss so.")
    if "loss" in values and len(losses) > 1:
        raise InputError(
            f"forward() returned {losses}. The terms are summed, so 'loss' would count twice: return only the "
            "terms, or rename those that are only to be logged."
        )
    return values


def check_names(counts: Counts, values: Values) -> None:
    """Refuse a misspelt count, which would silently leave its mean counted by examples."""
    uncounted = [name for name in values if name not in counts.named]
    strays = [name for name in counts.named if name not in values and name != "loss" and counts.of(name)]
    for name in strays:
        hint = suggest(name, uncounted, cutoff=0.85)
        if hint or (len(strays) == len(counts.named) and not is_loss(name)):
            raise InputError(f"counts() names '{name}', but forward() returned {list(values)}.{hint} Use its names.")


def weigh(values: Values, counts: Counts, totals: Counts, sums: bool, scale: Scalar = 1) -> Losses:
    """Each loss term times this pass's share of the step's count, summed and multiplied by `scale`."""
    loss, idle = None, []
    for name, term in values.items():
        if not is_loss(name) or not isinstance(term, Tensor) or not term.requires_grad:
            continue
        own = counts.of(name)
        if isinstance(own, Tensor):
            term = torch.where(
                own > 0, term if sums or totals is counts else term * (own / totals.of(name)).nan_to_num(), 0
            )
        elif own == 0:
            idle.append(term)
            continue
        elif not sums and totals is not counts:
            term = term * (own / totals.of(name))
        loss = term if loss is None else loss + term
    return loss * scale if loss is not None and (isinstance(scale, Tensor) or scale != 1) else loss, idle
