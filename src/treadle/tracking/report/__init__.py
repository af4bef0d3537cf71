"""One self-contained HTML page about one or several runs."""

import base64
import hashlib
import json
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template

from treadle.errors import InputError
from treadle.tracking.report.curves import thinned
from treadle.tracking.report.runs import read_run, run_folders

POINTS = 120_000
"""The most points on a page, which keeps it near 3 MB."""
MARKS = 4_000


def write_report(runs: Sequence[Path], output: Path) -> None:
    """Write the page for these run folders, which may still be training, or folders of runs."""
    folders = run_folders([Path(run) for run in runs])
    above = Path(os.path.commonpath([folder.parent for folder in folders]))
    data = [read_run(folder, max(20, MARKS // len(folders))) for folder in folders]
    share = POINTS // max(1, sum(len(run["curves"]) for run in data))
    for run, folder in zip(data, folders, strict=True):
        run["name"] = folder.relative_to(above).as_posix()
        run["curves"] = {name: thinned(curve, share) for name, curve in run["curves"].items()}

    page, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    text = Template(page).substitute(
        style=style,
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Users' text reaches the page only here, where it cannot close the element.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )
    output = Path(output).expanduser()
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(text.encode())
    except OSError as error:
        raise InputError(f"Cannot write {output}: {error.strerror}. Choose another file.") from None
