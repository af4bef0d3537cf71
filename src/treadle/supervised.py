"""The ready task for `(input, target)` batches."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.errors import InputError
from treadle.task import Task

_CLASSES: dict[Any, Any] = {nn.CrossEntropyLoss: F.cross_entropy, nn.NLLLoss: F.nll_loss}
_ELEMENTS: dict[Any, Any] = {
    nn.MSELoss: F.mse_loss,
    nn.L1Loss: F.l1_loss,
    nn.SmoothL1Loss: F.smooth_l1_loss,
    nn.HuberLoss: F.huber_loss,
    nn.BCELoss: F.binary_cross_entropy,
    nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
    nn.PoissonNLLLoss: F.poisson_nll_loss,
    nn.SoftMarginLoss: F.soft_margin_loss,
    nn.HingeEmbeddingLoss: F.hinge_embedding_loss,
    nn.KLDivLoss: F.kl_div,
}


def _is_static(module: nn.Module) -> bool:
    if not type(module).__module__.startswith("torch.nn.modules.") or "forward" in vars(module):
        return False
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks:
        return False
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        return not module.sparse and module.max_norm is None
    if isinstance(module, (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)):
        return module.activation in (F.relu, F.gelu) or isinstance(module.activation, nn.Module)
    # A cumulative average reads its counter on the host, and cuDNN keeps its own dropout state.
    return getattr(module, "momentum", 0) is not None and not isinstance(module, nn.RNNBase)


def _quick(labels: Tensor) -> Any:
    """On the host, NumPy takes a fifth of torch's time for each operation on a batch of labels."""
    return labels.numpy() if type(labels) is Tensor and labels.is_cpu and not torch.compiler.is_compiling() else labels


class Supervised(Task):
    """Trains `model` with `loss_fn(model(input), target)`; its weights are named `model.*`.

    Torch's own losses are counted rightly, as modules, functions or `functools.partial`s, with
    `ignore_index` and class weights. Any other loss is taken as a mean over the examples.
    Cross-entropy also reports `accuracy`. `metrics` adds functions of `(output, target)` that give
    means over the examples.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Tensor],
        metrics: Mapping[str, Callable[[Any, Any], Tensor]] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(loss_fn, type):
            raise InputError(f"loss_fn is the class {loss_fn.__name__}. Pass {loss_fn.__name__}() instead.")
        if not isinstance(metrics or {}, Mapping) or any(hasattr(m, "compute") for m in (metrics or {}).values()):
            raise InputError(
                "metrics must be a dict of functions of (output, target), each giving a mean over the examples. For "
                "torchmetrics and other whole-set metrics, define evaluate and summarize: see docs/from-lightning.md."
            )
        self.model = model
        self.loss_fn = loss_fn
        self.metrics = dict(metrics or {})
        function = loss_fn.func if isinstance(loss_fn, functools.partial) else loss_fn
        self._classifies, self._elementwise = (
            function in kinds.values() or getattr(type(function), "forward", None) in {k.forward for k in kinds}
            for kinds in (_CLASSES, _ELEMENTS)
        )
        self.sums_losses = self._option("reduction") == "sum"

    @property
    def static(self) -> bool:
        """Unless it was set: whether all of the task is torch's own layers and losses, with nothing to change them."""
        known = (self._classifies or self._elementwise) and not self.metrics
        unchanged = type(self).forward is Supervised.forward and not self.overrides("after_step")
        return vars(self).get("static", known and unchanged and all(map(_is_static, self.model.modules())))

    @static.setter
    def static(self, value: bool) -> None:
        vars(self)["static"] = value

    def _option(self, name: str, default: Any = None) -> Any:
        loss_fn = self.loss_fn
        if isinstance(loss_fn, functools.partial):
            return loss_fn.keywords.get(name, default)
        return getattr(loss_fn, name, default)

    def _labelled(self, target: Any) -> Any:
        return target != self._option("ignore_index", -100)

    @staticmethod
    def _split(batch: Any) -> Any:
        if not isinstance(batch, (tuple, list)) or len(batch) != 2:
            size = f" of {len(batch)}" if isinstance(batch, (tuple, list)) else ""
            raise InputError(
                f"Supervised takes (input, target) batches, but got a {type(batch).__name__}{size}. "
                "Return pairs from the dataset, or write a treadle.Task for this batch."
            )
        return batch

    def forward(self, batch: Any) -> dict[str, Tensor]:
        inputs, target = self._split(batch)
        output = self.model(inputs)
        if self._elementwise and output.shape != target.shape:
            raise InputError(
                f"The model's output has shape {tuple(output.shape)} but the target has {tuple(target.shape)}, "
                "so the loss would compare the wrong elements. Give them the same shape."
            )
        values = {"loss": self.loss_fn(output, target)}
        if self._classifies:
            guess = output.argmax(1)
            if target.is_floating_point():
                values["accuracy"] = (guess == target.argmax(1)).float().mean()
            else:
                labelled = self._labelled(labels := _quick(target))
                right = (_quick(guess) == labels) & labelled
                values["accuracy"] = torch.as_tensor(right.sum() / (labelled.sum() + 1e-30))
        for name, metric in self.metrics.items():
            values[name] = metric(output, target)
        return values

    def counts(self, batch: Any) -> dict[str, Tensor | float]:
        if not (self._classifies or self._elementwise):
            return {}
        target = self._split(batch)[1]
        if self._elementwise:
            return {} if self._option("reduction") == "batchmean" else {"loss": target.numel()}
        if target.is_floating_point():
            return dict.fromkeys(("loss", "accuracy"), target.numel() // target.shape[min(1, target.ndim - 1)])
        count = self._labelled(_quick(target)).sum()
        weight = self._option("weight")
        if weight is None:
            return {"loss": count, "accuracy": count}
        labelled = self._labelled(target)
        weights = weight[(target * labelled).long().to(weight.device)] * labelled.to(weight.device)
        return {"loss": weights.sum(), "accuracy": count}
