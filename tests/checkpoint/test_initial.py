import argparse
import collections
import dataclasses
import enum
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from omegaconf import OmegaConf
from safetensors.torch import save_file, save_model
from torch import nn

import treadle
from treadle.checkpoint.initial import load_initial
from treadle.checkpoint.store import Store
from treadle.errors import CheckpointError, InputError
from treadle.supervised import Supervised


class Net(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5))
        self.head = nn.Linear(5, classes)

    def forward(self, x):
        return self.head(self.body(x))


def holder(**modules):
    return nn.ModuleDict(modules)


def same(one, other):
    one, other = one.state_dict(), other.state_dict()
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def save(module, prefix="", path="w.pt"):
    torch.save({prefix + name: value for name, value in module.state_dict().items()}, path)
    return path


def loads(path, source, **options):
    load_initial(target := Net(), path, **options)
    return same(target, source)


@pytest.fixture
def net():
    net = Net()
    net(torch.randn(8, 4))
    return net


@pytest.fixture(autouse=True)
def listening(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("treadle"), "propagate", True)
    caplog.set_level(logging.INFO, "treadle")


def test_a_run_gives_its_final_weights_or_else_its_newest_checkpoint(net):
    old, final = Net(), Net()
    store = Store(Path("run/checkpoints"))
    store.folder.mkdir(parents=True)
    store.save(1, {"model": old.state_dict()}, {}, wait=True)
    store.save(2, {"model": net.state_dict()}, {}, wait=True)
    assert loads("run", net)
    save_file(final.state_dict(), "run/model.safetensors")
    assert loads("run", final)
    assert loads(store.path(1), old)
    file = store.path(1) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    with pytest.raises(CheckpointError, match="damaged"):
        loads(store.path(1), old)


def test_fit_applies_its_sources_in_order(net):
    data = torch.utils.data.TensorDataset(torch.randn(8, 4), torch.arange(8) % 3)
    treadle.fit(Supervised(net, F.cross_entropy), data, run_dir="first", steps=2, batch_size=8)
    task, head = Supervised(Net(), F.cross_entropy), nn.Linear(5, 3)
    sources = ["first", {"path": save(head), "into": "head"}]
    treadle.fit(task, data, steps=1, optimizer={"lr": 0}, init_from=sources, freeze="model.body")
    assert same(task.model.body, net.body) and same(task.model.head, head)


def write_shards(net, folder):
    folder.mkdir(parents=True)
    files = {name: f"{name[:4]}.safetensors" for name in net.state_dict()}
    for file in set(files.values()):
        save_file({k: v for k, v in net.state_dict().items() if files[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def test_shards_load_by_index_or_folder_and_none_may_be_missing(net):
    write_shards(net, Path("model"))
    assert loads("model", net) and loads("model/model.safetensors.index.json", net)
    Path("model/head.safetensors").unlink()
    with pytest.raises(InputError, match=r"cannot read model/head\.safetensors"):
        loads("model", net)
    Path("model/model.safetensors.index.json").write_text('{"weight_map": {"a": "../w.pt"}}')
    with pytest.raises(InputError, match="files beside it"):
        loads("model", net)


def test_hub_files_come_through_the_real_client(net, tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repo, commit = tmp_path / "models--me--net", "a" * 40
    write_shards(net, repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    assert loads("hf://me/net/model.safetensors.index.json", net)
    assert loads(f"hf://me/net@{commit}", net)
    with pytest.raises(InputError, match=r"cannot fetch hf://me/net/other\.pt"):
        loads("hf://me/net/other.pt", net)


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_of_the_real_lightning():
    lightning = pytest.importorskip("lightning")
    from lightning.fabric.utilities.data import AttributeDict

    class Lit(lightning.LightningModule):
        def __init__(self, config, arguments, extra):
            super().__init__()
            self.save_hyperparameters()
            self.net = Net()

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)]

    config = OmegaConf.create({"lr": 0.1, "sizes": [4, {"a": "${lr}"}]})
    lit = Lit(config, argparse.Namespace(data=Path("x")), AttributeDict(best=np.float64(0.5)))
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.fit(lit, torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4))
    path = trainer.checkpoint_callback.best_model_path
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load(path, weights_only=True)

    task = Supervised(Net(), F.cross_entropy)
    with pytest.raises(InputError, match=r'"prefix": "net\."}$'):
        load_initial(task, path)
    load_initial(task, path, prefix="net.")
    assert same(task.model, lit.net)


class Kind(enum.Enum):
    ONE = 1


class Listed(list):
    pass


class Keyed(dict):
    pass


@dataclasses.dataclass(slots=True)
class Config:
    size: int = 1

    class Inner:
        pass


Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize("zipped", [True, False])
def test_funasr_layout_with_all_kinds_of_objects_beside_the_tensors(net, zipped, caplog):
    keyed = Keyed(a=1, b=2)
    keyed.itself = keyed["itself"] = keyed
    objects = [Kind.ONE, Listed([1, 2]), keyed, Config(), Config.Inner(), Pair(1, 2), {Kind.ONE}, b"\xff"]
    objects += [np.arange(3), np.random.get_state(), collections.deque([1]), range(3), F.relu, int]
    content = {
        "epoch": 3,
        "state_dict": {f"module.{name}": value for name, value in net.state_dict().items()},
        "optimizer": torch.optim.Adam(net.parameters()).state_dict(),
        "val_acc_step_or_eoch": collections.defaultdict(list, {"model.pt.ep1": np.float32(0.5)}),
        "objects": objects,
        "keyed": keyed,
    }
    torch.save(content, "model.pt.ep3", _use_new_zipfile_serialization=zipped)
    assert loads("model.pt.ep3", net)
    assert caplog.messages == ["Loaded 9 of the 9 weights of the task from model.pt.ep3."]


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def touch(name):
    Path(name).touch()


def test_nothing_in_a_file_runs_even_if_another_library_allowed_it(net):
    calls = [Call(touch, "ran"), Call(exec, "open('ran', 'w')")]
    torch.save({"model": net.state_dict(), "calls": calls}, "w.pt")
    with torch.serialization.safe_globals([touch]):
        before = set(torch.serialization.get_safe_globals())
        assert loads("w.pt", net)
        assert set(torch.serialization.get_safe_globals()) == before
    torch.save({"model": net.state_dict(), "call": Call(os.mkdir, "ran")}, "w.pt")
    with pytest.raises(InputError, match=r"without running code .*mkdir") as refusal:
        loads("w.pt", net)
    assert "weights_only" not in str(refusal.value)
    assert not Path("ran").exists()


def test_whole_modules_and_sections_beside_the_model(net):
    torch.save({"model": net, "ema": (ema := Net()).state_dict()}, "w.pt")
    assert loads("w.pt", net) and loads("w.pt", ema, prefix="ema")


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model.module."])
def test_wrappers_never_matter_and_a_bare_model_loads_into_supervised(net, prefix):
    task = Supervised(holder(_orig_mod=Net()), F.cross_entropy)
    load_initial(task, save(net, prefix))
    assert same(task.model._orig_mod, net)
    assert loads(save(net, prefix + "net."), net, prefix="model.net" if "model" in prefix else "net")


def test_a_submodule_may_really_be_called_module():
    def make():
        return holder(a=nn.Linear(2, 2), module=holder(a=nn.Linear(2, 2)))

    load_initial(target := make(), save(source := make()))
    assert same(target, source)


@pytest.mark.parametrize(("prefix", "expected"), [("", {}), ("module.wrap.", {"prefix": "wrap."})])
def test_loading_nothing_suggests_a_setting_that_works(net, prefix, expected):
    task = holder(student=Net(), other=nn.Linear(4, 5))
    with pytest.raises(InputError, match=r"nothing in w\.pt would load") as refusal:
        load_initial(task, save(net, prefix))
    setting = json.loads(str(refusal.value).split("with init_from: ")[1])
    assert setting == {"path": "w.pt", "into": "student", **expected}
    load_initial(task, **setting)
    assert same(task.student, net)


def test_a_chance_match_does_not_hide_a_wrong_prefix(net):
    task = Supervised(Net(), nn.CrossEntropyLoss(torch.ones(3)))
    path = save(holder(net=net, loss_fn=task.loss_fn))
    with pytest.raises(InputError, match=r'9 more would load with rename: {"net\.": "model\."}'):
        load_initial(task, path)
    load_initial(task, path, rename={"net.": "model."})
    assert same(task.model, net)


def test_a_changed_head_is_refused_or_skipped_exactly(net, caplog):
    task = Supervised(Net(classes=7), F.cross_entropy)
    first = task.model.body[0].weight.clone()
    with pytest.raises(InputError, match=r"model\.head\.weight is \(3, 5\) in the file and \(7, 5\)"):
        load_initial(task, save(net))
    assert torch.equal(task.model.body[0].weight, first)
    load_initial(task, "w.pt", allow_mismatch=True)
    assert same(task.model.body, net.body)
    assert caplog.messages == [
        "Loaded 7 of the 9 weights of 'model' from w.pt.",
        "Skipped, since they do not fit: model.head.weight is (3, 5) in the file and (7, 5) in the task; "
        "model.head.bias is (3,) in the file and (7,) in the task.",
    ]
    for pattern in ("head", "model.head.*"):
        load_initial(task, "w.pt", exclude=[pattern])
        assert caplog.messages[-1] == "Excluded: model.head.weight, model.head.bias."


def test_renames_go_by_whole_names_and_leftovers_are_reported(caplog):
    source = holder(**{name: nn.Linear(2, 2) for name in ("l1", "l10", "old_a", "b", "c")})
    target = holder(**{name: nn.Linear(2, 2) for name in ("one", "ten", "new_a", "b", "c")})
    load_initial(target, save(source), rename={"l1": "one", "old_": "new_", "b.": "c.", "c": "b"})
    pairs = {"one": "l1", "new_a": "old_a", "b": "c", "c": "b"}
    assert all(same(target[new], source[old]) for new, old in pairs.items())
    assert caplog.messages[1:] == [
        "Left as they were, since the file lacks them: ten.weight, ten.bias.",
        'In the file, but not used: l10.weight, l10.bias. 2 more would load with rename: {"l10.": "ten."}.',
    ]


def test_tied_weights_stored_once_count_as_loaded(caplog):
    def make(tie=True):
        module = holder(embed=nn.Embedding(3, 2), out=nn.Linear(2, 3))
        if tie:
            module.out.weight = module.embed.weight
        return module

    source = make()
    save_file({k: v for k, v in source.state_dict().items() if k != "out.weight"}, "once.safetensors")
    save_model(source, "noted.safetensors")
    for target, path in ((make(), "once.safetensors"), (make(tie=False), "noted.safetensors")):
        load_initial(target, path)
        assert same(target, source) and caplog.messages[-1].startswith("Loaded 3 of the 3")
    load_initial(target := make(), "once.safetensors", exclude=["out.weight"])
    assert not same(target.embed, source.embed)
    load_initial(make(), save(make(tie=False)))
    assert "are tied, but differ" in caplog.text


def test_weights_without_a_shape_yet_take_the_files():
    source, target = nn.Linear(3, 2), nn.LazyLinear(2)
    source.register_buffer("codes", torch.randn(4))
    target.register_buffer("codes", None)
    load_initial(target, save(source))
    assert same(target, source)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "w.pth"}, "w.pth does not exist. Did you mean 'w.pt'"),
        ({"path": "."}, "holds cut.pt, .* Name one"),
        ({"path": "cut.pt"}, "cut.pt is damaged"),
        ({"path": "pointer.pt"}, "git lfs pull"),
        ({"path": "empty.pt"}, "no named tensors"),
        ({"path": "integers.pt"}, "torch.int8 in the file"),
        ({"path": "hf://net"}, "hf://owner/repo/file"),
        ({"path": "s3://me:secret@bucket/w.pt"}, "s3://bucket/w.pt is not a path"),
        ({"into": "bodi"}, "Did you mean 'body'"),
        ({"prefix": "net."}, 'would with init_from: {"path": "w.pt"}'),
        ({"rename": {"tail": "head"}}, "starts with 'tail'"),
        ({"rename": {"body.0": "head", "head": "head"}}, "both 'body.0.weight' and 'head.weight'"),
        ({"exclude": ["haed"]}, "'haed' matches nothing.*head"),
        ({"exclude": ["*"]}, "every weight"),
    ],
)
def test_mistakes_are_named(net, options, message):
    Path("cut.pt").write_bytes(Path(save(net)).read_bytes()[:500])
    Path("pointer.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    torch.save({"epoch": 1}, "empty.pt")
    torch.save({"head.bias": torch.ones(3, dtype=torch.int8)}, "integers.pt")
    with pytest.raises(InputError, match=message):
        load_initial(Net(), **{"path": "w.pt", **options})


SHARDED = """
import sys, torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from treadle.checkpoint.initial import load_initial

dist.init_process_group("gloo", init_method=sys.argv[2], rank=int(sys.argv[1]), world_size=2)
layer = fully_shard(torch.nn.Linear(5, 3), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
load_initial(layer, "w.pt", prefix="head")
torch.save(layer.weight.to_local().detach(), f"rank{sys.argv[1]}.pt")
dist.barrier()
dist.destroy_process_group()
"""


def test_each_rank_of_a_sharded_module_gets_its_rows(net, tmp_path):
    save(net)
    ranks = [subprocess.Popen([sys.executable, "-c", SHARDED, r, (tmp_path / "meet").as_uri()]) for r in "01"]
    try:
        assert [rank.wait(180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert torch.equal(torch.cat([torch.load(f"rank{r}.pt") for r in "01"]), net.head.weight)
