"""What a user writes: a module that turns a batch into its losses and metrics."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn


class Task(nn.Module):
    """A model with its loss. Only `forward` is required."""

    static: bool = False
    """True promises that `forward` runs the same tensor operations for every batch of one shape, with
    no Python state, Python randomness or branch on a value. Such a task may be captured in a CUDA graph."""

    couples_examples: bool = False
    """True says that an example's loss depends on the rest of its batch, as a contrastive loss does.
    BatchNorm is noticed without it."""

    sums_losses: bool = False
    """True says that the losses are sums over the batch, not means. They are logged per count."""

    current_step: int = 0
    """The number of steps that the run has taken. Anneal by it, and a resume continues the curve."""

    wants_step_means: bool = False
    """True asks for `step_means`, which costs a wait for the device in each step."""

    step_means: Mapping[str, float] = MappingProxyType({})
    """Inside `after_step`: the means of what `forward` returned, over the whole step and all ranks. A name whose
    count was zero is absent."""

    def forward(self, batch: Any) -> Tensor | Mapping[str, Tensor | float]:
        """Scalar means over the batch: `loss`, or several `loss/<term>` to be summed, and any metrics."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward(self, batch) that returns its loss.")

    def counts(self, batch: Any) -> Mapping[str, Tensor | float]:
        """What each of `forward`'s means is over. Names left out are means over the examples.

        The count of `loss` also serves each `loss/<term>` that has none.
        """
        return {}

    def evaluate(self, batch: Any) -> Tensor | Mapping[str, Any]:
        """One validation batch, in evaluation mode and without gradients.

        Scalars are averaged by their counts. Lists, and tensors with a row per item, are joined over
        the whole set and handed to `summarize`.
        """
        return self(batch)

    def summarize(self, results: Mapping[str, Any]) -> Mapping[str, float]:
        """Whole-set metrics, from the averaged and joined values of `evaluate`."""
        return {}

    def before_stage(self) -> None:
        """Called without gradients when a run or a stage starts afresh, once its initial weights are loaded."""

    def after_step(self, step: int) -> None:
        """Called without gradients after each update that was applied; the first `step` is 1."""

    def overrides(self, method: str) -> bool:
        """Whether this task has its own version of one of the optional methods."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(Task, method)
