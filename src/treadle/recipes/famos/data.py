"""The datasets: procedural objects and the user's, scanned on the fly and mixed."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

import treadle
from treadle.errors import suggest
from treadle.recipes.famos.examples import Example, Scanner, UnseenError
from treadle.recipes.famos.families import FAMILIES, make
from treadle.recipes.famos.geometry import Articulated
from treadle.recipes.famos.hdf5 import Hdf5Set, with_published_lists
from treadle.recipes.famos.sets import ObjectSet
from treadle.recipes.famos.settings import FamosSettings, Model, Source
from treadle.recipes.famos.task import Famos
from treadle.recipes.famos.urdf import UrdfSet

EPOCH = 100_000
"""Procedural objects never repeat, so this only gives `epochs` a meaning."""


class Objects(Protocol):
    fingerprint: str

    def __len__(self) -> int: ...

    def name(self, index: int) -> str: ...

    def load(self, index: int, rng: np.random.Generator) -> Articulated: ...


class Procedural:
    """The index picks the family, and the generator all else."""

    def __init__(self, families: Sequence[str] | None, size: int) -> None:
        self.families, self._size = list(families or FAMILIES), size
        self.fingerprint = ",".join(self.families)
        for family in self.families:
            if family not in FAMILIES:
                raise treadle.InputError(
                    f"There is no family '{family}'.{suggest(family, FAMILIES)} The families: {', '.join(FAMILIES)}."
                )

    def __len__(self) -> int:
        return self._size

    def name(self, index: int) -> str:
        return f"{self.families[index % len(self.families)]}/{index // len(self.families)}"

    def load(self, index: int, rng: np.random.Generator) -> Articulated:
        return make(self.families[index % len(self.families)], rng)


@dataclass
class Scans:
    """With a `seed`, an object's scans follow from its name. Without, they follow from its place in the stream."""

    objects: Objects
    scanner: Scanner
    seed: int | None = None

    @property
    def fingerprint(self) -> str:
        return self.objects.fingerprint

    def __len__(self) -> int:
        return len(self.objects)

    def __getitem__(self, index: int) -> Example:
        name = self.objects.name(range(len(self))[index])
        if self.seed is None:
            rng = np.random.default_rng(np.random.randint(1 << 62, dtype=np.int64))
        else:
            rng = np.random.default_rng([self.seed, *hashlib.sha256(ascii(name).encode()).digest()])
        try:
            return self.scanner(self.objects.load(index, rng), rng)
        except UnseenError:
            raise treadle.InputError(
                f"The camera sees nothing of the object {name}. Check its mesh and its joints' limits, or raise "
                "data.resolution if it is very thin."
            ) from None


def open_set(source: Source, shape: Model, states: int, notes: list[str]) -> ObjectSet:
    """With its joints fixed in so many `states`, if that is not 0 and the set has a state file."""
    path, features = source.path, shape.features if shape.encoder == "precomputed" else None
    objects: ObjectSet
    if not path.exists():
        raise treadle.InputError(f"{path} does not exist. Check the path.")
    if path.suffix.lower() in (".h5", ".hdf5"):
        source = with_published_lists(source)
        objects = Hdf5Set(source, features)
    elif features:
        raise treadle.InputError(f"{path} is not an HDF5 file, and only those can hold precomputed features.")
    elif path.is_dir() or path.suffix.lower() == ".urdf":
        objects = UrdfSet(source)
    else:
        raise treadle.InputError(f"{path} is not an .h5 file, a .urdf file or a folder of URDF files.")
    note = f"{path}: {len(objects):,} objects" + (f", as listed in {source.split}" if source.split else "")
    if states and source.states:
        objects.fix_states(source.states, states)
        note += f", in the states of {source.states}"
    notes.append(f"{note}.")
    return objects


def _training(settings: FamosSettings, notes: list[str]) -> treadle.Mixture:
    """Each step has one source of objects and one number of states."""
    data = settings.data
    scanner = Scanner(1, data.points, data.cloud, data.resolution, True, data.noise, data.tries)
    own = (1 - data.procedural) / sum(source.weight for source in data.train.values()) if data.train else 0
    sets: list[tuple[Objects, float]] = [(Procedural(data.families, EPOCH), data.procedural if data.train else 1)]
    # A stage that draws none of the user's objects opens them too, so that a bad file stops the run at its start.
    sets += [(open_set(source, settings.model, 0, notes), own * source.weight) for source in data.train.values()]
    drawn = [
        (Scans(objects, replace(scanner, states=states)), share * chance)
        for objects, share in sets
        for states, chance in enumerate(data.states, 1)
        if share * chance
    ]
    if not data.train:
        notes.append("No data.train given: training on procedural objects alone.")
    return treadle.Mixture([scans for scans, _ in drawn], [weight for _, weight in drawn], per="batch")


def validation(settings: FamosSettings, notes: list[str]) -> Scans | dict[str, Scans] | None:
    data = settings.data
    resolution = data.val_resolution or data.resolution
    scanner = Scanner(data.val_states, data.val_points, data.cloud, resolution, False, data.val_noise)
    sets = {
        name: Scans(open_set(source, settings.model, data.val_states, notes), scanner, data.val_seed)
        for name, source in data.val.items()
    }
    if sets:
        return sets if len(sets) > 1 else sets.popitem()[1]
    if settings.model.encoder == "precomputed":
        notes.append("No data.val given, so there is no validation.")
        return None
    if data.train:
        notes.append("No data.val given: validating on procedural objects.")
    return Scans(Procedural(data.val_families or data.families, data.val_objects), scanner, data.val_seed)


def make_job(settings: FamosSettings, evaluating: bool) -> treadle.Job:
    """See `build`."""
    notes: list[str] = []
    train = None if evaluating else _training(settings, notes)
    val = validation(settings, notes)
    return treadle.Job(Famos(settings.model, settings.data.val_all_states), train, val, notes=notes)
