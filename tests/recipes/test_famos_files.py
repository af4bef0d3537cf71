import json
import math
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from scipy.spatial import KDTree

import treadle
from treadle.recipes.famos import build, camera
from treadle.recipes.famos.clouds import read_clouds
from treadle.recipes.famos.data import open_set
from treadle.recipes.famos.families import make
from treadle.recipes.famos.geometry import KINDS, PRISMATIC, REVOLUTE, Frame, Joint, axis_error, origin_error
from treadle.recipes.famos.model import Output
from treadle.recipes.famos.parts import decode
from treadle.recipes.famos.settings import FamosSettings, Model, Source
from treadle.recipes.famos.task import Famos
from treadle.recipes.famos.urdf import Urdf

from kit import rows

TINY = ["model.width=16", "model.heads=2", "model.layers=2", "model.features=4", "batch_size=2", "data.points=24"]
TINY += ["data.val_points=600", "data.cloud=600", "data.resolution=32", "data.val_objects=1"]
CABINET = """<?xml version="1.0"?>
<robot name="cabinet">
  <link name="world"/>
  <link name="body"><visual><geometry><box size="2 1 1"/></geometry></visual></link>
  <link name="door"><visual>
    <origin xyz="0.5 0 0"/><geometry><mesh filename="package://shop/cube.obj" scale="1 0.1 1"/></geometry>
  </visual></link>
  <link name="knob"><collision><geometry><sphere radius="0.05"/></geometry></collision></link>
  <link name="tray"><visual><geometry><cylinder radius="0.2" length="0.1"/></geometry></visual></link>
  <joint name="mount" type="fixed"><parent link="world"/><child link="body"/><origin xyz="0 0 7"/></joint>
  <joint name="hinge" type="revolute"><parent link="body"/><child link="door"/>
    <origin xyz="-1 -0.5 0"/><axis xyz="0 0 2"/><limit lower="-1.5" upper="0"/></joint>
  <joint name="screw" type="fixed"><parent link="door"/><child link="knob"/><origin xyz="0.9 -0.1 0"/></joint>
  <joint name="rail" type="prismatic"><parent link="body"/><child link="tray"/>
    <origin xyz="0.5 -0.4 0" rpy="0 0 -1.5707963267949"/><limit upper="0.4"/></joint>
</robot>
"""


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))


def write_urdf(text=CABINET, **encoding):
    Path("shop/urdf").mkdir(parents=True, exist_ok=True)
    trimesh.creation.box().export("shop/cube.obj")
    Path("shop/urdf/cabinet.urdf").write_text(text, **encoding)
    return Path("shop")


def write_hdf5(path, change=lambda group: None):
    """Two cabinets as PartNet-Mobility has them: Y up, in units of their own, with part ids that are not labels."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    things = {f"Cabinet/{seed}": make("combo_cabinet", np.random.default_rng(seed)) for seed in (1, 2)}
    with h5py.File(path, "w") as file:
        for name, thing in things.items():
            stored = thing.into(Frame(np.array([3.0, 1, 2]), 0.01, np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])))
            group = file.create_group(name)
            group["rest_vertices"], group["faces"] = stored.vertices, stored.faces
            group["face_part_ids"] = 10 * thing.parts[thing.faces[:, 0]]
            group["face_features"] = np.repeat(thing.parts[thing.faces[:, :1]], 4, 1) + 1.0
            joints = {
                f"j{part}": {"type": KINDS[j.kind], "axis": j.axis.tolist(), "origin": j.origin.tolist()}
                | {"limits": j.limits, "controlled_part_ids": [10 * part]}
                for part, j in enumerate(stored.joints, 1)
            }
            group.attrs["kinematics"] = json.dumps(joints | {"glue": {"type": "fixed"}})
        change(group)
    return things


def opened(path, states=0, **options):
    return open_set(Source(path=path, **options), Model(), states, [])


def numbers(joints):
    return [[joint.kind, *joint.axis, *joint.origin, *joint.limits] for joint in joints]


def test_the_published_layout_gives_back_the_objects_with_their_split_and_states():
    thing = write_hdf5(path := "root/partnet/partnet_val.h5")["Cabinet/2"]
    assert len(opened(path)) == 2
    (lists := Path("data_split/partnet")).mkdir(parents=True)
    (lists / "val.txt").write_bytes(b"\xef\xbb\xbfCabinet/2 \r\n\r\n")
    states = {"Cabinet/2": {f"j{part}": [0.5, 1, 0] for part in range(1, len(thing.joints) + 1)}}
    (lists / "val_states.json").write_text(json.dumps(states))
    objects = opened(path, states=2)
    loaded = objects.load(0, None)
    assert objects.names == ["Cabinet/2"]
    np.testing.assert_allclose(loaded.vertices, thing.vertices[thing.faces.ravel()], atol=1e-9)
    np.testing.assert_allclose(numbers(loaded.joints), numbers(thing.joints), atol=1e-9)
    np.testing.assert_array_equal(loaded.parts, thing.parts[thing.faces.ravel()])
    np.testing.assert_allclose(loaded.states, [[0.5, 1] if j.kind == REVOLUTE else [0.005, 0.01] for j in thing.joints])
    with pytest.raises(treadle.InputError, match=r"val_states\.json has 3 values for the joint 'j1'"):
        opened(path, states=4)
    for text, message in (
        ("Cabinet/3", "line 1: .* no object"),
        ("Cabinet/2\nCabinet/2", "also on line 1"),
        ("", "no obj"),
    ):
        (lists / "val.txt").write_text(text)
        with pytest.raises(treadle.InputError, match=message):
            opened(path)


def test_grscenes_gets_a_quarter_turn_on_top_of_its_own():
    things = write_hdf5("grscenes_train.h5", lambda group: group.attrs.create("canonical_yaw_offset", -90))
    objects = opened("grscenes_train.h5", up="y")
    slides = [
        next(j.axis for j in objects.load(index, None).joints if j.kind == PRISMATIC) for index in range(len(things))
    ]
    np.testing.assert_allclose(slides, [[1, 0, 0], [0, -1, 0]], atol=1e-9)


def set_joint(**joint):
    hinge = {"type": "revolute", "axis": [0, 0, 1], "origin": [0, 0, 0], "limits": [0, 1]}
    return lambda group: group.attrs.create("kinematics", json.dumps({"lid": hinge | joint}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda group: group.pop("faces"), "lacks the array 'faces'"),
        (lambda group: group.attrs.pop("kinematics"), "lacks the attribute"),
        (lambda group: group.attrs.create("kinematics", "{"), "Invalid JSON"),
        (lambda group: group["faces"].__setitem__(0, 10**6), "names vertices outside"),
        (lambda group: group["rest_vertices"].__setitem__(0, math.nan), "not finite"),
        (set_joint(limits=[0, 90]), "at lid: .*radians"),
        (set_joint(axis=[0, 0, 0]), "axis that is not zero"),
    ],
)
def test_a_bad_group_is_named(change, message):
    write_hdf5("own.h5", change)
    with pytest.raises(treadle.InputError, match=rf"own\.h5, object Cabinet/2.*{message}"):
        opened("own.h5").load(1, None)


def test_a_urdf_gives_known_joints_and_parts():
    thing = opened(write_urdf(encoding="utf-8-sig", newline="\r\n")).load(0, None)
    # It spans x from -1 to 1 and y from -0.65 to 0.5, so it is halved and moved by 0.075.
    expected = [[REVOLUTE, 0, 0, -1, -0.5, -0.2125, 0, 0, 1.5], [PRISMATIC, 0, -1, 0, 0.25, -0.1625, 0, 0, 0.2]]
    np.testing.assert_allclose(numbers(thing.joints), expected, atol=1e-6)
    door = thing.vertices[thing.parts == 1]
    np.testing.assert_allclose([door.min(0), door.max(0)], [[-0.5, -0.2875, -0.25], [0, -0.1875, 0.25]], atol=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</robot>", "", "not valid XML"),
        ("cube.obj", "gone.obj", "gone.obj' does not exist"),
        ("shop/cube.obj", "shop/urdf/cabinet.urdf", "cannot read"),
        ('"0.5 0 0"', '"0,5 0 0"', "decimal points"),
        ('"prismatic"', '"planar"', "at rail.type"),
        ('<limit upper="0.4"/>', "", "needs limits"),
        ('<child link="tray"/>', '<child link="door"/>', "one tree"),
        ('<child link="tray"/>', '<child link="try"/>', "is no link"),
        ('name="rail"', 'name="hinge"', "two joints"),
    ],
)
def test_a_bad_urdf_is_named(old, new, message):
    with pytest.raises(treadle.InputError, match=rf"cabinet\.urdf.*{message}"):
        opened(write_urdf(CABINET.replace(old, new)))


def test_stage_two_mixes_in_the_users_objects_from_stage_ones_weights():
    write_hdf5("partnet.h5")
    sets = {"scans": {"path": "partnet.h5", "weight": 3}, "shop": write_urdf()}
    mixture = build(FamosSettings(data={"train": sets, "states": [0, 1], "procedural": 0.2})).train
    ends = np.cumsum([len(source) for source in mixture.sources])
    drawn = np.bincount(ends.searchsorted(mixture.order(0, 1)(np.arange(1 << 14)), "right"))
    np.testing.assert_allclose(drawn / drawn.sum(), [0.2, 0.6, 0.2], atol=1e-3)

    words = [*TINY, "data.train=shop", "data.val.a=shop", "data.val.b=partnet.h5", "data.val_points=24", "run_dir=run"]
    words += ["stages.0.steps=2", "stages.1.steps=3", "stages.1.optimizer.lr=1e-12"]
    treadle.train("famos/two_stage", words)
    first, second = rows("run", "val/b/part_f1")
    assert (first["step"], second["step"], second["val/a/loss"]) == (2, 5, pytest.approx(first["val/a/loss"], 1e-4))
    trimesh.creation.box((1, 1, 2)).export("shop/cube.obj")
    with pytest.raises(treadle.ChangedRunError):
        treadle.train("famos/two_stage", words)


def test_precomputed_features_follow_their_points():
    write_hdf5("partnet.h5")
    words = [
        *TINY,
        "model.encoder=precomputed",
        "data.procedural=0",
        "data.train=partnet.h5",
        "data.noise=1",
        "steps=1",
    ]
    run = treadle.Run(treadle.train("famos", words).run_dir)
    example = build(run.settings).train[0]
    np.testing.assert_array_equal(example["features"][..., 0], example["labels"] + 1)
    arrays = {"points": np.random.default_rng(0).random((40, 3)), "state_offsets": [0, 40]}
    np.savez("with.npz", **arrays, features=np.ones((40, 4)))
    np.savez("without.npz", **arrays)
    assert read_clouds(Path("with.npz"), 4).features[0].shape == (40, 4)
    with pytest.raises(treadle.InputError, match=r"without\.npz lacks the array 'features'"):
        run.predict("without.npz")
    assert len(np.load(run.predict("with.npz") / "prediction.npz")["labels"]) == 40


def test_static_and_doubtful_queries_make_no_part():
    logits = torch.tensor([[9.0, 0, 0, 0], [0, 9, 0, 0], [0, 9, 0, 0], [0, 0, 0.1, 0]])
    kinds, vectors = torch.eye(3)[[0, 2, 2, 1]], torch.eye(4, 6)
    output = Output(logits[None, None], kinds[None], vectors[None], vectors[None, :, :3], torch.ones(1, 4), [])
    (parts,) = decode(output, np.arange(12.0).reshape(1, 1, 4, 3), 0.4)
    assert parts.labels.tolist() == [[0, 1, 1, 0]]
    assert numbers(parts.joints) == [[PRISMATIC, 0, 1, 0, 4.5, 5.5, 6.5, 0, 0]]


def test_predicted_joints_move_state_one_onto_state_two_in_the_inputs_units(monkeypatch):
    """The network's answers are replaced by the true ones, which tests all that lies around it."""
    thing = make("oven", np.random.default_rng(3))
    assert [joint.kind for joint in thing.joints] == [PRISMATIC, REVOLUTE]
    eye, survey = camera.looking(20, 25), Frame(np.array([-5e3, 2e3, 0]), 0.001)  # Millimetres, far from the origin.
    scans = [camera.render(eye.points(thing.posed(v)), thing.faces, 96) for v in ([0.05, 0.1], [0.2, 0.6])]
    states, truth = [survey.points(s.points) for s in scans], [thing.parts[thing.faces[s.faces, 0]] for s in scans]
    joints, box = [survey.joint(eye.joint(joint)) for joint in thing.joints], Frame.around(np.concatenate(states))

    def oracle(self, batch, tokens):
        found = [t[KDTree(box.points(s)).query(c)[1]] for t, s, c in zip(truth, states, batch["cloud"][0], strict=True)]
        lines = torch.tensor(np.array([box.joint(joint).line for joint in [joints[0], *joints]]))[None]
        logits, kinds = 9 * torch.eye(3)[torch.tensor(np.array(found))][None], torch.eye(3)[[0, 2, 1]][None]
        return Output(logits, kinds, 2 * lines, lines[..., :3], torch.ones(1, 3), [])

    run = treadle.Run(treadle.train("famos", [*TINY, "steps=1"]).run_dir)
    monkeypatch.setattr(Famos, "infer", oracle)
    Path("scans").mkdir()
    np.savez("scans/reconstruction.npz", points=np.concatenate(states), state_offsets=np.cumsum([0, *map(len, states)]))
    folder = run.predict("scans", "out")
    summary, arrays = json.loads((folder / "prediction.json").read_text()), np.load(folder / "prediction.npz")
    assert (summary["num_states"], [part["type"] for part in summary["parts"]]) == (2, ["prismatic", "revolute"])
    np.testing.assert_array_equal(arrays["points"], np.concatenate(states))
    np.testing.assert_array_equal(read_clouds(folder / "prediction.ply").states[0], arrays["points"])
    assert (arrays["labels"] == np.concatenate(truth)).mean() > 0.95
    urdf = Urdf(folder / "prediction.urdf")
    triangles = urdf.triangles()
    for label, (part, true, value) in enumerate(zip(summary["parts"], joints, (150, 0.5), strict=True), 1):
        joint = Joint(true.kind, np.array(part["axis"]), np.array(part["origin"]))
        assert axis_error(joint, true) < 1e-3 and (true.kind == PRISMATIC or origin_error(joint, true) < 1)
        assert part["values"] == pytest.approx([0, value], rel=0.1)
        before, after = (state[own == label] for state, own in zip(states, truth, strict=True))
        moved, unmoved = (np.median(KDTree(after).query(joint.move(before, v))[0]) for v in (part["values"][1], 0))
        assert moved < 15 < 60 < unmoved
        assert numbers([urdf.joints[f"joint_{label}"].joint()])[0] == pytest.approx(
            [*numbers([joint])[0][:7], *part["values"]]
        )
        assert np.median(KDTree(before).query(triangles[triangles[:, 9] == label, :3])[0]) < 30
    with Image.open(folder / "prediction.png") as picture, Image.open(folder / "prediction.gif") as animation:
        assert picture.width > 2 * picture.height and animation.n_frames > 10
    with pytest.raises(treadle.InputError, match="would be overwritten"):
        run.predict(folder / "prediction.npz", folder)
    with pytest.raises(treadle.InputError, match="holds the scans"):
        run.predict(folder, folder)


def test_ply_files_are_states_in_the_order_of_their_numbers():
    clouds = np.random.default_rng(0).random((3, 20, 3)).astype(np.float32)
    trimesh.PointCloud(clouds[0]).export("scan 2.ply")
    Path("scan 9.PLY").write_bytes(
        trimesh.PointCloud(clouds[1]).export(file_type="ply", encoding="ascii").replace(b"\n", b"\r\n")
    )
    trimesh.Trimesh(clouds[2], [[0, 1, 2]], process=False).export("scan 10.ply")
    Path("._scan 2.ply").write_bytes(b"\0")
    np.testing.assert_allclose(read_clouds(Path()).states, clouds, atol=1e-7)


CLOUD = np.random.default_rng(0).random((100, 3))
HEADER = "ply\nformat ascii 1.0\nelement vertex {}\nproperty float x\nproperty float y\nproperty float z\nend_header\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"points": CLOUD[:0], "state_offsets": [0, 0]}, "is empty"),
        ({"points": CLOUD, "state_offsets": [0, 100, 100]}, "state 2 is empty"),
        ({"points": CLOUD, "state_offsets": [0, 50, 99]}, "rise from 0 to 100"),
        ({"points": CLOUD, "state_offsets": [0, 60, 40, 100]}, "rise from 0 to 100"),
        ({"points": CLOUD, "state_offsets": [0, 50.5, 100]}, "whole numbers"),
        ({"points": CLOUD, "state_offsets": np.arange(6) * 20}, "5 states"),
        ({"points": np.where(CLOUD[7, 1] == CLOUD, math.nan, CLOUD), "state_offsets": [0, 100]}, "NaN .* row 7"),
        ({"points": CLOUD.T, "state_offsets": [0, 100]}, "3 columns"),
        ({"points": 0 * CLOUD, "state_offsets": [0, 100]}, "in one place"),
        ({"points": CLOUD.astype(object), "state_offsets": [0, 100]}, "plain arrays"),
        ({"points": CLOUD}, "lacks the array 'state_offsets'"),
        (HEADER.format(0), "is empty"),
        (HEADER.format(20) + "1 2 3\n" * 19 + "1 nan 3\n", "NaN .* row 19"),
        (HEADER.format(30) + "1 2 3\n0 0 0\n" * 10, "cut short"),
        ("", "Export it again"),
    ],
)
def test_bad_scans_are_named(content, message):
    path = Path("state.ply" if isinstance(content, str) else "reconstruction.npz")
    path.write_text(content) if isinstance(content, str) else np.savez(path, **content)
    with pytest.raises(treadle.InputError, match=f"{re.escape(path.name)}.*{message}"):
        read_clouds(Path())
