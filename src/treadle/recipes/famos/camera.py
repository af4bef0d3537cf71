"""A depth camera: where it stands, what it sees of a mesh, and the noise that it adds."""

import functools
import math
import os
from typing import NamedTuple

import numpy as np
from embreex import mesh_construction, rtcore, rtcore_scene

from treadle.recipes.famos.geometry import Frame, rotation

DISTANCE = 2.0
HALF_VIEW = math.tan(math.radians(30))
YAW = (-45, 45)
OUTLIER = -1


class Scan(NamedTuple):
    points: np.ndarray
    """(P, 3)."""
    faces: np.ndarray
    """(P,): the face that each point lies on, or `OUTLIER`."""


def looking(yaw: float, pitch: float) -> Frame:
    """From the world into a camera that faces the origin: x right, y up, z towards the viewer. In degrees."""
    sin_yaw, sin_pitch, cos_yaw, cos_pitch = (f(math.radians(a)) for f in (math.sin, math.cos) for a in (yaw, pitch))
    right = (cos_yaw, sin_yaw, 0)
    up = (-sin_pitch * sin_yaw, sin_pitch * cos_yaw, cos_pitch)
    back = (cos_pitch * sin_yaw, -cos_pitch * cos_yaw, sin_pitch)
    return Frame(np.array([0, 0, DISTANCE]), 1.0, np.array([right, up, back]))


@functools.cache
def _device(process: int) -> object:
    """A scene that makes its own device takes longer to do that than to render. A fork gets a new one."""
    return rtcore.EmbreeDevice()


def _rays(vertices: np.ndarray, resolution: int) -> np.ndarray:
    """(R, 3) directions with z = -1, through the pixels in the rectangle around the mesh's image."""
    pixels = ((np.arange(resolution) + 0.5) * (2 / resolution) - 1) * HALF_VIEW
    depth = np.maximum(-vertices[:, 2], 1e-6)
    x, y = (pixels[(pixels >= seen.min()) & (pixels <= seen.max())] for seen in vertices.T[:2] / depth)
    rays = np.full((len(y), len(x), 3), -1, np.float32)
    rays[..., 0], rays[..., 1] = x, y[:, None]
    return rays.reshape(-1, 3)


def render(vertices: np.ndarray, faces: np.ndarray, resolution: int) -> Scan:
    """The first surface behind each pixel, for a mesh in the camera's frame."""
    scene = rtcore_scene.EmbreeScene(_device(os.getpid()))
    mesh_construction.TriangleMesh(scene, vertices.astype(np.float32), faces)
    rays = _rays(vertices, resolution)
    found = scene.run(np.zeros_like(rays), rays, output=1)
    hits = np.flatnonzero(found["primID"] >= 0)
    return Scan(rays[hits] * found["tfar"][hits, None], found["primID"][hits])


def disturbed(scan: Scan, resolution: int, rng: np.random.Generator) -> Scan:
    """With errors of depth, calibration and pose, some points lost, and outliers added. In the camera's frame."""

    def error(sigma: float, cap: float, size: int) -> np.ndarray:
        return np.clip(rng.normal(0, sigma, size), -cap, cap)

    kept = rng.permutation(len(scan.points))[: math.ceil(rng.uniform(0.85, 1) * len(scan.points))]
    points = scan.points[kept]
    depth = -points[:, 2:]
    image = (points[:, :2] / depth + error(1, 3, 2) * 2 * HALF_VIEW / resolution) / (1 + error(0.01, 0.03, 2))
    depth = depth + np.minimum(0.004 + 0.001 * depth, 0.015) * rng.normal(size=depth.shape)
    axis = rng.normal(size=3)
    turn = rotation(axis / np.linalg.norm(axis), math.radians(error(0.75, 2, 1)[0]))
    points = np.hstack([image * depth, -depth]) @ turn.T + error(0.003, 0.01, 3)

    outliers = round(0.015 * len(points))
    near = points[: round(0.75 * outliers)]
    low, high = points.min(0), points.max(0)
    anywhere = (low + high) / 2 + 1.15 * (high - low) * rng.uniform(-0.5, 0.5, (outliers - len(near), 3))
    points = np.concatenate([points, near + rng.normal(0, 0.035, near.shape), anywhere])
    return Scan(points, np.concatenate([scan.faces[kept], np.full(outliers, OUTLIER)]))
