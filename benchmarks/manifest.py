"""Indexing a large manifest, and reaching the first step once it is indexed."""

import os
import tempfile
import time
from pathlib import Path

import duckdb
import torch

import treadle

from harness import Figures, main, measure, peak_megabytes, table


def one(path: str) -> Figures:
    before, began = peak_megabytes(), time.perf_counter()
    first = []

    class Fit(treadle.Task):
        def __init__(self) -> None:
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def forward(self, batch: torch.Tensor) -> torch.Tensor:
            first.extend([time.perf_counter()] * self.training)
            return (self.weight * batch.float()).mean()

    manifest = treadle.Manifest(path, lambda row: row["frames"], length="frames")
    treadle.fit(Fit(), manifest, batch_size=64, batch_length=20_000, steps=1000)
    return {"seconds to the first step": first[0] - began, "peak MB beyond torch's": peak_megabytes() - before}


def compare() -> None:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TREADLE_CACHE"] = folder
        for rows in (1_000_000, 10_000_000):
            path = Path(folder, f"{rows}.jsonl")
            query = "SELECT 'utt' || i AS key, 'audio/' || md5(i::TEXT) AS source, 100 + i % 900 AS frames"
            duckdb.execute(f"COPY ({query} FROM range({rows}) t(i)) TO ? (FORMAT json)", [str(path)])
            for state in ("first use", "indexed"):
                results[f"{rows:,} rows, {state}"] = measure(__file__, path)
    table("A JSONL manifest, with batches by length, over 1,000 steps", results)


if __name__ == "__main__":
    main(one, compare)
