"""The time and size of a report of one long run. The goal for 1 million rows: under 5 s and 5 MB.

python benchmarks/report.py [--rows 1000000]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

PROGRAM = "import sys; from treadle.tracking.report import write_report; write_report(sys.argv[1:2], sys.argv[2])"


def write_run(folder: Path, rows: int) -> None:
    """A run that logs six values at every step, validates every 1,000 and notes its progress every 100."""
    noise = random.Random(0).random
    with (folder / "metrics.jsonl").open("w") as metrics, (folder / "timeline.jsonl").open("w") as timeline:
        print(json.dumps({"step": 0, "time": 0, "event": "start"}), file=timeline)
        for step in range(1, rows + 1):
            loss = step**-0.2 * (1 + noise())
            row = {"step": step, "epoch": step / 7000, "lr": 1e-3 * (1 - step / rows), "grad_norm": noise()}
            row |= {"train/loss": loss, "train/accuracy": 1 - loss / 2}
            print(json.dumps(row if step % 1000 else {**row, "val/loss": loss}), file=metrics)
            if step % 100 == 0:
                row = {"step": step, "time": step / 10, "event": "progress", "examples_per_second": noise()}
                print(json.dumps({**row, "seconds": {"data": 1, "compute": 9}}), file=timeline)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        write_run(Path(scratch), rows)
        page, times = Path(scratch) / "report.html", []
        for _ in range(3):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", PROGRAM, scratch, page], check=True)
            times.append(time.perf_counter() - start)
        print(f"{rows:,} rows: {median(times):.2f} s (median of 3), {page.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
