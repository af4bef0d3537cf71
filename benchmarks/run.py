"""Run all benchmarks, or those named: `python benchmarks/run.py mlp saving`. ROUNDS=1 gives a quick look."""

import subprocess
import sys
from pathlib import Path

for name in sys.argv[1:] or ["mlp", "overhead", "saving", "ranks", "manifest", "averages", "report"]:
    subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")], check=True)
