"""Fine-tune a Hugging Face causal language model, and write a folder that `from_pretrained` opens.

    pip install transformers
    python examples/finetune_lm.py plays.txt

An example is a paragraph of a text file, or the "text" of a line of a .jsonl file. Run the command again to
continue an interrupted run.
"""

import argparse
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.activations import NewGELUActivation

import treadle
from treadle.media.text import read_text


class LanguageModel(treadle.Task):
    def __init__(self, model):
        super().__init__()
        self.model = model
        for name in [name for name, module in model.named_modules() if type(module) is NewGELUActivation]:
            model.set_submodule(name, torch.nn.GELU("tanh"))  # The same function, as one operation instead of eight.

    def forward(self, batch):
        """Both are (batch, longest). Padding comes last, where a causal model needs no mask for it."""
        tokens, targets = batch
        real = targets != -100
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, hidden: hidden[0][real][None]):  # No logits for padding.
            logits = self.model(input_ids=tokens, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), targets[real])

    def counts(self, batch):
        return {"loss": (batch[1] != -100).sum()}


def pad(examples):
    return pad_sequence([e[:-1] for e in examples], True), pad_sequence([e[1:] for e in examples], True, -100)


def read_examples(path, tokenizer, longest):
    """Token ids, ending in the end-of-text token. A text over `longest` becomes several examples."""
    if path.suffix.lower() == ".jsonl":
        texts = [row.get("text") for row in treadle.Manifest(path)]
    else:
        texts = re.split(r"\n\s*\n", read_text(path).strip())
    if bad := [number for number, text in enumerate(texts, 1) if not isinstance(text, str)]:
        raise treadle.InputError(f'{path}, row {bad[0]}, has no "text". Give each row one, as a string.')
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    encoded = (torch.tensor(ids + end) for ids in tokenizer(texts, verbose=False)["input_ids"])
    return [ids[start : start + longest + 1] for ids in encoded for start in range(0, len(ids) - 1, longest)]


def finetune(text, base, run_dir, longest=512, **settings):
    tokenizer, model = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    longest = min(longest, getattr(model.config, "max_position_embeddings", longest))
    examples = read_examples(Path(text), tokenizer, longest)
    if len(examples) < 2:
        raise treadle.InputError(f"{text} gives {len(examples)} examples, and two are needed. Give more text.")
    held_out = min(max(1, len(examples) // 20), 256)
    train, val = examples[:-held_out], examples[-held_out:]
    settings = {"batch_size": 16, "optimizer": {"lr": 5e-5, "weight_decay": 0}, "clip_norm": 1.0} | settings
    lengths = [len(example) - 1 for example in train]
    result = treadle.fit(LanguageModel(model), train, val, collate=pad, lengths=lengths, run_dir=run_dir, **settings)
    if result.finished:  # The model holds the final weights, also when an earlier command trained them.
        model.save_pretrained(Path(run_dir, "model"))
        tokenizer.save_pretrained(Path(run_dir, "model"))
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--base", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--run-dir", default="runs/lm")
    parser.add_argument("--steps", type=int, help="by default, one epoch")
    try:
        print(finetune(**vars(parser.parse_args())).metrics)
    except treadle.TreadleError as error:
        parser.exit(error.status, f"{error}\n")
