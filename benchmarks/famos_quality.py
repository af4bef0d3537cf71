"""The famos recipe's default preset on unseen objects, beside an untrained model and a geometric baseline.

    OMP_NUM_THREADS=1 python benchmarks/famos_quality.py RUN

It trains into RUN first, unless that run is finished. The scored objects have a seed of their own.
"""

import argparse
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree, distance_matrix
from torch.utils.data import default_collate

import treadle
from treadle.recipes.famos import cues, metrics
from treadle.recipes.famos.data import validation
from treadle.recipes.famos.families import FAMILIES
from treadle.recipes.famos.geometry import PRISMATIC, REVOLUTE, Joint
from treadle.recipes.famos.task import Famos

from harness import phase_seconds, table

TEST_SEED, TUNING_SEED = 1000, 1
EACH = 40
"""Objects of each family."""


def moved_groups(example: dict, state: int, moved: float, link: float, fewest: int) -> list[tuple]:
    """(indices, centroid, normal of the main plane) of each connected patch that the other state lacks."""
    tokens, cloud = example["labels"].shape[1], torch.from_numpy(example["cloud"][None, state : state + 1])
    points, distinct = example["cloud"][state, :tokens], torch.from_numpy(example["distinct"][None, state : state + 1])
    normals = cues.surfaces(cloud[:, :, :tokens], cloud, distinct, 10)[0][0, 0].numpy()
    far = np.flatnonzero(KDTree(example["cloud"][1 - state]).query(points)[0] > moved)
    linked = (distance_matrix(points[far], points[far]) < link) & (abs(normals[far] @ normals[far].T) > 0.8)
    count, patches = connected_components(linked)
    groups = []
    for own in (far[patches == patch] for patch in range(count)):
        if len(own) >= fewest:
            normal = normals[own][(abs(normals[own] @ normals[own].T) > 0.99).sum(1).argmax()]
            groups.append((own, points[own].mean(0), normal))
    return groups


def geometric(example: dict, *thresholds: float) -> dict[str, float]:
    """Each moved patch is a part. It slid if the nearest patch of the other state is parallel to it, and else it
    turned about the line in which their planes meet."""
    first, second = (moved_groups(example, state, *thresholds) for state in (0, 1))
    labels, joints = np.zeros_like(example["labels"][0]), []
    for own, centroid, normal in first:
        _, there, other = min(second, key=lambda g: np.linalg.norm(g[1] - centroid), default=(0, centroid, normal))
        if (sine := np.linalg.norm(axis := np.cross(normal, other))) < 0.15:
            joints.append(Joint(PRISMATIC, normal, centroid))
        else:
            origin = np.linalg.solve([normal, other, axis], [normal @ centroid, other @ there, 0])
            joints.append(Joint(REVOLUTE, axis / sine, origin))
        labels[own] = len(joints)
    return metrics.tally(labels, joints, example["labels"][0], metrics.true_joints(example["kinds"], example["lines"]))


def tuned(examples: list[dict]) -> tuple:
    grid = itertools.product((0.02, 0.03, 0.05), (0.04, 0.055, 0.07, 0.1), (8, 16, 32, 48))
    return max(grid, key=lambda each: metrics.scores(geometric(example, *each) for example in examples)["part_f1"])


@torch.no_grad()
def network(task: Famos, examples: list[dict]) -> list[dict[str, float]]:
    return [task.evaluate(default_collate([example]))["tallies"][0] for example in examples]


def objects(run: treadle.Run, families: list[str], each: int, seed: int = TEST_SEED, **changes: object) -> list[dict]:
    changes |= {"val_families": families, "val_objects": each * len(families), "val_seed": seed}
    settings = run.settings
    return list(validation(settings.model_copy(update={"data": settings.data.model_copy(update=changes)}), []))


def train(folder: Path) -> None:
    if not (folder / "model.safetensors").exists():
        subprocess.run([sys.executable, "-m", "treadle", "train", "famos", f"run_dir={folder}"], check=True)
        print(f"Training took {(os.times().children_user + os.times().children_system) / 60:.1f} CPU-minutes.")
    data, compute = map(phase_seconds(folder).get, ("data", "compute"))
    print(f"Steps waited for data {data / (data + compute):.1%} of their time; goal < 15%.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    train(folder := parser.parse_args().run)
    run = treadle.Run(folder)
    torch.manual_seed(0)
    untrained, trained = (Famos(run.settings.model).eval() for _ in range(2))
    trained.load_state_dict(run.weights())
    seen = run.settings.data.families
    examples = {family: objects(run, [family], EACH) for family in FAMILIES}
    tallies = {family: network(trained, own) for family, own in examples.items()}
    thresholds = tuned(objects(run, seen, 4, TUNING_SEED))
    print("The baseline's thresholds:", thresholds)

    results = {}
    for name, families in {"Trained families": seen, **{f: [f] for f in FAMILIES if f not in seen}}.items():
        own = [example for family in families for example in examples[family]]
        results[f"{name}: default preset"] = metrics.scores(each for family in families for each in tallies[family])
        results[f"{name}: geometric"] = metrics.scores(geometric(example, *thresholds) for example in own)
        results[f"{name}: untrained"] = metrics.scores(network(untrained, own))
    table(f"{EACH} objects of each family; goals: part_f1 >= 0.70, ma_f1 >= 0.50", results)
    table("By family", {family: metrics.scores(tallies[family]) for family in seen})
    conditions = {
        "Two clean states": {},
        "One state": {"val_states": 1},
        "Four states": {"val_states": 4},
        "Sensor noise": {"val_noise": 1.0},
        "256 x 256 pixels": {"val_resolution": 256},
    }
    scores = {
        name: metrics.scores(network(trained, objects(run, seen, 8, **each))) for name, each in conditions.items()
    }
    table("8 objects of each trained family", scores)


if __name__ == "__main__":
    main()
