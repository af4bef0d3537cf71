"""A prediction's files."""

import json
from collections.abc import Callable
from functools import partial
from typing import BinaryIO
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np
import trimesh

from treadle.recipes.famos.drawing import COLOURS, write_animation, write_picture
from treadle.recipes.famos.geometry import KINDS
from treadle.recipes.famos.inference import Prediction

VOXELS = 48
"""Along the object's longest side, in the URDF's meshes."""


def _write_json(prediction: Prediction, file: BinaryIO) -> None:
    parts = [
        {
            "part_id": label,
            "type": KINDS[part.joint.kind],
            "axis": part.joint.axis.tolist(),
            "origin": part.joint.origin.tolist(),
            "confidence": round(part.confidence, 4),
            "values": part.values,
            "span": part.span if sum(value is not None for value in part.values) > 1 else None,
        }
        for label, part in enumerate(prediction.parts, 1)
    ]
    file.write(json.dumps({"num_states": len(prediction.states), "parts": parts}, indent=2).encode() + b"\n")


def _write_arrays(prediction: Prediction, file: BinaryIO) -> None:
    offsets = np.cumsum([0, *map(len, prediction.states)])
    np.savez(
        file, points=np.concatenate(prediction.states), labels=np.concatenate(prediction.labels), state_offsets=offsets
    )


def _write_ply(prediction: Prediction, file: BinaryIO) -> None:
    """Doubles, since a surveyed scan's coordinates do not fit the floats that trimesh would write."""
    points, labels = np.concatenate(prediction.states), np.concatenate(prediction.labels)
    states = np.repeat(np.arange(len(prediction.states)) + 1, list(map(len, prediction.states)))
    fields = [(name, "<f8") for name in "xyz"] + [(name, "u1") for name in ("red", "green", "blue", "label", "state")]
    rows = np.rec.fromarrays([*points.T, *(255 * COLOURS).astype(np.uint8)[labels].T, labels, states], dtype=fields)
    properties = "".join(f"property {'uchar' if kind == 'u1' else 'double'} {name}\n" for name, kind in fields)
    file.write(f"ply\nformat binary_little_endian 1.0\nelement vertex {len(rows)}\n{properties}end_header\n".encode())
    file.write(rows.tobytes())


def _link_origin(prediction: Prediction, label: int) -> np.ndarray:
    return prediction.parts[label - 1].joint.origin if label else np.zeros(3)


def _write_mesh(label: int, prediction: Prediction, file: BinaryIO) -> None:
    """A cube wherever the part has points. Scans are too partial for a surface, and a hull would fill the base."""
    pitch, cube = prediction.frame.size / VOXELS, trimesh.creation.box()
    cells = np.unique(((prediction.points(label) - _link_origin(prediction, label)) / pitch).round(), axis=0)
    faces = cube.faces + 8 * np.arange(len(cells))[:, None, None]
    mesh = trimesh.Trimesh(((cells[:, None] + cube.vertices) * pitch).reshape(-1, 3), faces.reshape(-1, 3))
    file.write(trimesh.exchange.obj.export_obj(mesh, header=None).encode())


def _mesh_names(prediction: Prediction) -> dict[int, str]:
    return {
        label: f"prediction_{label}.obj" for label in range(len(prediction.parts) + 1) if len(prediction.points(label))
    }


def _write_urdf(prediction: Prediction, file: BinaryIO) -> None:
    """Every part hangs from the base, since the kinematic tree is not predicted."""

    def text(values: np.ndarray) -> str:
        return " ".join(map(repr, values.tolist()))

    robot, meshes = Element("robot", name="prediction"), _mesh_names(prediction)
    for label in range(len(prediction.parts) + 1):
        link = SubElement(robot, "link", name=f"part_{label}")
        if label in meshes:
            visual = SubElement(link, "visual")
            SubElement(SubElement(visual, "geometry"), "mesh", filename=meshes[label])
            material = SubElement(visual, "material", name=f"colour_{label}")
            SubElement(material, "color", rgba=f"{text(COLOURS[label].round(3))} 1")
    for label, (joint, *_) in enumerate(prediction.parts, 1):
        element = SubElement(robot, "joint", name=f"joint_{label}", type=KINDS[joint.kind])
        SubElement(element, "parent", link="part_0")
        SubElement(element, "child", link=f"part_{label}")
        SubElement(element, "origin", xyz=text(joint.origin))
        SubElement(element, "axis", xyz=text(joint.axis))
        SubElement(element, "limit", lower=repr(joint.limits[0]), upper=repr(joint.limits[1]), effort="1", velocity="1")
    ElementTree.indent(robot)
    file.write(ElementTree.tostring(robot, "utf-8", xml_declaration=True) + b"\n")


def writers(prediction: Prediction) -> dict[str, Callable[[Prediction, BinaryIO], None]]:
    """Each file's name, and what writes it. The summary comes last, so that it vouches for the rest."""
    return {
        **{name: partial(_write_mesh, label) for label, name in _mesh_names(prediction).items()},
        "prediction.urdf": _write_urdf,
        "prediction.npz": _write_arrays,
        "prediction.ply": _write_ply,
        "prediction.png": write_picture,
        "prediction.gif": write_animation,
        "prediction.json": _write_json,
    }
