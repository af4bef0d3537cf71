"""The published layout: `<dataset>/<dataset>_<split>.h5`, with a group for each `<category>/<model>`."""

import math
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

import treadle
from treadle.recipes.famos.described import assemble, check_triangles, movable
from treadle.recipes.famos.geometry import Articulated
from treadle.recipes.famos.sets import ObjectSet, choose
from treadle.recipes.famos.settings import Source

PITCHES = {"scissors": (60, 80), "eyeglasses": (60, 80), "box": (45, 65)}


def _open(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r")
    except OSError as error:
        raise treadle.InputError(f"Cannot read {path} as HDF5: {error}. Copy or download it again.") from None


def with_published_lists(source: Source) -> Source:
    """With `data_split/<dataset>/<split>.txt` and `<split>_states.json`, if they lie in the root or beside it."""
    path = source.path.absolute()
    dataset, split = path.parent.name, source.split
    if split is None and path.stem.startswith(f"{dataset}_"):
        name = f"{path.stem.removeprefix(f'{dataset}_')}.txt"
        split = next(filter(Path.is_file, (root / "data_split" / dataset / name for root in path.parents[1:3])), None)
    beside = split and split.with_name(f"{split.stem}_states.json")
    return source.model_copy(
        update={"split": split, "states": source.states or (beside if beside and beside.is_file() else None)}
    )


class Hdf5Set(ObjectSet):
    """Joints and array shapes are checked at once, and meshes when they are read."""

    def __init__(self, source: Source, features: int | None) -> None:
        super().__init__()
        self._path, self._features, stem = source.path, features, source.path.stem.lower()
        self._up = source.up or ("y" if stem.startswith(("partnet", "acd")) else "z")
        self._yaw = source.yaw if source.yaw is not None else 90 * stem.startswith("grscenes")
        with _open(self._path) as file:
            groups = {
                f"{category}/{model}": group
                for category, models in file.items()
                if isinstance(models, h5py.Group)
                for model, group in models.items()
                if isinstance(group, h5py.Group)
            }
            self.names = choose(groups, source.split, self._path)
            for name in self.names:
                self._check(groups[name], self._where(name))
            self.joints = [movable(groups[name].attrs["kinematics"], self._where(name)) for name in self.names]
        self.fingerprint = treadle.fingerprint(self._path, *filter(None, [source.split]))

    def _where(self, name: str) -> str:
        return f"{self._path}, object {name}"

    def _check(self, group: h5py.Group, where: str) -> None:
        if "kinematics" not in group.attrs:
            raise treadle.InputError(f"{where} lacks the attribute 'kinematics'. See docs/famos.md for the layout.")
        offset = np.asarray(group.attrs.get("canonical_yaw_offset", 0))
        if offset.size != 1 or offset.dtype.kind not in "iuf" or not math.isfinite(offset.item()):
            raise treadle.InputError(f"{where}: 'canonical_yaw_offset' must be a number of degrees.")
        vertices, faces = ((getattr(group.get(key), "shape", None) or (0,))[0] for key in ("rest_vertices", "faces"))
        wanted = {"rest_vertices": (vertices, 3), "faces": (faces, 3), "face_part_ids": (faces,)}
        for key, shape in (wanted | ({"face_features": (faces, self._features)} if self._features else {})).items():
            if not isinstance(array := group.get(key), h5py.Dataset):
                raise treadle.InputError(f"{where} lacks the array '{key}'. See docs/famos.md for the layout.")
            whole = key in ("faces", "face_part_ids")
            if array.shape != shape or array.dtype.kind not in ("iu" if whole else "iuf"):
                raise treadle.InputError(
                    f"{where}: '{key}' must be {'integers' if whole else 'numbers'} of shape {shape}, but is "
                    f"{array.dtype} of shape {array.shape}."
                )

    def load(self, index: int, rng: np.random.Generator) -> Articulated:
        name, joints = self.names[index], self.joints[index]
        where = self._where(name)
        with _open(self._path) as file:  # A handle that stayed open could not go to a worker process.
            group = file[name]
            vertices, faces, ids = (group[key][()] for key in ("rest_vertices", "faces", "face_part_ids"))
            features = group["face_features"][()].astype(np.float32) if self._features else None
            yaw = self._yaw + np.asarray(group.attrs.get("canonical_yaw_offset", 0)).item()
        if ((faces < 0) | (faces >= len(vertices))).any():
            raise treadle.InputError(f"{where}: 'faces' names vertices outside 0 to {len(vertices) - 1}.")
        if features is not None and not np.isfinite(features).all():
            raise treadle.InputError(f"{where}: 'face_features' holds values that are not finite.")
        check_triangles(triangles := vertices[faces], where)
        parts = np.zeros(len(faces), int)
        # A part that several joints control, such as a handle on a door, goes to the one that controls least.
        for part, joint in sorted(enumerate(joints.values(), 1), key=lambda item: -len(item[1].controlled_part_ids)):
            parts[np.isin(ids, joint.controlled_part_ids)] = part
        thing = assemble(triangles, parts, joints, self.states.get(name), self._up, yaw)
        return replace(thing, features=features, pitch=PITCHES.get(name.partition("/")[0].lower(), thing.pitch))
