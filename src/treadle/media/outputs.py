"""Where a prediction goes."""

from pathlib import Path

from treadle.errors import InputError

REMEDY = "Make room there, or name another folder with -o."


def refuse_overwriting(output: Path, *inputs: Path) -> None:
    if output.exists() and any(source.exists() and output.samefile(source) for source in inputs):
        raise InputError(f"{output} is an input, and would be overwritten. Name another output with -o.")


def output_folder(run: Path, source: Path, output: Path | None) -> Path:
    """Make the folder for a prediction's files: `output`, or else `predictions/<source's name>` in the run."""
    folder = output or run / "predictions" / source.resolve().name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {error.strerror}. Name another with -o.") from None
    return folder
