"""Assembles an articulated mesh from boxes and cylinders. X is to the right, Y to the back and Z up."""

import math
from collections.abc import Sequence

import numpy as np

from treadle.recipes.famos.geometry import PRISMATIC, REVOLUTE, Articulated, Frame, Joint

Span = tuple[float, float]
Solid = tuple[np.ndarray, np.ndarray]
X, Y, Z = range(3)


def _prism(outline: np.ndarray) -> Solid:
    """The vertices and faces of a convex outline in the unit square, raised from z = 0 to 1."""
    sides = len(outline)
    vertices = np.array([[x, y, z] for z in (0, 1) for x, y in outline])
    edges = [(i, (i + 1) % sides) for i in range(sides)]
    walls = [face for i, j in edges for face in ((i, j, j + sides), (i, j + sides, i + sides))]
    caps = [(first, first + i, first + i + 1) for first in (0, sides) for i in range(1, sides - 1)]
    return vertices, np.array(walls + caps, np.int32)


_ANGLES = np.linspace(0, 2 * math.pi, 16, endpoint=False)
_BOX = _prism(np.array([[0, 0], [1, 0], [1, 1], [0, 1]]))
_CYLINDER = _prism(np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1) / 2 + 0.5)


def about(middle: float, size: float) -> Span:
    return middle - size / 2, middle + size / 2


def divide(span: Span, count: int, rng: np.random.Generator, gap: float = 0.0) -> list[Span]:
    """`count` pieces of `span`, each within a fifth or so of the mean size, and `gap` apart."""
    edges = np.cumsum([0, *rng.uniform(0.8, 1.2, count)])
    cuts = (span[0] + edges / edges[-1] * (span[1] - span[0] + gap)).tolist()
    return [(cuts[i], cuts[i + 1] - gap) for i in range(count)]


class Workshop:
    """Solids join the base, or the part whose number `hinge` or `slide` returned."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.pitch: Span = (20, 50)
        self._solids: list[Solid] = []
        self._bounds: list[Sequence[Span]] = []
        self._parts: list[int] = []
        self._joints: list[Joint] = []

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * self.rng.random()

    def count(self, low: int, high: int) -> int:
        return int(self.between(low, high + 1))

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def hinge(self, axis: Sequence[float], origin: Sequence[float], degrees: Span = (0, 90)) -> int:
        limits = math.radians(degrees[0]), math.radians(degrees[1])
        self._joints.append(Joint(REVOLUTE, np.array(axis, float), np.array(origin, float), limits))
        return len(self._joints)

    def slide(self, axis: Sequence[float], origin: Sequence[float], travel: float) -> int:
        self._joints.append(Joint(PRISMATIC, np.array(axis, float), np.array(origin, float), (0, travel)))
        return len(self._joints)

    def _add(self, solid: Solid, bounds: Sequence[Span], part: int) -> None:
        self._solids.append(solid)
        self._bounds.append(bounds)
        self._parts.append(part)

    def box(self, x: Span, y: Span, z: Span, part: int = 0) -> None:
        self._add(_BOX, (x, y, z), part)

    def cylinder(self, x: Span, y: Span, z: Span, along: int, part: int = 0, cup: bool = False) -> None:
        """The cylinder that fills this box. A `cup` is open at its upper end."""
        vertices, faces = _CYLINDER
        faces = faces[: 2 - len(_ANGLES)] if cup else faces
        self._add((np.roll(vertices, along + 1, 1), faces), (x, y, z), part)

    def shell(self, x: Span, y: Span, z: Span, wall: float, without: str, part: int = 0) -> None:
        """A hollow box, less the walls that `without` names."""
        walls = {
            "left": ((x[0], x[0] + wall), y, z),
            "right": ((x[1] - wall, x[1]), y, z),
            "front": (x, (y[0], y[0] + wall), z),
            "back": (x, (y[1] - wall, y[1]), z),
            "bottom": (x, y, (z[0], z[0] + wall)),
            "top": (x, y, (z[1] - wall, z[1])),
        }
        for name, bounds in walls.items():
            if name not in without:
                self.box(*bounds, part)

    def finish(self) -> Articulated:
        """The object, centred and with a longest side of 1."""
        corners, triangles = zip(*self._solids, strict=True)
        sizes = np.array([len(own) for own in corners])
        bounds = np.repeat(self._bounds, sizes, 0)
        vertices = bounds[..., 0] + np.concatenate(corners) * (bounds[..., 1] - bounds[..., 0])
        firsts = np.repeat(sizes.cumsum() - sizes, [len(own) for own in triangles])
        faces = (np.concatenate(triangles) + firsts[:, None]).astype(np.int32)
        made = Articulated(vertices, faces, np.repeat(self._parts, sizes), self._joints, self.pitch)
        return made.into(Frame.around(vertices))
