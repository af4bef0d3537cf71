"""Footage, as video files or as folders of numbered frames: finding it, streaming it, and decoding it once."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.errors import InputError, suggest
from treadle.media import images, video
from treadle.media.cache import Arrays, Source, cached
from treadle.media.folders import by_number, entries


class Footage(NamedTuple):
    """One video."""

    path: Path
    """Its file, or its folder of frames."""
    files: Sequence[Path]
    """That file, or the frames in order."""

    @property
    def is_file(self) -> bool:
        return video.is_video_file(self.files[0])

    @property
    def name(self) -> str:
        return self.path.stem if self.is_file else self.path.resolve().name


class Frame(NamedTuple):
    index: int  # type: ignore[assignment]
    """From 0."""
    seconds: float | None
    """Since the first frame, in a video file."""
    pixels: np.ndarray
    """uint8, (colours, height, width)"""


def find_footage(path: Path, notes: list[str]) -> list[Footage]:
    """The video that `path` is, or those at any depth of it, by number. Other files, unless hidden, get a note."""
    if not path.exists():
        hint = suggest(path.name, [other.name for other in path.parent.glob("*")])
        raise InputError(f"{path} does not exist.{hint or ' Check the path.'}")
    others: list[Path] = []
    found = list(_search(path, frozenset(), others))
    if not found:
        raise InputError(
            f"{path} holds no footage. Give a video ({', '.join(sorted(video.SUFFIXES))}), "
            "a folder of numbered frames, or a folder of either."
        )
    if others:
        notes.append(f"Left out {len(others):,} files that are not footage, such as {others[0]}.")
    return found


def _search(path: Path, above: frozenset[Path], others: list[Path]) -> Iterator[Footage]:
    if not path.is_dir():
        if video.is_video_file(path):
            yield Footage(path, [path])
        else:
            others.append(path)
        return
    if path.resolve() in above:  # A link may point back up.
        return
    inside = entries(path)
    pictures = set(filter(images.is_image_file, inside))
    rest = sorted((entry for entry in inside if entry not in pictures), key=by_number)
    inner = [footage for entry in rest for footage in _search(entry, above | {path.resolve()}, others)]
    if pictures and inner:
        raise InputError(
            f"{path} holds both pictures, such as {min(pictures).name}, and other footage, such as {inner[0].path}. "
            "Give each video's frames a folder of their own, and move stray pictures away."
        )
    yield from [Footage(path, _in_order(sorted(pictures)))] if pictures else inner


def _in_order(pictures: Sequence[Path]) -> list[Path]:
    """By the last number in their names that varies, which must rise in equal steps."""
    numbers = [re.findall(r"\d+", picture.stem)[::-1] for picture in pictures]
    if not all(numbers):
        raise InputError(f"{pictures[numbers.index([])]} has no frame number in its name. Rename or remove it.")
    counter = next((column for column in zip(*numbers, strict=False) if len(set(column)) > 1), [n[0] for n in numbers])
    pairs = list(itertools.pairwise(ordered := sorted(zip(map(int, counter), pictures, strict=True))))
    step = min((after - before for (before, _), (after, _) in pairs), default=1)
    for (before, first), (after, second) in pairs:
        if before == after:
            raise InputError(f"{first} and {second.name} are both frame {after}. Remove one, or renumber the frames.")
        if step and after - before != step:
            raise InputError(
                f"{first.parent} lacks frame {before + step}, between {first.name} and {second.name}. "
                "Restore it, or split the folder there."
            )
    return [picture for _, picture in ordered]


def native_size(footage: Footage) -> tuple[int, int]:
    """The first frame's height and width."""
    if not footage.is_file:
        return images.measure(footage.files[:1]).pop()[1:]
    with contextlib.closing(video.decoded(footage.path)) as frames:  # type: ignore[type-var]
        return video.upright_size(next(frames))


def frame_rate(footage: Footage) -> float | None:
    """Frames a second, where a video file says."""
    return video.frame_rate(footage.path) if footage.is_file else None


def read_frames(footage: Footage, shape: images.Shape, only: Collection[int] | None = None) -> Iterator[Frame]:
    """Each frame, or those of the indices in `only`, stretched to `shape`. One is in memory at a time."""
    if not footage.is_file:
        for index in range(len(footage.files)) if only is None else sorted(only):
            yield Frame(index, None, images.read_files([footage.files[index]], shape)[0])
        return
    start = 0.0
    for index, frame in enumerate(itertools.islice(video.decoded(footage.path), max(only) + 1 if only else None)):
        start = start if index else frame.time or 0.0
        if only is None or index in only:
            yield Frame(index, None if frame.time is None else frame.time - start, video.to_pixels(frame, shape))


def cached_frames(footage: Sequence[Footage], shape: images.Shape) -> Arrays:
    """For each video, uint8 (frames, colours, height, width), decoded once and mapped into memory."""

    def decode(source: Source) -> Iterator[np.ndarray]:
        return (frame.pixels[None] for frame in read_frames(Footage(source.files[0], source.files), shape))

    return cached(f"frames {tuple(shape)}", [Source(each.files) for each in footage], decode)
