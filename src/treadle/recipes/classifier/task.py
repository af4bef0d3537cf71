"""The losses and metrics. A batch is the model's inputs followed by the target."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import treadle
from treadle.recipes.classifier.model import make_model
from treadle.recipes.classifier.target import UNSEEN, Target


class Classification(treadle.Task):
    """Cross-entropy for each member of the model; predictions average the members' probabilities."""

    static = True

    def __init__(self, model: nn.Module, majority: int, smoothing: float = 0.0) -> None:
        super().__init__()
        self.model = model
        self.majority = majority
        self.smoothing = smoothing

    def forward(self, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        *inputs, target = batch
        logits = self.model(*inputs)
        if logits.ndim == 3:
            logits, target = logits.flatten(0, 1), target.repeat(len(logits))
        return {
            "loss": F.cross_entropy(logits, target, label_smoothing=self.smoothing),
            "accuracy": (logits.argmax(1) == target).float().mean(),
        }

    def predict(self, *inputs: Tensor) -> Tensor:
        """Log-probabilities, (batch, classes)."""
        scores = self.model(*inputs).float().log_softmax(-1)
        return scores.logsumexp(0) - math.log(len(scores)) if scores.ndim == 3 else scores

    def evaluate(self, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        *inputs, target = batch
        scores = self.predict(*inputs)
        losses = F.nll_loss(scores, target, ignore_index=UNSEEN, reduction="none")
        return {"losses": losses, "predicted": scores.argmax(1), "target": target}

    def summarize(self, results: Mapping[str, Any]) -> dict[str, float]:
        target = results["target"]
        return {
            "loss": float(results["losses"][target != UNSEEN].double().mean()),
            "accuracy": int((results["predicted"] == target).sum()) / len(target),
            "constant_accuracy": int((target == self.majority).sum()) / len(target),
        }


class Regression(treadle.Task):
    """Squared error for each member, on targets standardised by the training rows' mean and `scale`."""

    static = True

    def __init__(self, model: nn.Module, scale: float) -> None:
        super().__init__()
        self.model = model
        self.scale = scale

    def forward(self, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        *inputs, target = batch
        return {"loss": (self.model(*inputs)[..., 0].float() - target).square().mean()}

    def predict(self, *inputs: Tensor) -> Tensor:
        """Standardised values, (batch,)."""
        return self.model(*inputs)[..., 0].float().mean(0)

    def evaluate(self, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        *inputs, target = batch
        return {"errors": self.predict(*inputs) - target, "target": target}

    def summarize(self, results: Mapping[str, Any]) -> dict[str, float]:
        model, constant = (float(results[key].double().square().mean()) for key in ("errors", "target"))
        return {"loss": model, "rmse": self.scale * model**0.5, "constant_rmse": self.scale * constant**0.5}


def make_task(assets: dict[str, Any]) -> Classification | Regression:
    """The task that a run's assets describe, with fresh weights."""
    model, target = make_model(assets), Target(**assets["target"])
    if target.classes:
        return Classification(model, target.majority, assets.get("smoothing", 0.0))
    return Regression(model, target.scale)
