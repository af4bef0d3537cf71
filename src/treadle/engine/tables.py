"""Large embedding tables on a CPU, at the cost of the rows that a step uses.

A dense gradient is allocated, zeroed and searched for NaN in every pass, though nearly all of it is zero. Here
the backward pass gives rows, and they are laid into a standing buffer of zeros just for the optimizer, which so
makes its usual dense update. A table that is also used otherwise, as a tied one is, gets a dense gradient as ever.
"""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.traces import replaced_forward

_LEAST_WEIGHTS = 1 << 19


def _suits(module: nn.Module) -> bool:
    if type(module) is not nn.Embedding or "forward" in vars(module):
        return False
    weight = module._parameters.get("weight")
    if weight is None or weight._backward_hooks or getattr(weight, "_post_accumulate_grad_hooks", None):
        return False
    plain = not (module.sparse or module.scale_grad_by_freq or module.max_norm)
    return plain and weight.is_cpu and weight.requires_grad and weight.numel() >= _LEAST_WEIGHTS


def _look_up(module: nn.Embedding, input: Tensor) -> Tensor:
    few = module.training and module.weight.is_leaf and 4 * input.numel() < module.num_embeddings
    return F.embedding(input, module.weight, module.padding_idx, sparse=few)


class Tables:
    def __init__(self) -> None:
        self._zeros: dict[Tensor, Tensor] = {}
        self._used: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self._stack = ExitStack()

    @contextmanager
    def applied(self, task: nn.Module) -> Iterator[None]:
        """For one rank and a fused optimizer, which leaves the gradient as it is."""
        with self._stack as stack:
            stack.callback(self._zeros.clear)
            for name, module in task.named_modules():
                if isinstance(module, nn.Embedding) and _suits(module) and "_orig_mod" not in name:
                    stack.enter_context(replaced_forward(module, functools.partial(_look_up, module)))
                    self._zeros[module.weight] = torch.empty(0)
            yield

    def give_way(self, error: Exception) -> bool:
        """Go back to dense gradients, if the task's own code may have failed on a sparse one."""
        to_blame = bool(self._zeros) and "sparse" in str(error).lower()
        if to_blame:
            self._stack.close()
        return to_blame

    def collect(self) -> None:
        """After the backward passes, take each sparse gradient off its table, with one entry for each row."""
        self._used = {}
        for weight in self._zeros:
            if weight.grad is not None and weight.grad.is_sparse:
                rows, places = weight.grad._indices()[0].unique(return_inverse=True)
                values = weight.new_zeros(len(rows), weight.shape[1]).index_add_(0, places, weight.grad._values())
                self._used[weight], weight.grad = (rows, values), None

    @property
    def gradients(self) -> list[Tensor]:
        """What was collected. It may be scaled in place."""
        return [values for _, values in self._used.values()]

    def lay_out(self) -> None:
        for weight, (rows, values) in self._used.items():
            if not len(self._zeros[weight]):
                self._zeros[weight] = torch.zeros_like(weight)
            weight.grad = self._zeros[weight].index_copy_(0, rows, values)

    def clear_away(self) -> None:
        for weight, (rows, _) in self._used.items():
            weight.grad = None
            self._zeros[weight].index_fill_(0, rows, 0)
