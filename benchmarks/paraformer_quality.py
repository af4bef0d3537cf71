"""Test error and the whole command's time, from an empty cache: `paraformer_quality.py [generated] [an4] [fsdd]`.

The final weights are chosen on utterances held out of the training set. The test set is read once, afterwards.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from corpora import speech_corpus
from harness import main, measure, table

OVERRIDES = {"generated": [], "an4": [], "fsdd": ["batch_size=32", "steps=2200"]}


def one(name: str) -> dict[str, float]:
    import treadle

    folder = None if name == "generated" else speech_corpus(name)
    os.environ["TREADLE_CACHE"] = str(Path("cache").absolute())
    job = ["paraformer/small", f"data.train={folder / 'train.jsonl'}"] if folder else ["paraformer"]
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "treadle", "train", *job, *OVERRIDES[name], "run_dir=run"], check=True)
    seconds, run = time.perf_counter() - began, treadle.Run("run")
    metrics = run.evaluate([f"data.val={folder / 'test.jsonl'}"]) if folder else run.metrics
    times = {"seconds": seconds, "CPU seconds": sum(os.times()[2:4])}
    return {**times, "word error": metrics["val/wer"], "character error": metrics["val/cer"]}


def compare() -> None:
    table("paraformer", {name: measure(__file__, name) for name in sys.argv[1:] or OVERRIDES})


if __name__ == "__main__":
    main(one, compare)
