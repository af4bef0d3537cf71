"""Joints, articulated meshes, and the changes of frame that both go through."""

from dataclasses import dataclass, field, replace

import numpy as np

STATIC, REVOLUTE, PRISMATIC = range(3)
KINDS = ("static", "revolute", "prismatic")
MAX_JOINTS = 15
MIN_POINTS = 5
"""The fewest points from which a part's motion counts as seen."""


def resample(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` indices below `size`, in a random order. None repeats before all have come."""
    return np.resize(rng.permutation(size), count)


def skew(vector: np.ndarray) -> np.ndarray:
    """The matrix of the cross product with `vector`. NumPy's `cross` costs ten times as much."""
    x, y, z = vector.tolist()
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])


def rotation(axis: np.ndarray, angle: float) -> np.ndarray:
    """The right-handed turn by `angle` radians about a unit `axis`."""
    cross = skew(axis)
    return np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross


@dataclass(frozen=True)
class Joint:
    """A hinge about, or a slide along, the unit `axis` through `origin`. Values are radians or lengths."""

    kind: int
    axis: np.ndarray
    origin: np.ndarray
    limits: tuple[float, float] = (0.0, 0.0)

    @classmethod
    def from_line(cls, line: np.ndarray, near: np.ndarray) -> "Joint":
        """The hinge with Plücker coordinates `line`, of any length, and its origin as close to `near` as can be."""
        length = max(float(np.linalg.norm(line[:3])), 1e-12)
        axis = line[:3] / length
        return cls(REVOLUTE, axis, skew(axis) @ line[3:] / length + axis * (axis @ near))

    @property
    def line(self) -> np.ndarray:
        """Plücker coordinates: the axis, then origin x axis."""
        return np.concatenate([self.axis, skew(self.origin) @ self.axis])

    def move(self, points: np.ndarray, value: float) -> np.ndarray:
        """Where (P, 3) points of the joint's part go when its value rises by `value`."""
        if self.kind == PRISMATIC:
            return points + value * self.axis
        return (points - self.origin) @ rotation(self.axis, value).T + self.origin


@dataclass(frozen=True)
class Frame:
    """The change of coordinates x -> (turn @ x - centre) / size."""

    centre: np.ndarray
    size: float = 1.0
    turn: np.ndarray = field(default_factory=lambda: np.eye(3))

    @classmethod
    def around(cls, points: np.ndarray) -> "Frame":
        """The frame in which the bounding box of (P, 3) points is centred and has a longest side of 1."""
        columns = np.ascontiguousarray(points.T)  # NumPy reduces along the short axis very slowly.
        low, high = columns.min(1), columns.max(1)
        return cls((low + high) / 2, float((high - low).max()))

    @property
    def inverse(self) -> "Frame":
        return Frame(-self.centre @ self.turn / self.size, 1 / self.size, self.turn.T)

    def points(self, points: np.ndarray) -> np.ndarray:
        return (points @ self.turn.T - self.centre) / self.size

    def values(self, joint: Joint, values: np.ndarray) -> np.ndarray:
        return values / self.size if joint.kind == PRISMATIC else values

    def joint(self, joint: Joint) -> Joint:
        low, high = self.values(joint, np.array(joint.limits)).tolist()
        return Joint(joint.kind, self.turn @ joint.axis, self.points(joint.origin), (low, high))


@dataclass(frozen=True)
class Articulated:
    """A mesh at rest, with Z up and its front towards -Y. Part 0 is the base, and `joints[i - 1]` moves part i."""

    vertices: np.ndarray
    """(V, 3). No vertex belongs to two parts."""
    faces: np.ndarray
    """(F, 3) int32."""
    parts: np.ndarray
    """(V,): the part of each vertex."""
    joints: list[Joint]
    pitch: tuple[float, float] = (20, 50)
    """The range of degrees above the horizon from which it is seen."""
    states: np.ndarray | None = None
    """(joints, states): fixed joint values for evaluation."""
    features: np.ndarray | None = None
    """(F, C): precomputed features of each face."""

    def into(self, frame: Frame) -> "Articulated":
        states = self.states
        if states is not None and self.joints:
            states = np.stack([frame.values(*pair) for pair in zip(self.joints, states, strict=True)])
        joints = [frame.joint(joint) for joint in self.joints]
        return replace(self, vertices=frame.points(self.vertices), joints=joints, states=states)

    def posed(self, values: np.ndarray) -> np.ndarray:
        """The vertices with each joint at its value. Joints move their own parts independently."""
        vertices = self.vertices.copy()
        for part, (joint, value) in enumerate(zip(self.joints, values, strict=True), 1):
            own = self.parts == part
            vertices[own] = joint.move(vertices[own], value)
        return vertices


def axis_error(first: Joint, second: Joint) -> float:
    """Degrees between two axes, whatever their signs."""
    return float(np.degrees(np.arccos(min(1.0, abs(first.axis @ second.axis)))))


def origin_error(first: Joint, second: Joint) -> float:
    """The distance between two axes as lines. It is zero for any two that cross."""
    across, apart = skew(first.axis) @ second.axis, first.origin - second.origin
    if (sine := np.linalg.norm(across)) < 1e-6:
        return float(np.linalg.norm(skew(apart) @ first.axis))
    return float(abs(apart @ across) / sine)
