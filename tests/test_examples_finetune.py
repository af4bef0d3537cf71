import json
import runpy
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import treadle

EXAMPLES = Path(__file__).parents[1] / "examples"


def write_idx(folder, split, pixels, labels):
    for name, array in ((f"{split}-images-idx3-ubyte", pixels), (f"{split}-labels-idx1-ubyte", labels)):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (folder / name).write_bytes(header + array.byte().numpy().tobytes())


def test_resnet_keeps_its_stem_and_resumes_without_the_initial_file(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "finetune_resnet.py"))
    for split in ("train", "t10k"):
        write_idx(tmp_path, split, torch.randint(256, (8, 28, 28)), torch.arange(8))
    initial = example["ResNet18"](classes=1000).state_dict()
    initial["bn1.running_mean"] += 0.25
    save_file(initial, "imagenet.safetensors")
    settings = {"weights": "imagenet.safetensors", "batch_size": 4, "epochs": 1, "log_every": 1}

    assert not example["finetune"](tmp_path, observers=[lambda record: True], **settings).finished
    Path("imagenet.safetensors").unlink()
    assert example["finetune"](tmp_path, **settings).finished
    final = load_file("runs/resnet/model.safetensors")
    unchanged = {name for name, value in initial.items() if torch.equal(value, final[f"model.{name}"])}
    assert unchanged == {name for name in initial if name.startswith(("conv1.", "bn1."))}


def test_resnet_learns_fashion_mnist_from_the_hubs_weights(real_data, tmp_path):
    pytest.importorskip("huggingface_hub")
    example = runpy.run_path(str(EXAMPLES / "finetune_resnet.py"))
    for split, size in (("train", 640), ("t10k", 300)):
        pixels, labels = example["dataset"](real_data / "fashion_mnist", split)[:size]
        write_idx(tmp_path, split, pixels[:, 0], labels)
    assert example["finetune"](tmp_path, epochs=1, batch_size=32).metrics["val/accuracy"] > 0.55


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_resumes_exactly_and_exports_what_it_trained():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    finetune = runpy.run_path(str(EXAMPLES / "lora.py"))["finetune"]
    config = transformers.GPT2Config(vocab_size=384, n_positions=128, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained("base")
    transformers.ByT5Tokenizer().save_pretrained("base")
    Path("text.txt").write_text("".join(f"{n} squared is {n * n}. " for n in range(200)))

    whole = finetune("text.txt", "base", "whole", 6)
    paused = finetune("text.txt", "base", "parts", 6, log_every=3, observers=[lambda record: True])
    assert not paused.finished and not Path("parts/adapter").exists()
    assert finetune("text.txt", "base", "parts", 6).finished
    torch.testing.assert_close(treadle.load_weights("parts"), treadle.load_weights("whole"), rtol=0, atol=0)

    load = transformers.AutoModelForCausalLM.from_pretrained
    tokens = transformers.AutoTokenizer.from_pretrained("parts/merged")(Path("text.txt").read_text())
    block = torch.tensor(tokens["input_ids"]).unfold(0, 128, 128)[-1:]
    models = load("base"), peft.PeftModel.from_pretrained(load("base"), "parts/adapter"), load("parts/merged")
    before, adapted, merged = (model(input_ids=block, labels=block).loss.item() for model in models)
    assert adapted == pytest.approx(whole.metrics["val/loss"], abs=1e-5) == merged
    assert adapted < before - 1e-3


def test_a_language_model_gets_the_gradient_of_its_own_padded_loss():
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

    example = runpy.run_path(str(EXAMPLES / "finetune_lm.py"))
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.save_pretrained("base")
    config = GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=128, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    (model := GPT2LMHeadModel(config)).save_pretrained("base")
    texts = ["To be, or not. " * size for size in (1, 12, 2, 1, 3, 1, 1)]
    Path("a.txt").write_text("\r\n\r\n".join(texts).strip() + " \r\n\r\nHeld out.", "utf-8-sig", newline="")
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in [*texts, "Held out."]))
    settings = {"steps": 1, "batch_size": 7, "optimizer": {"name": "sgd", "lr": 1.0}, "clip_norm": None}

    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer([text + tokenizer.eos_token for text in texts], padding=True, return_tensors="pt")
    model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    for name in ("a.txt", "a.jsonl"):
        example["finetune"](name, "base", f"runs/{name}", **settings)
        assert "pass_cost" in Path("runs", name, "run.json").read_text()
        tuned = AutoModelForCausalLM.from_pretrained(f"runs/{name}/model")
        torch.testing.assert_close(tuned.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)
