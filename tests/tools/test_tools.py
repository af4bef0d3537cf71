import json
import time
import xml.etree.ElementTree as ET
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import treadle
from treadle.tools.sweep import run_sweep

from kit import Recorder, Tagger, Uncounted, assert_same, classifier, pad, points, rows, sentences, write_job


def test_a_sound_job_passes_and_is_left_untouched():
    task = Tagger()
    findings = treadle.verify(task, sentences(), collate=pad, batch_size=4, run_dir="run")
    assert [finding.status for finding in findings.findings][:4] == ["ok"] * 4
    assert_same(task.state_dict(), Tagger().state_dict())
    assert not list(Path().iterdir())


class Annealing(Recorder):
    heat = 1.0

    def forward(self, batch):
        self.heat *= 0.5 if self.training else 1
        return super().forward(batch) * (self.heat if self.training else 1)


class OwnGenerator:
    generator = np.random.default_rng()

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return self.generator.random()


def with_unused():
    task = Recorder()
    task.spare = nn.Linear(1, 1)
    return task


@pytest.mark.parametrize(
    ("task", "data", "keywords", "check", "cause"),
    [
        (Uncounted(), sentences(), {"collate": pad}, "cut", "counts(batch)"),
        (Annealing(), range(9), {}, "resume", "outside the state dict: heat"),
        (Recorder(), OwnGenerator(), {}, "resume", "the dataset"),
        (with_unused(), range(9), {}, "gradients", "spare.weight, spare.bias"),
    ],
)
def test_each_fault_is_found_with_its_cause(task, data, keywords, check, cause):
    findings = treadle.verify(task, data, **keywords)
    assert [finding.check for finding in findings.findings if finding.status == "FAIL"] == [check]
    assert cause in findings[check].detail


def test_the_range_test_finds_the_edge_of_stability():
    class Bowl(Recorder):
        def forward(self, batch):  # Gradient descent diverges above a rate of 1 / 50.
            return 50 * self.weight.square().sum() + 1

    test = treadle.lr_range(Bowl(), range(9), optimizer="sgd", plot="range.svg")
    assert 1e-3 < test.suggestion < 2e-2 < test.rates[-1] < 1
    assert ET.parse("range.svg").find("{*}polyline") is not None


def test_a_sweep_has_a_folder_per_run_resumes_and_ranks():
    words = ["optimizer.lr=0,0.03", "model.width=8,16", "steps=6", "run_dir=sweep", "quiet=true"]
    job = Path(write_job()).absolute()
    assert run_sweep(job, [*words, "time_limit=1e-6"], time.monotonic()).status == 75
    outcome = run_sweep(job, words, time.monotonic())
    ranked = [line.split()[1] for line in outcome.table.splitlines()[1:]]
    assert outcome.status == 0 and sorted(ranked) == sorted(path.name for path in Path("sweep").iterdir())
    losses = [rows(f"sweep/{name}")[-1]["val/loss"] for name in ranked]
    assert len(losses) == 4 and losses == sorted(losses)


def test_a_profile_holds_a_few_steps():
    treadle.fit(classifier(), points(), run_dir="run", steps=20, profile=True)
    events = json.loads(Path("run/profile.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::_fused_adamw_" for event in events) == 5
