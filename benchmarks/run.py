"""Run the speed benchmarks, or those named: `python benchmarks/run.py mlp saving`. ROUNDS=1 gives a quick look."""

import os
import subprocess
import sys
from pathlib import Path

ALL = ["wide", "everyday", "mlp", "recut", "overhead", "saving", "ranks", "manifest", "averages", "report"]
ALL += ["ipad_speed", "sylber_speed", "famos_speed"]
NEEDS = {"language_model": ["TREADLE_DATA"], "paraformer_speed": ["TREADLE_DATA", "TREADLE_FUNASR"]}

for name in sys.argv[1:] or [*ALL, *NEEDS]:
    if unset := [variable for variable in NEEDS.get(name, []) if not os.environ.get(variable)]:
        print(f"\nLeaving out {name}, which needs {' and '.join(unset)}.")
    else:
        subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
