"""Predictions from a run folder: a folder of files for one object's scans."""

import sys
from pathlib import Path

import treadle
from treadle.files import replacing
from treadle.imports import require
from treadle.media.outputs import REMEDY, output_folder, refuse_overwriting


def predict(run: "treadle.Run", source: Path, output: Path | None) -> Path:
    """Write the parts, their joints, a URDF, a picture and an animation, and return their folder."""
    require("famos", "scipy", "trimesh", "matplotlib")
    # Imported late so that a missing package is reported with the command that installs it.
    from treadle.recipes.famos.clouds import read_clouds
    from treadle.recipes.famos.inference import infer
    from treadle.recipes.famos.task import Famos
    from treadle.recipes.famos.writing import writers

    settings = run.settings
    clouds = read_clouds(source, settings.model.features if settings.model.encoder == "precomputed" else None)
    folder = output_folder(run.path, source, output)
    if folder.samefile(clouds.files[0].parent) and clouds.files[0].suffix.lower() == ".ply":
        raise treadle.InputError(
            f"{folder} holds the scans, and prediction.ply would pass for one more of them. Name another with -o."
        )
    task = Famos(settings.model)
    task.load_state_dict(run.weights())
    prediction = infer(task.to(run.device).eval(), clouds, settings.data, run.device)
    files = writers(prediction)
    for name in files:
        refuse_overwriting(folder / name, *clouds.files)
    for name, write in files.items():
        with replacing(folder / name, REMEDY) as file:
            write(prediction, file)
    read = f"{len(clouds.states)} state(s) from {', '.join(file.name for file in clouds.files)}"
    print(f"{read}: {len(prediction.parts)} movable part(s). Wrote {folder}.", file=sys.stderr)
    return folder
