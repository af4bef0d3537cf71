"""Self-distillation: the student hears noisy audio, and gives each frame the teacher's mean over its segment."""

import copy
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import treadle
from treadle.recipes.sylber.clips import Batch, stacked
from treadle.recipes.sylber.clustering import merged_clusters
from treadle.recipes.sylber.frames import FRAME_RATE, valid_frames
from treadle.recipes.sylber.metrics import boundary_scores, purities
from treadle.recipes.sylber.segmenter import segment
from treadle.recipes.sylber.settings import SylberSettings
from treadle.recipes.sylber.small import SmallEncoder
from treadle.recipes.sylber.thresholds import NORM_SUMS, Thresholds, norm_sums

_RATES = ("segments_per_second", "first_segments_per_second")
_FIT_EVERY = 4
"""The steps between fits of the merge threshold, each of which costs a forward pass."""


def members_of(spans: Tensor, time: int) -> Tensor:
    """(batch, segments, 2) to (batch, segments, time): 1 where the segment holds the frame."""
    frames = torch.arange(time, device=spans.device)
    return ((spans[..., :1] <= frames) & (frames < spans[..., 1:])).float()


def segment_means(features: Tensor, members: Tensor) -> Tensor:
    """(batch, time, width) to (batch, segments, width)."""
    return members @ features / members.sum(2, keepdim=True).clamp(min=1)


class Sylber(treadle.Task):
    wants_step_means = True

    def __init__(self, encoder: nn.Module, settings: SylberSettings) -> None:
        super().__init__()
        self.settings = settings
        self.student = encoder
        self.teacher = copy.deepcopy(encoder).requires_grad_(False).eval()
        self.thresholds = Thresholds(settings.model)

    def train(self, mode: bool = True) -> "Sylber":
        super().train(mode)
        self.teacher.eval()
        return self

    def before_stage(self) -> None:
        treadle.ema_update(self.teacher, self.student, 0.0)

    @torch.no_grad()
    def calibrate(self, batch: Batch) -> None:
        """Fit a new encoder's thresholds to a few clips and their first segments."""
        valid = valid_frames(batch.frames, int(batch.frames.max()))
        speech = members_of(batch.spans, valid.shape[1]).sum(1) > 0
        if isinstance(self.student, SmallEncoder):
            self.student.fit(batch.clean, speech if speech.any() else valid)
        self.before_stage()
        features = self.teacher(batch.clean, batch.frames)
        norms = features.norm(dim=-1)
        self.thresholds.follow_norms({k: float(v) for k, v in norm_sums(norms, norms, speech, valid).items()}, 0.0)
        for gain in np.geomspace(2, 0.2, 16):
            found = self._segment(features, batch.frames, self.thresholds.merge)
            self.thresholds.follow_rate(float(_rate(found, batch)), float(_rate(batch.spans, batch)), gain)

    def _segment(self, features: Tensor, frames: Tensor, merge: float | None) -> Tensor:
        """(batch, segments, 2), padded with empty segments. Without `merge`, this step's is drawn."""
        if torch.compiler.is_compiling():  # As a decorator, this would import the compiler in every run.
            return torch.compiler.disable(self._segment)(features, frames, merge)
        if merge is None:  # By the step, so that all of its passes and ranks draw the same.
            share = random.Random(f"{self.settings.seed} {self.current_step}").random()
            merge = 1 - (1 - self.thresholds.merge) * (1 - share * self.settings.model.merge_spread)
        found = segment(features.detach().cpu().numpy(), frames.tolist(), self.thresholds.norm, merge)
        return stacked(found).to(features.device)

    def _distil(self, batch: Batch, merge: float | None) -> tuple[dict[str, Tensor], Tensor]:
        """The loss and the step's statistics, and the student's (batch, time, width) features."""
        own = self.settings.model.own_segments
        with torch.no_grad():
            taught = self.teacher(batch.clean, batch.frames).float()
        features = self.student(batch.noisy, batch.frames).float()
        spans = self._segment(taught, batch.frames, merge) if own else batch.spans
        with torch.autocast(features.device.type, enabled=False):
            valid, members = valid_frames(batch.frames, features.shape[1]), members_of(spans, features.shape[1])
            target = members.mT @ segment_means(taught, members)  # Zero outside all segments.
            loss = torch.where(valid, (features - target).square().sum(-1), 0).sum() / valid.sum()
            # Stage 1's teacher has not learnt silence, so there the student, the next teacher, is measured.
            norms = features.detach().norm(dim=-1)
            sums = norm_sums(taught.norm(dim=-1) if own else norms, norms, members.sum(1) > 0, valid)
        return {"loss": loss, **sums}, features

    @torch.no_grad()
    def _rate_in_use(self, batch: Batch) -> Tensor:
        """The student's segments per second as in prediction: without dropout, on clean audio."""
        modes = {module: module.training for module in self.student.modules()}
        try:
            features = self.student.eval()(batch.clean, batch.frames).float()
        finally:
            for module, mode in modes.items():
                module.training = mode
        return _rate(self._segment(features, batch.frames, self.thresholds.merge), batch)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        # The pass with gradients comes first, or autocast may cache its weights from the one without.
        values, _ = self._distil(batch, None)
        if self.settings.model.merge_threshold is None and self.current_step % _FIT_EVERY == 0:
            values |= dict(zip(_RATES, (self._rate_in_use(batch), _rate(batch.spans, batch)), strict=True))
        return values

    def counts(self, batch: Batch) -> dict[str, int]:
        return dict.fromkeys(("loss", *_RATES, *NORM_SUMS), int(batch.frames.sum()))

    def after_step(self, step: int) -> None:
        model, means = self.settings.model, self.step_means
        if model.teacher_decay < 1:
            treadle.ema_update(self.teacher, self.student, model.teacher_decay)
        self.thresholds.follow_norms(means, model.norm_decay)
        if _RATES[0] in means:
            self.thresholds.follow_rate(*(means[name] for name in _RATES))

    def evaluate(self, batch: Batch) -> dict[str, Any]:
        values, features = self._distil(batch, self.thresholds.merge)
        spans = self._segment(features, batch.frames, self.thresholds.merge)
        results: dict[str, Any] = {"loss": values["loss"], "segments_per_second": _rate(spans, batch)}
        if batch.syllables is not None:
            with torch.autocast(features.device.type, enabled=False):
                embeddings = segment_means(features, members_of(spans, features.shape[1]))
            segments = [[(a / FRAME_RATE, b / FRAME_RATE) for a, b in row if b] for row in spans.tolist()]
            results["segments"] = segments
            results["embeddings"] = [row[: len(each)] for row, each in zip(embeddings.cpu(), segments, strict=True)]
            results["syllables"] = batch.syllables
        return results

    def summarize(self, results: Mapping[str, Any]) -> dict[str, float]:
        scores = {"norm_threshold": self.thresholds.norm, "merge_threshold": self.thresholds.merge}
        if "syllables" not in results:
            return scores
        data, segments, syllables = self.settings.data, results["segments"], results["syllables"]
        scores |= boundary_scores(segments, syllables, data.offset)
        if any(label for each in syllables for _, _, label in each):
            points = torch.cat(results["embeddings"]).to(self.thresholds.norms.device)
            count = data.clusters or min(256, max(1, len(points) // 10))
            scores |= purities(segments, syllables, merged_clusters(points, count) if len(points) else [])
        return scores


def _rate(spans: Tensor, batch: Batch) -> Tensor:
    """Segments per second."""
    return (spans[..., 1] > 0).sum() * FRAME_RATE / batch.frames.sum()
