"""The three losses, and what is measured in each frame. A batch is that of `Clips`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import treadle
from treadle.recipes.ipad.exam import Exam
from treadle.recipes.ipad.model import Network, Rebuilt
from treadle.recipes.ipad.scene import Scene
from treadle.recipes.ipad.settings import Model


def around(difference: Tensor) -> Tensor:
    """A difference of phases, the short way round: from -0.5 to 0.5."""
    return (difference + 0.5) % 1 - 0.5


class Measured(NamedTuple):
    """Of one frame in each clip."""

    errors: Tensor
    """(B,)"""
    phases: Tensor
    """(B,), all 0 if there is no cycle."""
    maps: Tensor
    """Each pixel's error, (B, H, W)."""


class Detector(treadle.Task):
    """Learns to rebuild normal clips, and to tell their phase."""

    static = True
    centre: Tensor

    def __init__(self, model: Model, scene: Scene, exam: Exam | None = None) -> None:
        super().__init__()
        self.model = Network(model, scene.shape, scene.period is not None)
        self.settings, self.period, self.exam = model, scene.period, exam
        centre = torch.tensor(scene.mean_frame[:, None] if model.background else 127.5, dtype=torch.float32)
        self.register_buffer("centre", centre, persistent=False)
        self.unit = scene.spread if model.background else 127.5
        self.motion_gain = self.unit / scene.change if model.background else 0.5

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: each.mean() for name, each in self._terms(*self._rebuild(batch["frames"]), batch["phase"]).items()
        }

    def measure(self, frames: Tensor, places: Tensor) -> Measured:
        """The frame at each of `places`, (B,), in uint8 clips, (B, T, colours, H, W)."""
        return self._measure(*self._rebuild(frames), places)

    def evaluate(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        rebuilt, errors = self._rebuild(batch["frames"])
        measured = self._measure(rebuilt, errors, batch["place"])
        return self._terms(rebuilt, errors, batch["phase"]) | {"errors": measured.errors, "phases": measured.phases}

    def summarize(self, results: Mapping[str, Any]) -> dict[str, float]:
        """The losses are of the held-out normal footage alone, so `val/loss` can choose weights fairly."""
        assert self.exam is not None
        terms, normal = dict(results), sum(map(len, self.exam.held_out))
        metrics = self.exam.grade(terms.pop("errors").numpy(), terms.pop("phases").numpy())
        if not normal:
            return metrics
        means = {name: float(each[:normal].double().mean()) for name, each in terms.items()}
        loss = sum(mean for name, mean in means.items() if name.startswith("loss/"))
        return {"loss": loss, **means, **metrics}

    def _rebuild(self, frames: Tensor) -> tuple[Rebuilt, Tensor]:
        """The network's outputs, and each pixel's squared error, (B, T, H, W)."""
        clips, share = (frames.transpose(1, 2) - self.centre) / self.unit, self.settings.motion
        if share:
            # Its size only: the sign of a change is fine texture, which no bottleneck can rebuild.
            change = clips.diff(dim=2).abs().mean(1, keepdim=True) * self.motion_gain
            clips = torch.cat([clips, torch.cat([change[:, :, :1], change], 2)], 1)
        rebuilt = self.model(clips)
        errors = (rebuilt.clips - clips).square()
        return rebuilt, errors[:, :-1].mean(1).lerp(errors[:, -1], share) if share else errors.mean(1)

    def _terms(self, rebuilt: Rebuilt, errors: Tensor, phases: Tensor) -> dict[str, Tensor]:
        """For each clip, (B,)."""
        terms = {"loss/reconstruction": errors.mean((1, 2, 3))}
        if (weights := rebuilt.weights) is not None:
            entropy = -(weights * (weights + 1e-12).log()).sum(2).mean(1)
            terms["loss/entropy"] = self.settings.entropy_weight * entropy
        if (logits := rebuilt.phase_logits) is not None:
            classes = self.settings.phases
            away = classes * around(self._class_phases(logits) - phases[:, None])
            # The target is shared by the two nearest classes, also across the end of the cycle.
            nearness = (1 - away.abs()).relu()
            terms["loss/phase"] = self.settings.phase_weight * F.cross_entropy(logits, nearness, reduction="none")
            terms["phase_accuracy"] = (logits.argmax(1) == nearness.argmax(1)).float()
            terms["phase_error"] = around(self._phase(logits) - phases).abs()
        return terms

    def _class_phases(self, logits: Tensor) -> Tensor:
        return (torch.arange(self.settings.phases, device=logits.device) + 0.5) / self.settings.phases

    def _phase(self, logits: Tensor) -> Tensor:
        """The mean on the circle, which is finer than a class."""
        chances, angles = logits.float().softmax(1), math.tau * self._class_phases(logits)
        return torch.atan2((chances * angles.sin()).sum(1), (chances * angles.cos()).sum(1)) / math.tau % 1

    def _measure(self, rebuilt: Rebuilt, errors: Tensor, places: Tensor) -> Measured:
        maps = errors[torch.arange(len(places), device=places.device), places]
        height, width = (min(self.settings.region or side, side) for side in maps.shape[1:])
        regions = F.avg_pool2d(F.avg_pool2d(maps, (height, 1), 1), (1, width), 1)
        phases = maps.new_zeros(len(maps))
        if self.period and rebuilt.phase_logits is not None:
            phases = (self._phase(rebuilt.phase_logits) + (places - errors.shape[1] // 2) / self.period) % 1
        return Measured(regions.amax((1, 2)), phases, maps)
