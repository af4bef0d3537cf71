"""URDF objects. Links that fixed joints hold together are one part."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import trimesh

import treadle
from treadle.errors import brief
from treadle.media import cache
from treadle.media.folders import files_below
from treadle.media.text import read_text
from treadle.recipes.famos.described import Described, assemble, check_triangles, movable
from treadle.recipes.famos.geometry import Articulated
from treadle.recipes.famos.sets import ObjectSet, choose
from treadle.recipes.famos.settings import Source


class Shape(NamedTuple):
    part: int
    placement: np.ndarray
    """(4, 4), into the root link's frame."""
    geometry: Path | Element
    """A mesh file, or a box, cylinder or sphere."""


class Urdf:
    """One file's joints and shapes, with all joints at 0."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            robot = ElementTree.fromstring(read_text(path).lstrip())
        except ElementTree.ParseError as error:
            raise treadle.InputError(f"{path} is not valid XML: {error}.") from None
        if any("xacro" in element.tag for element in robot.iter()):
            raise self._error("it has xacro macros. Expand them first, with the xacro command")
        links = {link.get("name"): link for link in robot.findall("link")}
        below: dict[str | None, list[tuple[Element, str | None]]] = {name: [] for name in links}
        for joint in robot.findall("joint"):
            parent, child = (self._child(joint, end).get("link") for end in ("parent", "child"))
            if not {parent, child} <= links.keys():
                raise self._error(f"the joint '{joint.get('name')}' joins '{parent}' and '{child}', but one is no link")
            below[parent].append((joint, child))
        children = [child for each in below.values() for _, child in each]
        roots = [name for name in links if name not in children]
        tangled = self._error("its links must have distinct names and form one tree, each with at most one parent")
        if len(roots) != 1 or len(children) != len(robot.findall("link")) - 1:
            raise tangled
        self.shapes: list[Shape] = []
        joints: dict[str, Any] = {}
        reached = [(roots[0], np.eye(4), 0)]
        for name, placement, part in reached:
            self.shapes += self._shapes(links[name], placement, part)
            for joint, child in below[name]:
                frame, moves = placement @ self._origin(joint), joint.get("type") != "fixed"
                if moves:
                    if (label := joint.get("name", "")) in joints:
                        raise self._error(f"two joints are named '{label}'. Rename one")
                    joints[label] = self._joint(joint, frame)
                reached.append((child, frame, len(joints) if moves else part))
        if len(reached) != len(links):
            raise tangled
        if not self.shapes:
            raise self._error("no link has a <visual> or a <collision> shape")
        self.joints: dict[str, Described] = movable(joints, str(path))

    def _error(self, problem: str) -> treadle.InputError:
        return treadle.InputError(f"{self.path}: {problem}.")

    def _child(self, element: Element, tag: str) -> Element:
        if (found := element.find(tag)) is None:
            raise self._error(f"a <{element.tag}> {element.get('name', '')} has nothing at {tag}")
        return found

    def _numbers(self, element: Element | None, key: str, count: int, default: str = "") -> np.ndarray:
        text = default if element is None else element.get(key, default)
        try:
            values = np.array(text.split(), float)
        except ValueError:
            values = np.empty(0)
        if len(values) != count or not np.isfinite(values).all():
            raise self._error(f'{key}="{text}" must be {count} number(s), with decimal points and spaces between')
        return values

    def _origin(self, element: Element) -> np.ndarray:
        xyz, rpy = (self._numbers(element.find("origin"), key, 3, "0 0 0") for key in ("xyz", "rpy"))
        return trimesh.transformations.compose_matrix(angles=rpy, translate=xyz)

    def _joint(self, joint: Element, frame: np.ndarray) -> dict[str, Any]:
        axis, limit = frame[:3, :3] @ self._numbers(joint.find("axis"), "xyz", 3, "1 0 0"), joint.find("limit")
        limits = None if limit is None else [self._numbers(limit, key, 1, "0")[0] for key in ("lower", "upper")]
        return {"type": joint.get("type"), "axis": axis.tolist(), "origin": frame[:3, 3].tolist(), "limits": limits}

    def _shapes(self, link: Element, placement: np.ndarray, part: int) -> Iterator[Shape]:
        for shape in link.findall("visual") or link.findall("collision"):
            geometry, own = self._child(shape, "geometry/*"), placement @ self._origin(shape)
            if geometry.tag == "mesh":
                scale = np.diag([*self._numbers(geometry, "scale", 3, "1 1 1"), 1])
                yield Shape(part, own @ scale, self._file(geometry.get("filename", "")))
            else:
                yield Shape(part, own, geometry)

    def _file(self, name: str) -> Path:
        """A `package://` is looked for in the folders above the file, with and without the package's name."""
        relative = name.replace("\\", "/").removeprefix("file://")
        places = [self.path.parent / relative]
        if relative.startswith("package://"):
            inside = relative.removeprefix("package://")
            places = [up / rest for up in self.path.absolute().parents for rest in (inside, inside.partition("/")[2])]
        if (found := next(filter(Path.is_file, places), None)) is None:
            raise self._error(f"the mesh '{name}' does not exist. Put it there, or mend the path")
        return found

    def _mesh(self, geometry: Path | Element) -> trimesh.Trimesh:
        if isinstance(geometry, Path):
            try:
                mesh = trimesh.load_mesh(geometry, process=False, skip_materials=True)
            except Exception as error:  # Each of trimesh's formats fails in ways of its own.
                raise self._error(f"cannot read {geometry} ({brief(error)}). Save it as OBJ, STL, PLY or GLB") from None
            if not len(mesh.faces):
                raise self._error(f"{geometry} holds no triangles. Export it again")
            return mesh
        if geometry.tag == "box":
            return trimesh.creation.box(self._numbers(geometry, "size", 3))
        if geometry.tag == "cylinder":
            return trimesh.creation.cylinder(*(self._numbers(geometry, key, 1)[0] for key in ("radius", "length")))
        if geometry.tag == "sphere":
            return trimesh.creation.icosphere(2, self._numbers(geometry, "radius", 1)[0])
        raise self._error(f"<{geometry.tag}> is not one of URDF's shapes: box, cylinder, sphere and mesh")

    def triangles(self) -> np.ndarray:
        """(F, 10): each triangle's three corners, and its part."""
        rows = []
        for part, placement, geometry in self.shapes:
            corners = self._mesh(geometry).triangles @ placement[:3, :3].T + placement[:3, 3]
            rows.append(np.column_stack([corners.reshape(-1, 9), np.full(len(corners), part)]))
        table = np.concatenate(rows).astype(np.float32)
        check_triangles(table[:, :9], str(self.path))
        return table


class UrdfSet(ObjectSet):
    """Meshes are decoded once, into the cache."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._up, self._yaw, path = source.up or "z", source.yaw or 0, source.path
        root, found = (path, files_below(path)) if path.is_dir() else (path.parent, [path])
        names = {file.relative_to(root).as_posix() for file in found if file.suffix.lower() == ".urdf"}
        self.names = choose(names, source.split, path)
        urdfs = {root / name: Urdf(root / name) for name in self.names}
        self.joints = [urdf.joints for urdf in urdfs.values()]
        files = [
            cache.Source([file, *(shape.geometry for shape in urdf.shapes if isinstance(shape.geometry, Path))])
            for file, urdf in urdfs.items()
        ]
        self._tables = cache.cached("urdf triangles", files, lambda each: [urdfs[each.files[0]].triangles()])
        self.fingerprint = self._tables.fingerprint

    def load(self, index: int, rng: np.random.Generator) -> Articulated:
        table, states = self._tables[index], self.states.get(self.names[index])
        return assemble(table[:, :9], table[:, 9].astype(int), self.joints[index], states, self._up, self._yaw)
