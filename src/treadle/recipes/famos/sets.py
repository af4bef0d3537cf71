"""A set of the user's objects: which of them to take, and in which states to validate."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path

import numpy as np
from pydantic import FiniteFloat, TypeAdapter

import treadle
from treadle.errors import suggest
from treadle.media.text import read_lines, read_text
from treadle.recipes.famos.described import Described, parsed
from treadle.recipes.famos.geometry import Articulated

_STATES = TypeAdapter(dict[str, dict[str, list[FiniteFloat]]])


def choose(available: Collection[str], split: Path | None, path: Path) -> list[str]:
    """The names that the split file lists, or all."""
    if not available:
        raise treadle.InputError(f"{path} holds no objects. Name an .h5 file of the published layout, or URDF files.")
    if split is None:
        return sorted(available)
    lines: dict[str, int] = {}
    for number, text in read_lines(split):
        name = text.replace("\\", "/").removeprefix("./").strip("/")
        if name not in available:
            raise treadle.InputError(
                f"{split}, line {number}: {path} has no object '{text}'.{suggest(name, available)}"
            )
        if lines.setdefault(name, number) != number:
            raise treadle.InputError(f"{split}, line {number}: '{text}' is also on line {lines[name]}. Remove one.")
    if not lines:
        raise treadle.InputError(f"{split} lists no objects. Write one name on each line.")
    return list(lines)


class ObjectSet(ABC):
    names: list[str]
    joints: list[dict[str, Described]]
    fingerprint: str

    def __init__(self) -> None:
        self.states: dict[str, dict[str, list[float]]] = {}

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    @abstractmethod
    def load(self, index: int, rng: np.random.Generator) -> Articulated: ...

    def fix_states(self, path: Path, count: int) -> None:
        """Take the first `count` values of every joint from a JSON file."""
        given = parsed(_STATES, read_text(path), str(path))
        self.fingerprint += treadle.fingerprint(path)
        for name, joints in zip(self.names, self.joints, strict=True):
            self.states[name] = {joint: given.get(name, {}).get(joint, [])[:count] for joint in joints}
            for joint, values in self.states[name].items():
                if len(values) < count:
                    raise treadle.InputError(
                        f"{path} has {len(values)} values for the joint '{joint}' of '{name}', but data.val_states "
                        f"is {count}. Add the missing ones."
                    )
