"""`examples/finetune_lm.py` against transformers' Trainer: distilgpt2 on Shakespeare's speeches.

Needs TREADLE_DATA. The time is that of `fit` or `train`, with one checkpoint at the end.
"""

import os
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import torch

from harness import interleaved, main, measure, peak_megabytes, table
from peers import BF16, DEVICE, preload, treadles_batches

BASE, BATCH, RATE = "distilbert/distilgpt2", 16, 5e-5
EXAMPLE = Path(__file__).parents[1] / "examples/finetune_lm.py"
TITLES = {
    "random": "12 random batches of speeches",
    "grouped": "Every fourth of 50 batches grouped by length; Treadle takes the same speeches in random batches",
    "even": "6 batches of 48-token blocks",
}


def chosen(speeches: list[torch.Tensor], kind: str) -> list[torch.Tensor]:
    """The training examples. For `grouped`, in the order of the Trainer's batches."""
    if kind == "even":
        return list(torch.cat(speeches).split(48)[: 6 * BATCH])
    if kind == "random":
        return [speeches[index] for index in np.random.default_rng(0).permutation(len(speeches))[: 12 * BATCH]]
    from transformers.trainer_pt_utils import get_length_grouped_indices

    order = get_length_grouped_indices(list(map(len, speeches)), BATCH, generator=torch.Generator().manual_seed(0))
    return [speeches[index] for index in np.reshape(order[50 * BATCH : 100 * BATCH], (50, BATCH))[1::4].flatten()]


def with_trainer(model: torch.nn.Module, data: list[torch.Tensor], bf16: bool) -> None:
    from torch.nn.utils.rnn import pad_sequence
    from transformers import Trainer, TrainingArguments

    def collate(examples: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        labels = pad_sequence(examples, True, -100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels != -100, "labels": labels}

    same_work = {"lr_scheduler_type": "constant", "train_sampling_strategy": "sequential", "num_train_epochs": 1}
    hardware = {"bf16": bf16, "use_cpu": DEVICE == "cpu", "per_device_train_batch_size": BATCH}
    arguments = TrainingArguments("out", learning_rate=RATE, remove_unused_columns=False, **same_work, **hardware)
    Trainer(model, arguments, collate, data).train()


def one(name: str, kind: str) -> dict[str, float]:
    import treadle

    example = runpy.run_path(str(EXAMPLE))
    preload(name)
    text = Path(os.environ["TREADLE_DATA"], "tinyshakespeare/input.txt")
    speeches = example["read_examples"](text, example["AutoTokenizer"].from_pretrained(BASE), 512)
    data, model = chosen(speeches[:-48], kind), example["AutoModelForCausalLM"].from_pretrained(BASE)
    if name != "Treadle":
        from transformers import Trainer  # noqa: F401 - before the clock starts

        if kind != "grouped":
            data = [data[index] for ids in treadles_batches(len(data), BATCH, len(data) // BATCH) for index in ids]
    began = time.perf_counter()
    if name == "Treadle":
        settings = {"batch_size": BATCH, "optimizer": {"lr": RATE, "weight_decay": 0}, "clip_norm": 1.0}
        task = example["LanguageModel"](model)
        treadle.fit(task, data, collate=example["pad"], lengths=[len(each) - 1 for each in data], **settings)
    else:
        with_trainer(model, data, "bf16" in name)
    seconds = time.perf_counter() - began
    with torch.no_grad():
        held_out = [part.to(DEVICE) for part in example["pad"]([speech[:40] for speech in speeches[-48:]])]
        loss = float(example["LanguageModel"](model).eval()(held_out))
    return {"seconds": seconds, "tokens": sum(map(len, data)), "held-out loss": loss, "peak MB": peak_megabytes()}


def compare() -> None:
    names = ["Treadle", "Trainer", *["Trainer, bf16"] * BF16]
    for kind in sys.argv[1:] or TITLES:
        table(TITLES[kind], interleaved(names, 1, lambda name, kind=kind: measure(__file__, name, kind)), "seconds")


if __name__ == "__main__":
    main(one, compare)
