"""The task. A batch is the stacked arrays of `examples.Scanner`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import treadle
from treadle.recipes.famos import metrics
from treadle.recipes.famos.encoders import Encoder
from treadle.recipes.famos.losses import Targets, losses
from treadle.recipes.famos.model import ArticulationTransformer, Output
from treadle.recipes.famos.parts import decode
from treadle.recipes.famos.settings import Model

Batch = Mapping[str, Tensor]


class Famos(treadle.Task):
    def __init__(self, shape: Model, all_states: bool = False) -> None:
        super().__init__()
        self.shape, self.all_states = shape, all_states
        self.encoder = Encoder(shape)
        self.articulation_transformer = ArticulationTransformer(shape)

    def infer(self, batch: Batch, tokens: int) -> Output:
        """The output, in the clouds' own frame, for the first `tokens` points of each."""
        *inputs, turn = self.encoder(batch, tokens)
        output = self.articulation_transformer(*inputs)
        with torch.autocast(output.logits.device.type, enabled=False):
            return output if turn is None else output.turned(turn)

    def _losses(self, batch: Batch) -> tuple[Output, dict[str, Tensor]]:
        output = self.infer(batch, batch["labels"].shape[-1])
        with torch.autocast(output.logits.device.type, enabled=False):
            return output, losses(output, Targets(batch, self.shape))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self._losses(batch)[1]

    def counts(self, batch: Batch) -> dict[str, Tensor]:
        return Targets(batch, self.shape).counts()

    def evaluate(self, batch: Batch) -> dict[str, Any]:
        output, terms = self._losses(batch)
        truth, kinds, lines, cloud = (batch[key].cpu().numpy() for key in ("labels", "kinds", "lines", "cloud"))
        scored = slice(None if self.all_states else 1)
        tallies = [
            metrics.tally(parts.labels[scored], parts.joints, truth[i, scored], metrics.true_joints(kinds[i], lines[i]))
            for i, parts in enumerate(decode(output, cloud[:, :, : truth.shape[-1]], self.shape.min_confidence))
        ]
        return {**terms, "tallies": tallies}

    def summarize(self, results: Mapping[str, Any]) -> dict[str, float]:
        return metrics.scores(results["tallies"])
