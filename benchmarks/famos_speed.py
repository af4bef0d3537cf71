"""The famos recipe's data: the share of a step that waits for it, and its renderer against trimesh's own."""

import time
from pathlib import Path

from harness import Figures, interleaved, main, measure, phase_seconds, table

OBJECTS = 320


def waiting() -> Figures:
    import treadle

    treadle.train("famos", ["steps=40", "log_every=10", "data.val_objects=1", "run_dir=run", "quiet=true"])
    data, compute = map(phase_seconds(Path("run")).get, ("data", "compute"))
    return {"ms a step": (data + compute) / 40 * 1000, "% waiting for data": 100 * data / (data + compute)}


def one(name: str) -> Figures:
    if name == "default preset":
        return waiting()
    import numpy as np
    import trimesh
    from trimesh.ray.ray_pyembree import RayMeshIntersector

    from treadle.recipes.famos import camera, families

    pixels = ((np.arange(76) + 0.5) / 38 - 1) * camera.HALF_VIEW
    rays = np.array([(x, y, -1) for y in pixels for x in pixels])

    def with_trimesh(vertices: np.ndarray, faces: np.ndarray, _: int) -> object:
        scene = RayMeshIntersector(trimesh.Trimesh(vertices, faces, process=False))
        return scene.intersects_location(np.zeros_like(rays), rays, multiple_hits=False)

    rng, render = np.random.default_rng(0), camera.render if name == "Treadle" else with_trimesh
    things = [families.make(family, rng) for family in list(families.FAMILIES) * (OBJECTS // 16)]
    began = time.perf_counter()
    for thing in things:
        render(camera.looking(20, 35).points(thing.vertices), thing.faces, 76)
    return {"ms a scan": (time.perf_counter() - began) / OBJECTS * 1000}


def compare() -> None:
    table("Training", interleaved(["default preset"], 3, lambda name: measure(__file__, name)))
    scans = interleaved(["Treadle", "trimesh with Embree"], 3, lambda name: measure(__file__, name))
    table("A 76 x 76 depth image of a procedural object", scans, "ms a scan")


if __name__ == "__main__":
    main(one, compare)
