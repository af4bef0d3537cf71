"""Fine-tune a language model on a text file with LoRA, and export the adapter and the merged model.

    pip install peft transformers
    python examples/lora.py book.txt

Run the command again to continue an interrupted run.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import treadle

BLOCK = 128


class LanguageModel(treadle.Task):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        """`tokens` is (batch, BLOCK). Blocks are equally long, so the loss needs no `counts`."""
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss


def finetune(text, base, run_dir, steps, **overrides):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokens = torch.tensor(tokenizer(Path(text).read_text(encoding="utf-8"), verbose=False)["input_ids"])
    if len(tokens) < 2 * BLOCK:
        raise SystemExit(f"{text} has {len(tokens)} tokens. Give a text of at least {2 * BLOCK}.")
    blocks = tokens.unfold(0, BLOCK, BLOCK)
    held_out = min(max(1, len(blocks) // 20), 64)

    torch.manual_seed(0)  # For the adapters.
    # peft turns off the base model's gradients, so only the adapters get optimizer state.
    lora = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.05, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), lora)
    result = treadle.fit(
        LanguageModel(model),
        list(blocks[:-held_out]),
        list(blocks[-held_out:]),
        run_dir=run_dir,
        steps=steps,
        batch_size=8,
        optimizer={"name": "adamw", "lr": 1e-3},
        clip_norm=1.0,
        **overrides,
    )
    if result.finished:  # The model holds the final weights, also when an earlier command trained them.
        model.save_pretrained(Path(run_dir) / "adapter")
        model.merge_and_unload().save_pretrained(Path(run_dir) / "merged")
        tokenizer.save_pretrained(Path(run_dir) / "merged")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--base", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--run-dir", default="runs/lora")
    parser.add_argument("--steps", type=int, default=200)
    print(finetune(**vars(parser.parse_args())).metrics)
