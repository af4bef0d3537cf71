"""`treadle predict`: segments, embeddings, tokens and a picture for a recording, or for each in a folder."""

import sys
from pathlib import Path

import treadle
from treadle.imports import require

_FILE_ENDINGS = (".json", ".textgrid", ".npy", ".png", ".csv")


def predict(run: "treadle.Run", source: Path, output: Path | None) -> Path:
    """Returns the folder of the results."""
    require("sylber", "soundfile", "soxr", "scipy", "matplotlib")
    from treadle.media.outputs import output_folder
    from treadle.recipes.sylber.corpus import tagged_files
    from treadle.recipes.sylber.predictor import PICTURES, Predictor

    if output is not None and output.suffix.lower() in _FILE_ENDINGS and not output.is_dir():
        raise treadle.InputError(f"Each recording gets several files, so give -o a folder, not {output.name}.")
    if not (source := source.expanduser()).exists():
        raise treadle.InputError(f"{source} does not exist. Give an audio file, or a folder of them.")
    files = tagged_files(source) if source.is_dir() else {source.stem: source}
    predictor, folder = Predictor(run), output_folder(run.path, source, output)
    count = predictor.write(files, folder)
    pictures = f" The first {PICTURES} have a picture." * (len(files) > PICTURES)
    print(f"Wrote {count:,} segments of {len(files):,} recording(s) to {folder}.{pictures}", file=sys.stderr)
    return folder
