"""FAMOS: an object's movable parts and their joints, from one to four partial scans of it."""

import treadle
from treadle.imports import require
from treadle.recipes.famos.settings import FamosSettings


def build(settings: FamosSettings, assets: object = None, evaluating: bool = False) -> "treadle.Job":
    """The job for procedural objects, mixed with those of `data.train`."""
    require("famos", "scipy", "trimesh", "embreex", "h5py")
    # Imported late so that a mistake in the settings is reported without waiting for torch.
    from treadle.recipes.famos.data import make_job

    return make_job(settings, evaluating)
