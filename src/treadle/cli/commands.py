"""The commands. Each imports what it needs, so that help and bad settings never wait for torch."""

import gc
import importlib
import os
import time
from pathlib import Path
from typing import Annotated

import typer

import treadle
from treadle.errors import PAUSED

app = typer.Typer(
    help="Train a PyTorch model on whatever hardware is there. Run a command again to continue it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Recipe = Annotated[
    str, typer.Argument(metavar="RECIPE|FILE.yaml", help="A recipe, such as classifier, or a YAML file.")
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or one of its checkpoints.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="The file or folder to write.")]
Weights = Annotated[str, typer.Option(help="final, last, best, average, ema, or a moving average's name.")]


def _process_start() -> float:
    """On the monotonic clock. A lease also pays for the imports."""
    import psutil

    return time.monotonic() - max(0.0, time.time() - psutil.Process().create_time())


def _load(module: str) -> None:
    """Torch's objects live to the end, so the collector need not walk them: that is a sixth of a short command."""
    gc.disable()
    try:
        importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _open(run: Path) -> "treadle.Run":
    _load("treadle.run")
    return treadle.Run(run)


def _say(text: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text)


@app.command()
def train(
    recipe: Recipe,
    overrides: Overrides = None,
    multirun: Annotated[bool, typer.Option("--multirun", "-m", help="Sweep over values with commas.")] = False,
) -> None:
    """Train, or continue training. Exit status: 0 finished, 75 paused, 2 bad input."""
    from treadle.api import train_composed
    from treadle.config.compose import compose, locate

    path, began = locate(recipe), _process_start()
    try:
        if multirun:
            from treadle.tools.sweep import run_sweep

            outcome = run_sweep(path, overrides or [], began)
            _say(outcome)
            raise typer.Exit(outcome.status)
        settings = compose(path, overrides or [])
        _load("treadle.runner.session")
        finished = train_composed(settings, path, began).finished
    except KeyboardInterrupt:
        finished = False
    raise typer.Exit(0 if finished else PAUSED)


@app.command("eval")
def evaluate(run: RunPath, overrides: Overrides = None, weights: Weights = "final") -> None:
    """Print a run's validation metrics, on its own data or on others."""
    for name, value in _open(run).evaluate(overrides or [], weights).items():
        _say(f"{name} {value:.6g}")


@app.command()
def predict(
    run: RunPath,
    source: Annotated[Path, typer.Argument(metavar="INPUT")],
    overrides: Overrides = None,
    output: Output = None,
) -> None:
    """Apply a run's model to new data."""
    _open(run).predict(source, output, overrides or [])


@app.command()
def export(
    run: RunPath,
    output: Output = None,
    weights: Weights = "final",
    module: Annotated[str, typer.Option(help="Only this submodule, such as model, under its own names.")] = "",
    format: Annotated[str, typer.Option(help="safetensors, or one of the recipe's, such as funasr.")] = "safetensors",
) -> None:
    """Write a run's weights as safetensors that plain PyTorch loads, or in another tool's format."""
    opened = _open(run)
    if format == "safetensors":
        opened.export(output := output or opened.path / f"{weights}.safetensors", weights, module)
    elif module:
        raise treadle.InputError("--module goes with safetensors only. Leave it out.")
    else:
        opened.export_as(format, output := output or opened.path / format, weights)
    _say(f"Wrote the {weights} weights to {output}.")


@app.command()
def report(runs: Annotated[list[Path], typer.Argument(metavar="RUN...")], output: Output = None) -> None:
    """Write one HTML page with the curves, settings and timing of runs."""
    from treadle.tracking.report import write_report

    output = output or (runs[0] if len(runs) == 1 else Path()) / "report.html"
    write_report(runs, output)
    _say(f"Wrote {output}.")


@app.command()
def verify(recipe: Recipe, overrides: Overrides = None) -> None:
    """Check, in a scratch folder, that a job resumes exactly, cuts exactly and learns everywhere."""
    findings = treadle.verify(recipe, overrides or [])
    _say(findings)
    raise typer.Exit(0 if findings.ok else 1)


@app.command("lr-range")
def lr_range(recipe: Recipe, overrides: Overrides = None, output: Output = None) -> None:
    """Raise the learning rate step by step, plot the loss, and suggest a rate."""
    _say(treadle.lr_range(recipe, overrides or [], plot=output or Path("lr-range.svg")))


@app.command()
def devices() -> None:
    """List the devices, and the plan that auto would choose on each."""
    from treadle.tools.devices import describe_devices

    _say(describe_devices())
