"""Paraformer: its losses, its decoding and its error rates."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import treadle
from treadle.recipes.paraformer.cif import Predictor, integrate
from treadle.recipes.paraformer.sanm import Decoder, Encoder
from treadle.recipes.paraformer.settings import Objective, Shape
from treadle.recipes.paraformer.text import BLANK, END, Vocabulary, error_rates


class Batch(NamedTuple):
    features: Tensor
    """(batch, frames, bins * lfr_m)"""
    frames: Tensor
    targets: Tensor
    """(batch, longest + 1), filled up with the end token."""
    tokens: Tensor
    """Each target's length, without the end token."""
    texts: Tensor
    """The transcripts in UTF-8, as (batch, bytes), filled up with zeros."""


def _mask(lengths: Tensor, size: int, like: Tensor) -> Tensor:
    return (torch.arange(size, device=lengths.device) < lengths[:, None])[..., None].to(like.dtype)


def smoothed_divergence(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """For each position, the KL divergence from a target that spreads `smoothing` over the wrong tokens."""
    logs = logits.log_softmax(-1, torch.promote_types(logits.dtype, torch.float32))
    true, each = logs.gather(-1, targets[..., None])[..., 0], smoothing / (logits.shape[-1] - 1)
    floor = (1 - smoothing) * math.log(1 - smoothing) + (smoothing * math.log(each) if smoothing else 0)
    return floor - (1 - smoothing - each) * true - each * logs.sum(-1)


class Paraformer(treadle.Task):
    def __init__(self, vocabulary: Vocabulary, shape: Shape, objective: Objective) -> None:
        super().__init__()
        self.vocabulary, self.shape, self.objective = vocabulary, shape, objective
        self.encoder = Encoder(shape, objective)
        self.predictor = Predictor(shape.width)
        self.decoder = Decoder(len(vocabulary.tokens), shape, objective)
        if objective.ctc_weight:
            self.ctc = nn.ModuleDict({"ctc_lo": nn.Linear(shape.width, len(vocabulary.tokens))})

    def encode(self, features: Tensor, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The encoded frames, their mask and their weights."""
        mask = _mask(frames, features.shape[1], features)
        encoded = self.encoder(features, mask)
        return encoded, mask, self.predictor(encoded, mask)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self._losses(batch, *self.encode(batch.features, batch.frames))

    def counts(self, batch: Batch) -> dict[str, int]:
        tokens = int(batch.tokens.sum()) + self.shape.end_token * len(batch.tokens)
        names = ("loss/decoder", "loss/count") if self.objective.per_token else ()
        # Without an end token, a pass of empty transcripts still has a count to get right.
        return {"accuracy": tokens} | dict.fromkeys(names, tokens + int(self._silent(batch).sum()))

    def _silent(self, batch: Batch) -> Tensor:
        return batch.tokens + self.shape.end_token == 0

    def _losses(self, batch: Batch, encoded: Tensor, frames: Tensor, weights: Tensor) -> dict[str, Tensor]:
        objective, targets = self.objective, batch.targets
        lengths, predicted = batch.tokens + self.shape.end_token, weights.sum(1)
        mask = _mask(lengths, targets.shape[1], encoded)
        real = mask[..., 0] > 0
        vectors = integrate(encoded, weights * (lengths / predicted.clamp(min=1e-6))[:, None], targets.shape[1])
        wrong = None
        if self.training and objective.sampling_ratio:
            with torch.no_grad():
                wrong = real & (self.decoder(vectors, mask, encoded, frames).argmax(2) != targets)
            draws = torch.rand(real.shape, device=real.device).masked_fill(~real, 2)
            glanced = draws.argsort(1).argsort(1) < (wrong.sum(1, keepdim=True) * objective.sampling_ratio).floor()
            vectors = torch.where(glanced[..., None], self.decoder.embed(targets), vectors)
        logits = self.decoder(vectors, mask, encoded, frames)
        wrong = real & (logits.argmax(2) != targets) if wrong is None else wrong
        total = lengths.sum() + self._silent(batch).sum() if objective.per_token else len(lengths)
        divergence = smoothed_divergence(logits, targets, objective.label_smoothing).where(real, 0)
        losses = {
            "loss/decoder": (1 - objective.ctc_weight) * divergence.sum() / total,
            "loss/count": objective.count_weight * (lengths - predicted).abs().sum() / total,
            "accuracy": 1 - wrong.sum() / lengths.sum().clamp(min=1),
        }
        if objective.ctc_weight:
            logs = self.ctc["ctc_lo"](encoded).log_softmax(2, weights.dtype).transpose(0, 1)
            # On the CPU, whose backward pass is repeatable. A target with more tokens than frames adds nothing.
            each = F.ctc_loss(logs.cpu(), targets.cpu(), batch.frames.cpu(), batch.tokens.cpu(), BLANK, "none", True)
            losses["loss/ctc"] = objective.ctc_weight * each.mean().to(encoded.device)
        return losses

    def recognise(self, encoded: Tensor, frames: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Logits, (batch, tokens, vocabulary), and how many tokens each utterance has."""
        lengths = (weights.sum(1) + self.shape.tail).floor().long()
        size = max(1, int(lengths.max()))
        return self.decoder(integrate(encoded, weights, size), _mask(lengths, size, encoded), encoded, frames), lengths

    def transcribe(self, encoded: Tensor, frames: Tensor, weights: Tensor) -> list[str]:
        logits, lengths = self.recognise(encoded, frames, weights)
        best = logits.argmax(2).masked_fill(_mask(lengths, logits.shape[1], lengths)[..., 0] == 0, END)
        return [self.vocabulary.decode(ids) for ids in best.tolist()]

    def evaluate(self, batch: Batch) -> dict[str, Any]:
        encoded = self.encode(batch.features, batch.frames)
        said = [bytes(text).rstrip(b"\0").decode() for text in batch.texts.tolist()]
        return self._losses(batch, *encoded) | {"said": said, "heard": self.transcribe(*encoded)}

    def summarize(self, results: Mapping[str, Any]) -> dict[str, float]:
        return error_rates(list(map(self.vocabulary.as_spelled, results["said"])), results["heard"])
