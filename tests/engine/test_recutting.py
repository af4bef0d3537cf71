import json
from pathlib import Path

import pytest
import torch

import treadle

from kit import SGD, WideTagger, assert_close, assert_same_run, corpus, pad, pause_at, rows, sentences, whole_batch_sgd

DATA, LENGTHS = corpus()
VAL = corpus(70, seed=1)[0]


def fit(task, val=None, **settings):
    settings = {"batch_size": 16, "steps": 4, "optimizer": SGD, "log_every": 1, "lengths": LENGTHS} | settings
    return treadle.fit(task, DATA, val, **{"collate": pad} | settings)


def area(shapes):
    return sum(count * length for count, length in shapes)


def test_the_recut_step_is_the_padded_whole_ones_with_less_padding():
    fit(task := WideTagger(), batch_size=48, steps=2, run_dir="run")
    assert_close(task.state_dict(), whole_batch_sgd(WideTagger(), pad(DATA), steps=2))
    assert area(task.shapes) < 2 * 48 * LENGTHS.max() / 3
    assert rows("run")[0]["padding"] == pytest.approx(1 - 2 * LENGTHS.sum() / area(task.shapes))


@pytest.mark.parametrize("workers", [0, 2])
def test_validation_is_recut_and_keeps_its_order(workers):
    recut = fit(task := WideTagger(), VAL, workers=workers, eval_every=9)
    whole = fit(plain := WideTagger(), VAL, lengths=None, eval_every=9)
    assert recut.metrics == pytest.approx(whole.metrics, rel=1e-10)
    assert area(task.validated) < area(plain.validated) / 2


def test_items_that_are_not_one_per_example_keep_their_order_too():
    class PerToken(WideTagger):
        def evaluate(self, batch):
            return {"lengths": batch[0][batch[1] != -100]}

    assert fit(PerToken(), VAL).metrics["val/order"] == fit(PerToken(), VAL, lengths=None).metrics["val/order"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_recut_run_resumes_bit_for_bit(precision):
    settings = {"precision": precision, "eval_every": 2, "batch_size": 8}
    fit(WideTagger(0.2, torch.float32), DATA[:9], run_dir="whole", **settings)
    for observers, workers in ((pause_at(1), 0), (pause_at(3), 1), ([], 0)):
        task = WideTagger(0.2, torch.float32)
        fit(task, DATA[:9], run_dir="broken", observers=observers, workers=workers, **settings)
    assert_same_run("whole", "broken")
    assert rows("whole") == rows("broken")


def test_half_precision_on_a_cpu_rounds_the_shapes_of_any_collate():
    def left(examples):
        return [part.flip(1) for part in pad([(x.flip(0), y.flip(0)) for x, y in examples])]

    class PerToken(WideTagger):
        def forward(self, batch):
            return {"loss/tokens": super().forward(batch)["loss/tokens"]}

    widths = {}
    for collate in (pad, left):  # Autocast leaves float64 alone, so the weights can be compared.
        fit(task := PerToken(), collate=collate, precision="bf16", steps=24, batch_size=8, run_dir=collate.__name__)
        widths[collate] = {length for _, length in task.shapes}
        assert_close(task.state_dict(), treadle.load_weights("pad"))
    assert len(widths[pad]) < len(widths[left])
    plans = [json.loads(Path(name, "run.json").read_text())["plan"]["recut"] for name in ("pad", "left")]
    assert [plan["few_shapes"] for plan in plans] == [True, False]


class Uncounted(WideTagger):
    counts = treadle.Task.counts


class Unmasked(WideTagger):
    def forward(self, batch):
        return super().forward((batch[0], batch[1].clamp(min=0)))


class Coupled(WideTagger):
    couples_examples = True


class Noisy(Uncounted):
    def forward(self, batch):
        return {name: value * torch.rand(()) for name, value in super().forward(batch).items()}


class InTraining(Uncounted):
    def forward(self, batch):
        values = super().forward(batch)
        return values if self.training else {"loss/first": values["loss/first"]}


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (InTraining, "gradient changes"),
        (Uncounted, "gradient changes"),
        (Unmasked, "Mask the padding"),
        (Coupled, "interact"),
        (Noisy, "random"),
    ],
)
def test_a_task_that_a_cut_would_change_runs_whole(kind, reason, capsys):
    fit(task := kind())
    assert [count for count, _ in task.shapes] == [16] * 4
    assert reason in capsys.readouterr().err


def test_dropout_does_not_keep_a_task_without_counts_whole():
    class Attending(Uncounted):
        def __init__(self):
            super().__init__()
            self.attend = torch.nn.TransformerEncoderLayer(256, 2, 8, 0.1, batch_first=True).double()

        def forward(self, batch):
            self.shapes.append(batch[0].shape)
            hidden = self.attend(self.net[0](batch[0]), src_key_padding_mask=batch[1] == -100)[:, 0, :5]
            return torch.nn.functional.dropout(hidden, 0.1, self.training).square().mean()

    fit(task := Attending(), steps=1)
    assert len(task.shapes) > 1


def test_a_mean_over_tokens_without_a_count_keeps_its_value():
    class Late(WideTagger):
        def forward(self, batch):
            late = (batch[1] != -100) & (torch.arange(batch[1].shape[1]) > 4)
            return super().forward(batch) | {"late": late.sum() / (batch[1] != -100).sum()}

    assert fit(task := Late(), VAL).metrics == pytest.approx(fit(Late(), VAL, lengths=None).metrics)
    assert len(task.shapes) > 8


def test_a_squeezed_column_loses_no_example():
    class Squeezing(WideTagger):
        def evaluate(self, batch):
            return {"lengths": (batch[1] != -100).sum(1).squeeze()}

    found = fit(Squeezing(), VAL, batch_size=23).metrics
    assert found["val/order"] == fit(WideTagger(), VAL).metrics["val/order"] and "val/lengths" not in found


def test_data_that_is_padded_already_runs_whole(capsys):
    treadle.fit(task := WideTagger(), torch.utils.data.TensorDataset(*pad(DATA)), lengths=LENGTHS, batch_size=48)
    assert len(task.shapes) == 1 and "one size" in capsys.readouterr().err


def test_a_noisy_task_with_counts_is_recut():
    class Counted(Noisy):
        counts = WideTagger.counts

    fit(task := Counted())
    assert len(task.shapes) > 8


def test_even_lengths_change_nothing():
    data = sentences([40] * 32)
    for name, lengths in (("with", [40] * 32), ("without", None)):
        treadle.fit(WideTagger(0.2), data, collate=pad, lengths=lengths, batch_size=16, steps=3, run_dir=name)
    assert_same_run("with", "without")


def test_out_of_memory_lowers_the_padded_length_and_keeps_short_passes_large(capsys):
    class Hungry(WideTagger):
        def forward(self, batch):
            if self.training and len(batch[0]) > 1 and batch[0].numel() > 150:
                raise torch.OutOfMemoryError("no room")
            return super().forward(batch)

    fit(plain := WideTagger(), batch_size=48)
    fit(Hungry(), batch_size=48, run_dir="run", observers=pause_at(2))
    assert "padded length" in capsys.readouterr().err
    fit(task := Hungry(), batch_size=48, run_dir="run")
    assert "Out of memory" not in capsys.readouterr().err
    assert_close(task.state_dict(), plain.state_dict())
    assert max(count for count, _ in task.shapes) > 8


def test_hooks_see_the_stages_start_and_the_whole_steps_means():
    class Watching(WideTagger):
        wants_step_means = True

        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(2, dtype=torch.float64))

        def before_stage(self):
            self.seen[0] += 1

        def after_step(self, step):
            self.seen[1] = self.step_means["loss/tokens"]

    for observers in (pause_at(3), []):
        result = fit(task := Watching(), run_dir="run", stages=[{"steps": 2}, {"steps": 2}], observers=observers)
    assert task.seen.tolist() == [2, result.metrics["train/loss/tokens"]]
    assert not task.step_means
