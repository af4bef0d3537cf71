"""The sylber recipe's default preset on generated audio and on CMU ARCTIC, with its controls.

    OMP_NUM_THREADS=1 python benchmarks/sylber_quality.py DATA [--only generated first stages untrained shuffled]

DATA holds arctic_slt/wav.tar.gz and arctic_slt/utterances.jsonl. Utterances 1 to 443 train, without labels;
444 to 493 choose the offset of the true boundaries; 494 to 593 are scored.
"""

import argparse
import contextlib
import json
import os
import resource
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from statistics import mean

import numpy as np

import treadle
from treadle.recipes.sylber.corpus import read_corpus
from treadle.recipes.sylber.frames import FRAME_RATE
from treadle.recipes.sylber.metrics import boundary_scores
from treadle.recipes.sylber.references import References

SPLIT = {"train": range(1, 444), "val": range(444, 494), "test": range(494, 594)}
COLUMNS = ("precision", "recall", "f1", "r_value", "segments_per_second", "syllable_purity", "cluster_purity")
ARCTIC = ["data.train=train.txt", "data.val=val.txt", "data.audio=wav", "data.syllables=syllables.jsonl"]

Scores = dict[str, float]


def train(run: str, *overrides: str) -> float:
    """The CPU seconds of the whole command."""

    def used() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = used()
    subprocess.run(
        [sys.executable, "-m", "treadle", "train", "sylber", f"run_dir={run}", "quiet=true", *overrides], check=True
    )
    return used() - before


def evaluate(run: Path | str, *overrides: str) -> Scores:
    return {name.removeprefix("val/"): value for name, value in treadle.Run(run).evaluate(overrides).items()}


def tested(run: Path | str) -> Scores:
    return evaluate(run, "data.val=test.txt", f"data.offset={evaluate(run)['offset']}")


def report(name: str, *runs: Scores, seconds: float | None = None) -> None:
    cells = [f"{mean(run[key] for run in runs):.3f}" if key in runs[0] else "" for key in COLUMNS]
    print(f"| {name} | {' | '.join(cells)} | {f'{seconds:.0f}' if seconds else ''} |", flush=True)


def end_of_stage_1(run: str) -> Path:
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return Path(run, "checkpoints", f"step-{max(row['step'] for row in rows if row.get('stage') == 0):08}")


def generated(seeds: list[int]) -> None:
    seconds = train("generated", f"seed={seeds[0]}")
    report("Generated audio", evaluate("generated"), seconds=seconds)


def first(_: list[int]) -> None:
    scores, references = {"offset": None}, References(Path("syllables.jsonl"))
    for part in ("val", "test"):
        corpus = read_corpus(Path(f"{part}.txt"), Path("wav"), segments=True)
        spans = [corpus.spans(index) / FRAME_RATE for index in range(len(corpus.tags))]
        scores = boundary_scores(spans, list(map(references.of, corpus.tags, corpus.frames)), scores["offset"])
    report("First segments", scores | {"segments_per_second": sum(map(len, spans)) * FRAME_RATE / corpus.frames.sum()})


def stages(seeds: list[int]) -> None:
    both = []
    for seed in seeds:
        seconds = train(run := f"seed{seed}", *ARCTIC, f"seed={seed}")
        both.append((tested(end_of_stage_1(run)), tested(run)))
        report(f"Stage 1, seed {seed}", both[-1][0])
        report(f"Stage 2, seed {seed}", both[-1][1], seconds=seconds)
    for stage, runs in enumerate(zip(*both, strict=True), 1):
        report(f"Stage {stage}, mean", *runs)


def untrained(seeds: list[int]) -> None:
    train("untrained", *ARCTIC, f"seed={seeds[0]}", "stages=[{steps: 1, optimizer.lr: 0}]")
    report("Untrained", tested("untrained"))


def shuffled(seeds: list[int]) -> None:
    """Each utterance's first segments and pauses in another order: as many and as long, in the wrong places."""
    corpus, rng = read_corpus(Path("wav"), segments=True), np.random.default_rng(0)
    Path("segments").mkdir(exist_ok=True)
    for index, tag in enumerate(corpus.tags):
        edges = corpus.spans(index).ravel()
        order = rng.permutation(len(edges) - 1)
        moved = edges[0] + np.cumsum([0, *np.diff(edges)[order]])
        np.save(f"segments/{tag}.npy", np.stack([moved[:-1], moved[1:]], 1)[order % 2 == 0])
    seconds = train("shuffled", *ARCTIC, f"seed={seeds[0]}", "data.segments=segments")
    report("Shuffled first segments, stage 2", tested("shuffled"), seconds=seconds)


def main() -> None:
    cases = {case.__name__: case for case in (generated, first, stages, untrained, shuffled)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--keep", type=Path, help="a folder for the runs, instead of a temporary one")
    arguments = parser.parse_args()
    data = arguments.data.absolute() / "arctic_slt"
    with contextlib.nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory() as scratch:
        Path(scratch).mkdir(parents=True, exist_ok=True)
        os.chdir(scratch)
        os.environ["TREADLE_CACHE"] = str(Path("cache").absolute())
        with tarfile.open(data / "wav.tar.gz") as archive:
            archive.extractall(filter="data")
        Path("syllables.jsonl").write_bytes((data / "utterances.jsonl").read_bytes())
        for part, numbers in SPLIT.items():
            Path(f"{part}.txt").write_text("".join(f"arctic_a{number:04}\n" for number in numbers))
        print(f"| | {' | '.join(COLUMNS)} | CPU seconds |\n{'|---' * (len(COLUMNS) + 2)}|")
        for name in arguments.only:
            cases[name](arguments.seeds)


if __name__ == "__main__":
    main()
