"""An object as a user's file gives it, checked and brought into the recipe's conventions."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, FiniteFloat, TypeAdapter, ValidationError, model_validator

import treadle
from treadle.recipes.famos.geometry import MAX_JOINTS, PRISMATIC, REVOLUTE, Articulated, Frame, Joint, rotation

T = TypeVar("T")
Vector = tuple[FiniteFloat, FiniteFloat, FiniteFloat]
MAX_FACES = 20_000_000
_Y_UP = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])


def parsed(kind: TypeAdapter[T], value: Any, where: str) -> T:
    """JSON text or Python data, checked against a type."""
    try:
        return kind.validate_json(value) if isinstance(value, str | bytes) else kind.validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        at = f", at {'.'.join(map(str, first['loc']))}" if first["loc"] else ""
        raise treadle.InputError(f"{where}{at}: {first['msg'].removeprefix('Value error, ')}.") from None


class Described(BaseModel):
    """One joint, in the file's own frame and units."""

    type: Literal["revolute", "continuous", "prismatic", "fixed"]
    axis: Vector = (0, 0, 0)
    origin: Vector | None = None
    limits: tuple[FiniteFloat, FiniteFloat] | None = None
    controlled_part_ids: list[int] = []

    @model_validator(mode="after")
    def _check(self) -> "Described":
        if self.type == "fixed":
            return self
        if not any(self.axis):
            raise ValueError("the joint needs an axis that is not zero")
        if self.origin is None and self.type != "prismatic":
            raise ValueError("a hinge needs an origin")
        if self.limits is None and self.type != "continuous":
            raise ValueError("the joint needs limits")
        if self.type == "revolute" and self.limits and max(map(abs, self.limits)) > 4.01 * math.pi:
            raise ValueError(f"the limits {self.limits} are over two turns. Give them in radians, not degrees")
        return self

    @property
    def range(self) -> tuple[float, float]:
        return (self.limits if self.type != "continuous" else None) or (0, math.pi)

    @property
    def sign(self) -> int:
        """The losses depend on an axis's sign, so each is turned such that positive values lead away from rest."""
        return -1 if sum(self.range) < 0 else 1

    def joint(self) -> Joint:
        axis = self.sign * np.array(self.axis) / np.linalg.norm(self.axis)
        low, high = sorted(self.sign * limit for limit in self.range)
        kind = PRISMATIC if self.type == "prismatic" else REVOLUTE
        return Joint(kind, axis, np.array(self.origin or (0.0, 0.0, 0.0)), (low, high))


_JOINTS = TypeAdapter(dict[str, Described])


def movable(joints: Any, where: str) -> dict[str, Described]:
    """The joints that move, from a mapping of them by name."""
    found = {name: joint for name, joint in parsed(_JOINTS, joints, where).items() if joint.type != "fixed"}
    if len(found) > MAX_JOINTS:
        raise treadle.InputError(
            f"{where} has {len(found)} movable joints, but the model takes {MAX_JOINTS}. Fix some of them, or leave "
            "the object out with a split file."
        )
    return found


def check_triangles(triangles: np.ndarray, where: str) -> None:
    if not 0 < len(triangles) <= MAX_FACES:
        raise treadle.InputError(f"{where} has {len(triangles):,} triangles, but needs 1 to {MAX_FACES:,}.")
    if not np.isfinite(triangles).all() or not np.ptp(triangles.reshape(-1, 3), axis=0).any():
        raise treadle.InputError(f"{where} has vertices that are not finite, or all in one place. Mend its mesh.")


def assemble(
    triangles: np.ndarray,
    parts: np.ndarray,
    joints: Mapping[str, Described],
    states: Mapping[str, Sequence[float]] | None,
    up: str,
    yaw: float,
) -> Articulated:
    """From (F, 3, 3) corners and each triangle's part: upright, facing -Y, centred and with a longest side of 1."""
    vertices = triangles.reshape(-1, 3).astype(float)
    faces = np.arange(len(vertices), dtype=np.int32).reshape(-1, 3)
    values = np.array([joint.sign * np.array(states[name]) for name, joint in joints.items()]) if states else None
    thing = Articulated(vertices, faces, parts.repeat(3), [joint.joint() for joint in joints.values()], states=values)
    turn = rotation(np.array([0.0, 0, 1]), math.radians(yaw)) @ (_Y_UP if up == "y" else np.eye(3))
    box = Frame.around(vertices @ turn.T)
    return thing.into(Frame(box.centre, box.size, turn))
