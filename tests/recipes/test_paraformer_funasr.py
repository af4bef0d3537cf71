"""Against FunASR: live if TREADLE_FUNASR names a Python that has it, and always against what it once wrote."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
import yaml

import treadle
from treadle.media.audio import read_audio
from treadle.recipes.paraformer.bundle import Bundle
from treadle.recipes.paraformer.data import collate
from treadle.recipes.paraformer.frontend import filter_banks
from treadle.recipes.paraformer.funasr import read_folder
from treadle.recipes.paraformer.generated import generated_corpus

from kit import TESTS, assert_same, cli

WRITTEN = Path(__file__).with_name("funasr-1.4.16")
"""A tiny model with FunASR's weights, and `expected.safetensors`, from `funasr_oracle.py ... fresh`."""
CLIPS = WRITTEN / "clips.jsonl"
live = pytest.mark.skipif(not os.environ.get("TREADLE_FUNASR"), reason="TREADLE_FUNASR is not set")


def oracle(*arguments):
    script = Path(__file__).with_name("funasr_oracle.py")
    subprocess.run([os.environ["TREADLE_FUNASR"], script, *map(str, arguments)], check=True)


def assert_agrees(bundle, weights, manifest, expected):
    """Ours in one padded batch, against FunASR's one at a time. Returns FunASR's transcripts."""
    task, frontend = bundle.task().eval(), bundle.frontend()
    task.load_state_dict(weights)
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    banks = (
        next(filter_banks([read_audio(manifest.parent / r["source"])], replace(bundle.shape, dither=0))) for r in rows
    )
    ids = (np.array(bundle.vocabulary.encode(row["target"]), np.int64) for row in rows)
    examples = [(frontend(each), own, np.zeros(0, np.uint8)) for each, own in zip(banks, ids, strict=True)]
    with safetensors.safe_open(expected, "pt") as file, torch.no_grad():
        logits, lengths = task.recognise(*task.encode(*collate(examples)[:2]))
        for row, example, own, length in zip(rows, examples, logits, lengths, strict=True):
            theirs = {n.split("/")[1]: file.get_tensor(n) for n in list(file.keys()) if n.startswith(row["key"] + "/")}
            torch.testing.assert_close(torch.from_numpy(example[0]), theirs["features"], rtol=0, atol=2e-3)
            torch.testing.assert_close(own[:length].log_softmax(1), theirs.get("logits", own[:0]), rtol=1e-3, atol=2e-3)
            if row["target"]:  # FunASR makes <unk> of an empty transcript.
                assert example[1].tolist() == theirs["ids"].tolist()
            if row["target"] and "loss" in theirs:
                loss = sum(value for name, value in task(collate([example])).items() if name.startswith("loss"))
                torch.testing.assert_close(loss, theirs["loss"], rtol=1e-3, atol=1e-4)
        assert any(name.endswith("/loss") for name in list(file.keys()))
        return json.loads(file.metadata()["texts"])


def test_funasrs_weights_give_its_features_logits_and_loss():
    assert_agrees(
        read_folder(WRITTEN), treadle.read_weights(WRITTEN / "model.pt"), CLIPS, WRITTEN / "expected.safetensors"
    )


@live
def test_the_same_with_todays_funasr():
    folder = shutil.copytree(WRITTEN, Path("model").absolute())
    oracle(folder, CLIPS, "out", "fresh")
    assert_agrees(read_folder(folder), treadle.read_weights(folder / "model.pt"), CLIPS, "out")


@live
def test_funasr_transcribes_with_our_export():
    assert treadle.train("paraformer", ["run_dir=run"]).metrics["val/wer"] < 0.1
    cli("export", "run", "--format", "funasr", "-o", "out")
    run, manifest = treadle.Run("run"), Path("some.jsonl").absolute()
    rows = [json.loads(line) for line in (generated_corpus() / "val.jsonl").read_text().splitlines()[:30]]
    manifest.write_text("\n".join(json.dumps(r | {"source": str(generated_corpus() / r["source"])}) for r in rows))
    oracle(Path("out").absolute(), manifest, "theirs")
    assert assert_agrees(Bundle.of(run.assets), run.weights(), manifest, "theirs") == run.predict(manifest)


def fine_tune(folder, *more):
    data = [f"data.train={CLIPS}", f"data.val={CLIPS}", "batch_size=2", "steps=2"]
    return treadle.train("paraformer", [f"model.funasr={folder}", *data, *more])


def test_a_folder_imports_for_fine_tuning_and_exports_again():
    fine_tune(WRITTEN, "run_dir=run", "freeze=encoder")
    run, before = treadle.Run("run"), treadle.read_weights(WRITTEN / "model.pt")
    for _ in range(2):
        run.export_as("funasr", "out")
    after = treadle.read_weights("out/model.pt")
    assert_same(after, run.weights())
    assert all(torch.equal(before[name], after[name]) for name in before if name.startswith("encoder."))
    assert not torch.equal(before["decoder.output_layer.weight"], after["decoder.output_layer.weight"])
    assert read_folder(Path("out")) == read_folder(WRITTEN)
    with pytest.raises(treadle.InputError, match="no earlier export"):
        run.export_as("funasr", shutil.copytree(WRITTEN, "theirs"))


def test_the_guides_commands_run():
    shutil.copytree(WRITTEN, "pretrained")
    for name in ("train.jsonl", "val.jsonl"):
        Path(name).write_text(CLIPS.read_text().replace('"source": "', '"source": "pretrained/'))
    commands = re.search(r"```sh\n(.*?)```", (TESTS.parent / "docs/from-funasr.md").read_text(), re.DOTALL)[1]
    for command in commands.replace("\\\n", "").splitlines():
        cli(*command.split()[1:])
    assert_same(treadle.read_weights("tuned"), treadle.Run("runs/tuned").weights())


def test_another_vocabulary_renews_only_the_token_layers():
    fine_tune(WRITTEN, "run_dir=run", "data.tokens=characters", "optimizer.lr=0")
    before, after = treadle.read_weights(WRITTEN / "model.pt"), treadle.load_weights("run")
    changed = {name.rsplit(".", 1)[0] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"decoder.embed.0", "decoder.output_layer", "ctc.ctc_lo"}


def test_a_model_that_is_not_ours_is_refused():
    with pytest.raises(treadle.InputError, match=r"model\.width is 64, but 16"):
        fine_tune(WRITTEN, "model.width=64")
    config = shutil.copytree(WRITTEN, Path("model")) / "config.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"encoder": "ConformerEncoder"}))
    with pytest.raises(treadle.InputError, match="encoder: ConformerEncoder"):
        fine_tune("model")
