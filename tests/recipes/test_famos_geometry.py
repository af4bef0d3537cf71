import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial.transform import Rotation

from treadle.recipes.famos import camera, cues, metrics
from treadle.recipes.famos.examples import Scanner, joint_values
from treadle.recipes.famos.families import FAMILIES, make
from treadle.recipes.famos.geometry import PRISMATIC, REVOLUTE, Frame, Joint, axis_error, origin_error, rotation
from treadle.recipes.famos.workshop import Workshop

X, Y, Z = np.eye(3)


def seeded(seed=0):
    return np.random.default_rng(seed)


def test_joints_move_points_to_known_places():
    door = Joint(REVOLUTE, -Z, np.array([1.0, 0, 0]))
    np.testing.assert_allclose(door.move(np.array([[3.0, 0, 5]]), math.pi / 2), [[1, -2, 5]], atol=1e-12)
    np.testing.assert_allclose(Joint(PRISMATIC, -Y, X).move(np.array([[3.0, 0, 5]]), 0.5), [[3, -0.5, 5]])
    np.testing.assert_allclose(door.line, [0, 0, -1, 0, 1, 0])
    np.testing.assert_allclose(Joint.from_line(3 * door.line, near=np.array([9.0, 9, 4])).origin, [1, 0, 4])


@pytest.mark.parametrize("kind", [REVOLUTE, PRISMATIC])
def test_an_axis_survives_normalising_and_back(kind):
    rng = seeded()
    for _ in range(20):
        turn, axis = Rotation.from_rotvec(rng.normal(size=(2, 3))).as_matrix()
        joint, points = Joint(kind, axis[0], rng.normal(size=3), (0, 0.7)), rng.normal(5, 30, (9, 3))
        frame = replace(Frame.around(points), turn=turn)
        small = frame.joint(joint)
        back = frame.inverse.joint(small)
        np.testing.assert_allclose([*back.axis, *back.origin, *back.limits], [*joint.axis, *joint.origin, 0, 0.7])
        np.testing.assert_allclose(
            small.move(frame.points(points), small.limits[1]), frame.points(joint.move(points, 0.7))
        )
        assert origin_error(frame.inverse.joint(Joint.from_line(small.line, points[0])), joint) < 1e-9
        np.testing.assert_allclose(rotation(axis[0], 0.7), Rotation.from_rotvec(0.7 * axis[0]).as_matrix(), atol=1e-12)


def test_errors_between_known_lines():
    hinge = Joint(REVOLUTE, Z, np.zeros(3))
    assert axis_error(hinge, Joint(REVOLUTE, -Z, X)) == 0
    assert axis_error(hinge, Joint(REVOLUTE, (X + Z) / 2**0.5, X)) == pytest.approx(45)
    assert origin_error(hinge, Joint(REVOLUTE, -Z, np.array([3.0, 4, 9]))) == pytest.approx(5)
    assert origin_error(hinge, Joint(REVOLUTE, X, np.array([3.0, 4, 9]))) == pytest.approx(4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_scan_is_what_trimesh_sees(family):
    thing = make(family, seeded())
    assert np.ptp(thing.vertices, axis=0).max() == pytest.approx(1)
    assert set(thing.parts) == set(range(len(thing.joints) + 1))
    vertices = camera.looking(25, 40).points(thing.posed(joint_values(thing, 1, seeded())[:, 0]))
    pixels = (np.arange(32) - 15.5) / 16 * math.tan(math.radians(30))
    rays = np.array([(x, y, -1) for y in pixels for x in pixels])
    mesh = trimesh.Trimesh(vertices, thing.faces, process=False)
    expected = mesh.ray.intersects_location(np.zeros_like(rays), rays, multiple_hits=False)[0]
    np.testing.assert_allclose(camera.render(vertices, thing.faces, 32).points, expected, atol=1e-4)


def test_a_closed_door_hides_the_inside_and_an_open_one_shows_it():
    thing, eye = make("hinged_cabinet", seeded(3)), camera.looking(0, 0)
    depths = []
    for value in (0, math.pi / 2):
        scan = camera.render(eye.points(thing.posed(np.full(len(thing.joints), value))), thing.faces, 48)
        depths.append(np.quantile(eye.inverse.points(scan.points)[:, 1], 0.9))
    assert depths[0] < 0 < depths[1]


def test_joint_values_come_from_different_quarters():
    thing = make("drawer_cabinet", seeded())
    quarters = 4 * joint_values(thing, 4, seeded()) / np.array([joint.limits[1:] for joint in thing.joints])
    assert (np.sort(quarters.astype(int)) == np.arange(4)).all()


def test_an_examples_line_and_span_move_its_first_state_onto_its_second():
    shop = Workshop(seeded())
    shop.box((0, 1), (0, 1), (0, 0.1))
    shop.box((0, 1), (0, 1), (0.1, 0.101), shop.hinge((-1, 0, 0), (0, 1, 0.1)))
    thing = replace(shop.finish(), states=np.array([[0.3, 1.1]]))
    example = Scanner(2, 200, 200, 64, False)(thing, seeded())
    assert (example["kinds"][:3].tolist(), example["spans"][1]) == ([0, REVOLUTE, -1], pytest.approx(0.8))
    assert np.ptp(example["cloud"].reshape(-1, 3), axis=0).max() == pytest.approx(1)
    first, second = (cloud[labels == 1] for cloud, labels in zip(example["cloud"], example["labels"], strict=True))
    moved = metrics.true_joints(example["kinds"], example["lines"])[0].move(first, 0.8)
    normal = np.linalg.svd(second - second.mean(0))[2][2]
    assert abs((moved - second.mean(0)) @ normal).max() < 0.003 < 0.1 < abs((first - second.mean(0)) @ normal).max()


def test_only_training_picks_points_by_their_labels():
    thing = replace(make("triple_cabinet", seeded()), states=None)
    thing = replace(thing, joints=[replace(joint, limits=(0, 0)) for joint in thing.joints])
    unlabelled = replace(thing, parts=0 * thing.parts)
    for training in (False, True):
        first, second = (Scanner(2, 16, 300, 64, training)(each, seeded()) for each in (thing, unlabelled))
        assert np.array_equal(first["cloud"], second["cloud"]) != training
    every = Scanner(2, 300, 300, 64, True)(thing, seeded())["labels"][0]
    assert set(first["labels"][0]) == set(every)
    assert abs(np.bincount(every[:100]) - np.bincount(every) / 3).max() < 3


def test_training_tries_views_until_every_part_shows():
    shop = Workshop(seeded())
    shop.box((0, 1), (0, 1), (0, 1))
    shop.box((1, 1.01), (0.2, 0.8), (0.2, 0.8), shop.slide((1, 0, 0), (1, 0, 0), 0.001))
    thing = shop.finish()
    once, often = (
        sum(1 in Scanner(1, 16, 256, 32, True, tries=tries)(thing, seeded(seed))["labels"] for seed in range(20))
        for tries in (1, 30)
    )
    assert once < 12 < often == 20


def test_sensor_noise_has_the_published_sizes():
    wall = camera.Scan(np.column_stack([seeded().uniform(-0.5, 0.5, (8000, 2)), np.full(8000, -2)]), np.arange(8000))
    noisy = camera.disturbed(wall, 192, seeded())
    real = noisy.points[noisy.faces >= 0]
    assert 6800 <= len(real) <= 8000
    assert len(noisy.points) - len(real) == round(0.015 * len(real))
    assert np.linalg.svd(real - real.mean(0), compute_uv=False)[2] / len(real) ** 0.5 == pytest.approx(0.006, rel=0.05)


def test_normals_ignore_repeats_and_give_the_upright_frame():
    turn = rotation(Z, 0.06) @ camera.looking(25, 33).turn
    cube = trimesh.creation.box()
    points = camera.render(cube.vertices @ turn.T - 2.5 * Z, cube.faces, 40).points
    cloud = torch.from_numpy(np.tile(points, (12, 1)))[None, None]
    normals = cues.surfaces(cloud[:, :, : len(points)], cloud, torch.tensor([[len(points)]]), 8)[0][0]
    assert np.median(abs(normals[0].numpy() @ turn).max(1)) > 0.9999
    np.testing.assert_allclose(cues.upright(normals)[0].numpy() @ turn, [X, Z, -Y], atol=0.01)


def test_scores_of_a_worked_example():
    hinge, slide = Joint(REVOLUTE, Z, 0 * X), Joint(PRISMATIC, Y, 0 * X)
    truth = np.repeat([0, 1, 2, 3, 4, 5, 6, -1], 4)
    labels = np.repeat([7, 1, 2, 3, 4, 5, 0, 0], 4)
    labels[[4, 5, 24]] = 0, 0, 6  # Part 1 keeps an IoU of exactly a half, and part 6 has a quarter.
    tilted = Joint(REVOLUTE, rotation(X, math.radians(6)) @ Z, 0 * X)
    joints = [Joint(REVOLUTE, -Z, 0.04 * X), Joint(REVOLUTE, Z, 0.08 * X), tilted, slide, replace(slide, origin=X)]
    first = metrics.tally(labels, [*joints, slide, slide], truth, [hinge] * 4 + [slide] * 3)
    missed = metrics.tally(np.zeros(2, int), [], np.array([1, 2]), [hinge, hinge])
    assert metrics.scores([first, missed]) == pytest.approx(
        {"part_precision": 5 / 7, "part_recall": 5 / 8, "part_f1": 10 / 15, "m_f1": 8 / 15, "ma_f1": 6 / 15}
        | {"mao_f1": 4 / 15, "axis_error": 6 / 4, "origin_error": 0.12 / 3}
    )
