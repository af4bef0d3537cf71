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
from treadle.recipes.ipad.motion import speeds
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
        self.motion, self.top_speed = model.motion_share(scene.period is not None), scene.top_speed
        centre = torch.tensor(scene.mean_frame[:, None] if model.background else 127.5, dtype=torch.float32)
        self.register_buffer("centre", centre, persistent=False)
        # Without the background's scaling, the decoder ends in tanh, and its targets should stay within 1.
        self.unit, self.speed_unit = (scene.spread, scene.speed) if model.background else (127.5, 4.0)

    def forward(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        clips = self._clips(batch["frames"])
        return {name: each.mean() for name, each in self._terms(self.model(clips), clips, batch["phase"]).items()}

    def measure(self, frames: Tensor, places: Tensor) -> Measured:
        """The frame at each of `places`, (B,), in uint8 clips, (B, T, colours, H, W)."""
        clips = self._clips(frames)
        return self._measure(self.model(clips), clips, places)

    def evaluate(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        clips = self._clips(batch["frames"])
        rebuilt = self.model(clips)
        measured = self._measure(rebuilt, clips, batch["place"])
        return self._terms(rebuilt, clips, batch["phase"]) | {"errors": measured.errors, "phases": measured.phases}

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

    def _clips(self, frames: Tensor) -> Tensor:
        """The network's input, (B, channels, T, H, W): the scaled colours and then, with motion, the speed."""
        clips = (frames.transpose(1, 2) - self.centre) / self.unit
        if not self.motion:
            return clips
        return torch.cat([clips, (speeds(frames) / self.speed_unit)[:, None, None].expand_as(clips[:, :1])], 1)

    def _errors(self, rebuilt: Tensor, given: Tensor) -> Tensor:
        """Each pixel's squared error: (B, channels, ...) to (B, ...)."""
        errors = (rebuilt - given).square()
        return errors[:, :-1].mean(1).lerp(errors[:, -1], self.motion) if self.motion else errors.mean(1)

    def _terms(self, rebuilt: Rebuilt, clips: Tensor, phases: Tensor) -> dict[str, Tensor]:
        """For each clip, (B,)."""
        terms = {"loss/reconstruction": self._errors(rebuilt.clips, clips).mean((1, 2, 3))}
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

    def _measure(self, rebuilt: Rebuilt, clips: Tensor, places: Tensor) -> Measured:
        rows = torch.arange(len(places), device=places.device)
        frames, given = rebuilt.clips[rows, :, places], clips[rows, :, places]
        if self.motion:  # A decoder readily draws speeds that it never saw, and would explain a fast intruder away.
            frames[:, -1] = frames[:, -1].clamp(max=self.top_speed / self.speed_unit)
        maps = self._errors(frames, given)
        height, width = (min(self.settings.region or side, side) for side in maps.shape[1:])
        regions = F.avg_pool2d(F.avg_pool2d(maps, (height, 1), 1), (1, width), 1)
        phases = maps.new_zeros(len(maps))
        if self.period and rebuilt.phase_logits is not None:
            phases = (self._phase(rebuilt.phase_logits) + (places - clips.shape[2] // 2) / self.period) % 1
        return Measured(regions.amax((1, 2)), phases, maps)
