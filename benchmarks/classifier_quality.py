"""The classifier recipe's scores with its defaults, and the wall time of each whole command.

    python benchmarks/classifier_quality.py DATA [--only wine fashion small large]

DATA holds wine_quality/winequality-white.csv, penguins/penguins.csv and Fashion-MNIST's four IDX files in
fashion_mnist/. The large table is generated.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import duckdb

LARGE_ROWS = 3_000_000


def treadle(*arguments: object) -> float:
    """Run one command and return its seconds."""
    start = time.perf_counter()
    command = [sys.executable, "-c", "from treadle.cli import main; main()", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def train(run: Path, seed: int, **data: object) -> dict[str, float]:
    """The final validation metrics of a new run, and its `seconds`."""
    overrides = [f"data.{key}={value}" for key, value in data.items()]
    scores = {"seconds": treadle("train", "classifier", f"run_dir={run}", f"seed={seed}", *overrides)}
    for line in (run / "metrics.jsonl").read_text().splitlines():
        scores |= {key[4:]: value for key, value in json.loads(line).items() if key.startswith("val/")}
    return scores


def report(name: str, metric: str, runs: list[dict[str, float]], goal: str = "") -> None:
    score, constant, seconds = (mean(run[key] for run in runs) for key in (metric, f"constant_{metric}", "seconds"))
    print(f"{name}: {metric} {score:.4f} (constant {constant:.4f}), {seconds:.1f} s a run{goal}", flush=True)


def wine(data: Path, scratch: Path, seed: int) -> None:
    table = {"train": data / "wine_quality/winequality-white.csv", "target": "quality"}
    for task, metric, goal in (("classification", "accuracy", ">= 0.54"), ("regression", "rmse", "<= 0.72")):
        runs = [train(scratch / f"{task}{fold}", seed, task=task, fold=fold, **table) for fold in range(5)]
        report("White wine, 5 grouped folds", metric, runs, f"; goal {goal}")


def fashion(data: Path, scratch: Path, seed: int) -> None:
    images, test = (data / f"fashion_mnist/{part}-images-idx3-ubyte.gz" for part in ("train", "t10k"))
    run = train(scratch / "fashion", seed, train=images, val=test)
    report("Fashion-MNIST, official test set", "accuracy", [run], "; goal >= 0.90 in 60 s")


def small(data: Path, scratch: Path, seed: int) -> None:
    table = {"train": data / "penguins/penguins.csv", "target": "species"}
    runs = [train(scratch / f"penguins{fold}", seed, fold=fold, **table) for fold in range(5)]
    report("Penguins, 5 folds", "accuracy", runs)


def large(data: Path, scratch: Path, seed: int) -> None:
    """Ten numbers, one with gaps, two text columns and a row number. The label depends on five of them."""
    table = scratch / "large.csv"
    numbers = ", ".join(f"hash(i || 'x{k}') % 40001 / 10000 - 2 AS x{k}" for k in range(11))
    duckdb.sql(
        f"""SELECT i AS id, round(COLUMNS('^x[0-8]$'), 4), if(i % 50 = 0, 'NA', round(x9, 4)::VARCHAR) AS x9,
            'c' || c AS city, 's' || s AS shop,
            (x0 * x1 + sin(2 * x2) + c % 3 / 2 + s % 2 / 2 + x10 / 10 > 0.75)::INT AS label
        FROM (SELECT i, {numbers}, hash(i || 'c') % 30 AS c, hash(i || 's') % 5000 AS s
            FROM range({LARGE_ROWS}) AS rows(i))"""
    ).write_csv(str(table))
    report(f"{LARGE_ROWS:,} generated rows", "accuracy", [train(scratch / "large", seed, train=table, target="label")])
    print(f"Predicting them: {treadle('predict', scratch / 'large', table, '-o', scratch / 'out.csv'):.1f} s")


def main() -> None:
    cases = {case.__name__: case for case in (wine, fashion, small, large)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.only:
            cases[name](arguments.data, Path(scratch), arguments.seed)


if __name__ == "__main__":
    main()
