"""A stage's task and data, put together."""

from pathlib import Path
from typing import Any

import numpy as np

import treadle
from treadle.recipes.sylber.clips import Crops, Joined, Pieces, collate, pieces_of
from treadle.recipes.sylber.corpus import Corpus, read_corpus
from treadle.recipes.sylber.encoders import make_encoder
from treadle.recipes.sylber.frames import FRAME_RATE
from treadle.recipes.sylber.generated import generated
from treadle.recipes.sylber.references import References
from treadle.recipes.sylber.settings import Data, SylberSettings
from treadle.recipes.sylber.task import Sylber

_GENERATED_TRAIN, _GENERATED_VAL = range(300), range(1000, 1040)
_HELD_OUT_SHARE, _MOST_HELD_OUT = 20, 200
_CALIBRATION_CLIPS = {"small": 32, "pretrained": 8}
_LEARNING_RATES = {"small": (5e-3, 5e-4), "pretrained": (1e-4, 5e-5)}
"""For stage 1 and for stage 2."""


def _weighted(sources: Path | list[tuple[float, Path]]) -> list[tuple[float, Path]]:
    return sources if isinstance(sources, list) else [(1.0, sources)]


def _corpora(data: Data, key: str, with_segments: bool) -> list[Corpus]:
    """Those of `data.train` or `data.val`."""
    paths = [path for _, path in _weighted(getattr(data, key))]
    audio = (data.val_audio if key == "val" else None) or data.audio
    folders = audio if isinstance(audio, list) else [audio]
    if len(folders) not in (1, len(paths)) and not all(path.expanduser().is_dir() for path in paths):
        raise treadle.InputError(
            f"data.{key} has {len(paths)} manifests, but there are {len(folders)} folders of audio. Give one, or "
            f"one for each, in {'data.val_audio' if key == 'val' else 'data.audio'}."
        )
    segments = with_segments and (data.segments or True)
    return [read_corpus(path, folders[number % len(folders)], segments) for number, path in enumerate(paths)]


def _split(pieces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Training and held-out pieces, the same for every seed."""
    count = min(-(-len(pieces) // _HELD_OUT_SHARE), _MOST_HELD_OUT, len(pieces) - 1)
    held = np.random.RandomState(0).permutation(len(pieces)) < count
    return pieces[~held], pieces[held]


def _scored(data: Data, parts: list[tuple[Corpus, np.ndarray]]) -> list[Pieces]:
    """Validation sets from corpora and their pieces, with the true syllables if there are any."""
    references, sets = References(data.syllables) if data.syllables else None, []
    for corpus, pieces in parts:
        indices = dict.fromkeys(pieces[:, 0].tolist())
        true = {i: references.of(corpus.tags[i], int(corpus.frames[i])) for i in indices} if references else None
        sets += [Pieces(corpus, pieces, true)] if len(pieces) else []
    return sets


def _validation(data: Data, train: list[Corpus], segments: bool) -> list[Pieces]:
    if data.val is not None:
        return _scored(data, [(corpus, pieces_of(corpus)) for corpus in _corpora(data, "val", segments)])
    if data.train is not None:
        return _scored(data, [(corpus, _split(pieces_of(corpus))[1]) for corpus in train])
    corpus, syllables = generated(_GENERATED_VAL, segments)
    return [Pieces(corpus, pieces_of(corpus), syllables)]


def _training(data: Data, corpora: list[Corpus]) -> list[Crops]:
    noise, holds_out = read_corpus(data.noise) if data.noise else None, data.val is None and data.train is not None
    return [Crops(each, _split(pieces_of(each))[0] if holds_out else pieces_of(each), data, noise) for each in corpora]


def _calibrate(task: Sylber, sets: list[Crops], clips: int) -> None:
    """On the middles of clips that are spread over all sources."""
    spread = [(each, np.unique(np.linspace(0, len(each) - 1, -(-clips // len(sets))).astype(int))) for each in sets]
    task.calibrate(collate([each.crop(number, 0.5) for each, numbers in spread for number in numbers]))


def _summary(sets: list[Crops] | list[Pieces]) -> str:
    minutes = sum(np.diff(each.pieces[:, 1:]).sum() for each in sets) / FRAME_RATE / 60
    return f"{minutes:,.1f} minutes in {sum(map(len, sets)):,} piece(s)"


def make_job(settings: SylberSettings, assets: dict[str, Any] | None, evaluating: bool) -> treadle.Job:
    model, data, fresh = settings.model, settings.data, assets is None
    first_segments = fresh or not model.own_segments or model.merge_threshold is None
    if data.train is None:
        corpora = [] if evaluating else [generated(_GENERATED_TRAIN, first_segments)[0]]
    else:
        corpora = [] if evaluating and data.val is not None else _corpora(data, "train", first_segments)
    val = _validation(data, corpora, not model.own_segments)
    encoder, assets = make_encoder(model, assets)
    task = Sylber(encoder, settings)
    job = treadle.Job(task, None, Joined(val) if val else None, collate, assets=assets)
    if evaluating:
        return job

    train = _training(data, corpora)
    if first_segments and not any(len(each.corpus.spans(index)) for each in train for index in each.pieces[:, 0]):
        raise treadle.InputError("The training audio has no segments at all. Check that it holds speech.")
    kind = "pretrained" if assets["architecture"] else "small"
    if fresh:
        _calibrate(task, train, _CALIBRATION_CLIPS[kind])
    job.defaults = {"optimizer": {"lr": _LEARNING_RATES[kind][model.own_segments]}}
    weights = [weight for weight, _ in _weighted(data.train)] if data.train else []
    job.train = train[0] if len(train) == 1 else treadle.Mixture(train, weights)
    job.lengths = np.concatenate([each.lengths for each in train])
    first = f"those in {data.segments}" if data.segments else "the envelope's"
    segments = "the teacher's" if model.own_segments else first
    job.notes = [
        f"Training on {_summary(train)} of {'generated ' * (data.train is None)}audio. The segments are {segments}.",
        f"Validating on {_summary(val)}{', held out' * (data.val is None and data.train is not None)}."
        if val
        else "That is too little to hold any out, so there is no validation without data.val.",
    ]
    return job
