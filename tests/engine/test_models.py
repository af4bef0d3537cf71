"""Models and datasets as people really write them."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import treadle
from treadle.parallel.materialize import materialize
from treadle.trees import to_device

from kit import Recorder, assert_same, assert_same_run, classifier, points, state_of


def resumes_exactly(make, data, **settings):
    for folder, steps in (("whole", 6), ("broken", 3), ("broken", 6)):
        result = treadle.fit(task := make(), data, data, run_dir=folder, steps=steps, **settings)
    assert_same_run("whole", "broken")
    return task, result


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript():
    resumes_exactly(
        lambda: treadle.Supervised(torch.jit.script(classifier().model), nn.CrossEntropyLoss()), points(), ema=0.9
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_keep_small_updates(dtype):
    settings = {"optimizer": {"lr": 2e-5}, "batch_size": 40}
    resumes_exactly(lambda: classifier(0, False, dtype=dtype), points(dtype=dtype), **settings)
    treadle.fit(full := classifier(0, False, dtype=dtype).float(), points(), steps=6, **settings)
    master = state_of("whole")["optimizer"]["/master/model.3.weight"]
    assert (master - full.model[3].weight).abs().median() < 1e-5
    assert_same(master.to(dtype), treadle.load_weights("whole")["model.3.weight"])


def test_sparse_momentum_is_saved():
    data = TensorDataset(torch.arange(5), torch.arange(5) % 3)
    task = treadle.Supervised(nn.Embedding(5, 3, sparse=True), nn.CrossEntropyLoss())
    for steps in (2, 4):
        assert treadle.fit(task, data, run_dir="run", steps=steps, optimizer={"name": "sgd", "momentum": 0.9}).finished


def test_averages_leave_a_masks_infinities_alone():
    def masked():
        task = classifier()
        task.register_buffer("mask", torch.tensor([0, -torch.inf]))
        return task

    task, _ = resumes_exactly(masked, points(), ema={"evaluate": True})
    treadle.ema_update(task, masked(), 0.5)
    assert_same(task.mask, masked().mask)


def test_unfreezing_midway_is_an_error_and_a_hook_is_not_static():
    class Thawing(treadle.Supervised):
        def after_step(self, step):
            self.requires_grad_(True)

    task = Thawing(classifier().model, nn.CrossEntropyLoss())
    assert not task.static
    with pytest.raises(treadle.InputError, match=r"'model\.0\.weight' was unfrozen.*stages"):
        treadle.fit(task, points(), freeze="model.0")


def test_workers_do_not_share_the_offset_of_a_file_that_was_opened_lazily(tmp_path):
    class Records:
        file = None

        def __len__(self):
            return 5000

        def __getitem__(self, index):
            self.file = self.file or (tmp_path / "records").open("rb", buffering=0)
            self.file.seek(2 * index)
            return int.from_bytes(self.file.read(2), "little") - index

    (tmp_path / "records").write_bytes(torch.arange(5000).short().numpy().tobytes())
    treadle.fit(task := Recorder(), Records(), workers=3, batch_size=500, epochs=6)
    assert {error for step in task.seen for error in step} == {0}


def test_changed_labels_are_noticed_on_other_hardware_but_rounding_is_not(monkeypatch):
    x, y = points(400).tensors
    treadle.fit(classifier(), TensorDataset(x, y), run_dir="run", steps=1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    with pytest.raises(treadle.ChangedRunError):
        treadle.fit(classifier(), TensorDataset(x, y.index_fill(0, torch.tensor(7), 1 - y[7])), run_dir="run", steps=2)
    assert treadle.fit(classifier(), TensorDataset(x * (1 + 1e-7), y), run_dir="run", steps=2).finished


def test_summarize_gets_tensors_that_numpy_takes():
    class Scored(treadle.Supervised):
        def evaluate(self, batch):
            return {"scores": self.model(batch[0])}

        def summarize(self, results):
            return {"rows": len(results["scores"].numpy())}

    task = Scored(classifier().model, nn.CrossEntropyLoss())
    assert treadle.fit(task, points(), points(), precision="bf16").metrics["val/rows"] == 40


def test_a_script_may_use_torchs_newer_tf32_switches(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(lambda before=matmul.fp32_precision: setattr(matmul, "fp32_precision", before))
    matmul.fp32_precision = "tf32"
    assert treadle.fit(classifier(), points()).finished
    assert matmul.fp32_precision == "tf32"


def test_objects_inside_a_batch_move_themselves():
    graph = nn.Linear(1, 1)
    assert to_device({"pair": (graph, "text")}, torch.device("meta"))["pair"][0].weight.is_meta


def test_a_hugging_face_model_from_the_meta_device():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, **sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    materialize(nn.ModuleDict({"lm": model}), 0)
    assert_same(model.model.rotary_emb.inv_freq, transformers.LlamaForCausalLM(config).model.rotary_emb.inv_freq)
    assert model(torch.ones(1, 3).long()).logits.isfinite().all()
