"""Puts the footage and the task together, for training and for `treadle eval`."""

from collections.abc import Mapping
from typing import Any

import treadle
from treadle.recipes.ipad import data as footage
from treadle.recipes.ipad.clips import Clips, Video
from treadle.recipes.ipad.exam import Exam
from treadle.recipes.ipad.scene import Scene
from treadle.recipes.ipad.scoring import Calibration
from treadle.recipes.ipad.settings import IpadSettings
from treadle.recipes.ipad.task import Detector


def training_job(settings: IpadSettings, continued: bool) -> treadle.Job:
    """`continued` says that the weights come from another run or stage. That may be of another machine, so the
    scene is always measured afresh."""
    model, data = settings.model, settings.data
    if model.lora_rank and not (continued or settings.init_from):
        raise treadle.InputError("model.lora_rank freezes the encoder, so it needs trained weights. Add init_from=RUN.")
    notes: list[str] = []
    videos, fingerprint = footage.training_footage(data, notes)
    train, held_out, cycles = footage.normal_footage(data, videos, model.frames, notes)
    clips = Clips(train, model.frames, "wrap" if cycles and cycles.cut else "omit")
    clips.fingerprint = fingerprint
    scene = Scene.of(clips, cycles.period if cycles else None)
    exam = Exam(model, scene, held_out, footage.trials(data, scene.shape, notes))
    _check_footage(train, exam, data.any_rate)
    counts = (sum(map(len, part)) for part in (train, held_out, [trial.video for trial in exam.trials]))
    notes.append(f"{'Grey' if scene.shape[0] == 1 else 'Colour'} frames of {data.size[1]}x{data.size[0]}.")
    notes.append("{:,} frames to train on, {:,} held out for the threshold, and {:,} to test.".format(*counts))
    assets = {"scene": scene.assets(), "footage": fingerprint, "scoring": _scoring(settings)}
    scored = Clips(exam.videos, model.frames, "shift")
    return treadle.Job(Detector(model, scene, exam), clips, scored, assets=assets, notes=notes)


def evaluation_job(settings: IpadSettings, assets: dict[str, Any], metrics: Mapping[str, float] | None) -> treadle.Job:
    """The held-out footage is measured again, so that the threshold suits any weights and scoring settings.
    If the training footage is gone or has changed, the run's stored threshold serves instead."""
    model, data = settings.model, settings.data
    scene = Scene.from_assets(assets["scene"], data.size)
    notes: list[str] = []
    train: list[Video] = []
    held_out: list[Video] = []
    calibration = None
    try:
        videos, fingerprint = footage.training_footage(data, [])
        if fingerprint != assets["footage"]:
            raise treadle.InputError("The training footage is not what this run was trained on.")
    except treadle.InputError as error:
        if not metrics or _scoring(settings) != assets["scoring"]:
            raise treadle.InputError(
                f"{error} It is needed to set a threshold for these weights and settings."
            ) from None
        notes.append(f"{error} So the stored threshold is used.")
        calibration = Calibration.from_metrics(metrics)
    else:
        train, held_out, _ = footage.normal_footage(data, videos, model.frames, [])
    exam = Exam(model, scene, held_out, footage.trials(data, scene.shape, notes), calibration)
    _check_footage(train, exam, data.any_rate)
    if not exam.videos:
        raise treadle.InputError("There is nothing to evaluate. Give data.test and data.labels.")
    return treadle.Job(Detector(model, scene, exam), None, Clips(exam.videos, model.frames, "shift"), notes=notes)


def _scoring(settings: IpadSettings) -> dict[str, Any]:
    """The settings that a stored threshold holds for. A path counts by its name, since its folder may move."""
    data = settings.data
    return settings.model.model_dump(mode="json") | {"val": data.val and data.val.name, "share": data.val_fraction}


def _check_footage(train: list[Video], exam: Exam, any_rate: bool) -> None:
    """Refuse frames that serve twice, and videos of another frame rate."""
    roles: dict[object, str] = {}
    for role, videos in ("training", train), ("held-out", exam.held_out), ("test", [t.video for t in exam.trials]):
        for video in videos:
            if video.path and (first := roles.setdefault((video.path.resolve(), video.span.start), role)) != role:
                raise treadle.InputError(f"{video.path} is both {first} and {role} footage. Keep the two apart.")
            if not any_rate:
                exam.scene.check_rate(video.path, video.rate)
