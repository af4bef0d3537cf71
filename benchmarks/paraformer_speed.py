"""One epoch of AN4 with one model and the same batches, in Treadle and in FunASR's own trainer.

Needs TREADLE_DATA, and a Python that has `funasr` as TREADLE_FUNASR. Only the steps are timed. FunASR's
trainer augments by SpecAug alone, so Treadle runs both with that and with all of its default augmentation.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from harness import interleaved, main, measure, phase_seconds, table

BATCH, STEPS = 16, 59
SPECAUG = {"apply_time_warp": False, "freq_mask_width_range": [0, 8], "num_freq_mask": 1, "lfr_rate": 6}
SPECAUG |= {"time_mask_width_range": [0, 3], "num_time_mask": 1}


def train_funasr(workers: str, threads: str) -> None:
    from funasr.bin import train
    from funasr.download.download_model_from_hub import download_model

    epoch = train.Trainer.train_epoch

    def timed(*arguments: object, **keywords: object) -> None:
        began = time.perf_counter()
        epoch(*arguments, **keywords)
        Path("seconds").write_text(str(time.perf_counter() - began))
        sys.exit()

    train.Trainer.train_epoch = timed
    data = {"index_ds": "IndexDSJsonl", "batch_sampler": "BatchSampler", "batch_type": "example", "shuffle": False}
    settings = {
        **{"model": str(Path("model").absolute()), "device": "cpu", "ncpu": int(threads), "disable_update": True},
        **{"specaug": "SpecAugLFR", "specaug_conf": SPECAUG, "optim": "adamw", "optim_conf": {"lr": 1e-3}},
        **{"scheduler_conf": {"warmup_steps": 10}, "train_conf": {"max_epoch": 1}, "output_dir": "funasr"},
        **{"train_data_set_list": "ordered.jsonl", "valid_data_set_list": "ordered.jsonl", "dataset": "AudioDataset"},
        "dataset_conf": data | {"batch_size": BATCH, "num_workers": int(workers), "sort_size": 0},
    }
    train.main(**download_model(is_training=True, **settings))


def one(name: str) -> dict[str, float]:
    import treadle

    from corpora import speech_corpus
    from peers import treadles_batches

    folder = speech_corpus("an4")
    rows = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
    rows = [rows[index] for ids in treadles_batches(len(rows), BATCH, STEPS) for index in ids]
    audio = sum(row["duration"] for row in rows)
    settings = [f"data.train={folder}/train.jsonl", f"data.val={folder}/test.jsonl", "optimizer.name=adamw"]
    if "SpecAug" in name:
        settings += [f"data.augment.{kind}=0" for kind in ("speed", "tempo", "colour")]
    ours = name.startswith("Treadle")
    steps = STEPS if ours else 1
    treadle.train("paraformer", [*settings, f"batch_size={BATCH}", f"steps={steps}", "run_dir=run"])
    if ours:
        waiting, computing = map(phase_seconds(Path("run")).get, ("data", "compute"))
        seconds, extra = waiting + computing, {"share waiting for data": waiting / (waiting + computing)}
    else:
        treadle.Run("run").export_as("funasr", "model")
        for row in rows:
            row |= {"source": str(folder / row["source"]), "source_len": int(100 * row["duration"]), "target_len": 9}
        Path("ordered.jsonl").write_text("\n".join(map(json.dumps, rows)))
        workers, threads = (word for word in name.split() if word.isdigit())
        subprocess.run([os.environ["TREADLE_FUNASR"], __file__, "--funasr", workers, threads], check=True)
        seconds, extra = float(Path("seconds").read_text()), {}
    return {"seconds": seconds, "audio seconds per second": audio / seconds, **extra}


def compare() -> None:
    peers = [f"FunASR, {workers} workers, {threads} threads" for workers, threads in ((0, 2), (1, 1), (2, 1), (3, 1))]
    names = ["Treadle", "Treadle, SpecAug alone", *peers]
    table("An epoch of AN4", interleaved(names, 3, lambda name: measure(__file__, name)), "seconds")


if __name__ == "__main__":
    train_funasr(*sys.argv[2:]) if sys.argv[1:2] == ["--funasr"] else main(one, compare)
