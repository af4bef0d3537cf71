import subprocess
import sys

import pytest
from torch import nn

import treadle
from treadle.recipes.classifier import build
from treadle.recipes.classifier.settings import ClassifierSettings


def test_the_default_job_is_the_documented_one():
    job = build(ClassifierSettings(), None)
    layers = list(job.task.model)
    hidden = [nn.Linear, nn.BatchNorm1d, nn.ReLU]
    assert [type(layer) for layer in layers] == [*hidden, nn.Dropout, *hidden, nn.Linear]
    shapes = [layer.weight.shape for layer in layers if isinstance(layer, nn.Linear)]
    assert (shapes, layers[3].p, len(job.train)) == ([(512, 256), (512, 512), (10, 512)], 0.2, 50_000)
    optimizer = {"name": "adamw", "lr": 1e-3, "weight_decay": 1e-4}
    assert job.defaults == {"batch_size": 256, "epochs": 5, "optimizer": optimizer}


def test_the_generated_labels_can_be_learned():
    metrics = treadle.train("classifier", ["steps=100", "run_dir=run"]).metrics
    assert metrics["val/accuracy"] > 0.5
    assert metrics["val/constant_accuracy"] == pytest.approx(0.1, abs=0.02)


def test_a_target_without_data_is_refused():
    with pytest.raises(treadle.InputError, match=r"data\.train=FILE"):
        treadle.train("classifier", ["data.target=quality"])


def test_the_settings_do_not_import_torch():
    code = "import sys, treadle.recipes.classifier; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
