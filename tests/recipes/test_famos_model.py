import itertools
import math
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

import treadle
from treadle.config.compose import compose, locate
from treadle.config.validate import stages_of
from treadle.recipes.famos.examples import Scanner
from treadle.recipes.famos.families import make
from treadle.recipes.famos.layers import Layer
from treadle.recipes.famos.losses import Targets, losses, match
from treadle.recipes.famos.model import ArticulationTransformer, Output
from treadle.recipes.famos.settings import Model
from treadle.recipes.famos.task import Famos

from kit import assert_same_run, cli, python, rows, start, status

PAPER = compose(locate("famos/paper"))
SMALL = {"width": 16, "heads": 2, "layers": 2, "features": 8}
SHAPES = {"default": Model(**SMALL), "paper": PAPER.model.model_copy(update=SMALL)}
TINY = [f"model.{key}={value}" for key, value in SMALL.items()]
TINY += ["data.points=24", "data.val_points=24", "data.cloud=64", "data.resolution=32", "data.val_objects=2"]


def examples(families=("laptop", "drawer_cabinet", "combo_cabinet"), states=2, noise=1.0):
    rng = np.random.default_rng(0)
    return [Scanner(states, 80, 160, 48, True, noise)(make(family, rng), rng) for family in families]


def test_the_paper_preset_has_the_published_sizes():
    with torch.device("meta"):
        weights = ArticulationTransformer(PAPER.model).state_dict()
    d = 768
    attention, feed_forward = 2 * d + 3 * d * d + 2 * d + d * d + d, 2 * d + (d + 1) * 8 * d + (4 * d + 1) * d
    heads = (2 * d + 2) * 2 * d + 1 + 3 * (d + 1) * 4 * d + 12 * (4 * d + 1) + (d + 2) * 2 * d + 1
    expected = 575 * d + 65 * d + (d + 1) * d + 6 * (3 * attention + 2 * feed_forward) + heads
    assert sum(weight.numel() for weight in weights.values()) == expected == pytest.approx(139e6, abs=5e5)
    names = ["point_encoder.projection.weight", "part_query_embedding.mlp.2.bias", "segmentation_head.2.weight"]
    names += ["layers.5.global_key_norm.gamma", "layers.0.point_token_feed_forward.net.0.proj.weight"]
    assert set(names) <= weights.keys()
    stages = [(s.steps, s.data.procedural, s.batch_size, s.eval_every, s.schedule.name) for s in stages_of(PAPER)]
    assert stages == [(50_000, 1, 128, 400, "one_cycle"), (80_000, 0.5, 128, 400, "one_cycle")]


@pytest.mark.parametrize("locality", [False, True])
def test_attention_equals_its_formula(locality):
    torch.manual_seed(0)
    layer, x, places = Layer(16, 2, 2, locality).double(), torch.randn(7, 16).double(), torch.rand(7, 3).double() / 4
    torch.nn.init.normal_(layer.global_query_norm.gamma)
    q, k, v = layer.global_qkv_projection(layer.global_prenorm(x)).view(7, 3, 2, -1).unbind(1)
    heads = []
    for head in range(2):
        query = F.normalize(q[:, head]) * layer.global_query_norm.gamma[head]
        scores = query @ F.normalize(k[:, head]).T * math.sqrt(v.shape[-1])
        if locality:
            at = places * layer.log_sharpness[2, head].exp()
            weights = (scores - torch.cdist(at, at) ** 2 / 2).softmax(1)
            heads += [weights @ v[:, head], weights @ at - at, torch.zeros(7, 1)]
        else:
            heads.append(scores.softmax(1) @ v[:, head])
    expected = x + layer.global_output_projection(torch.cat(heads, 1))
    torch.testing.assert_close(layer.attend("global", x[None], places[None])[0], expected)


def test_the_pair_head_equals_joining_the_pairs_and_state_order_is_irrelevant():
    torch.manual_seed(0)
    model, tokens, queries = ArticulationTransformer(SHAPES["paper"]), torch.randn(1, 5, 16), torch.randn(1, 3, 16)
    pairs = torch.cat(torch.broadcast_tensors(tokens[:, :, None], queries[:, None]), -1)
    joined = torch.nn.Sequential(*model.segmentation_head)(pairs)[..., 0]
    torch.testing.assert_close(model.segmentation_head(tokens, queries), joined)
    inputs = [torch.randn(1, 3, 5, size) for size in (8, 3, 3)]
    forwards, backwards = model(*inputs), model(*(each.flip(1) for each in inputs))
    torch.testing.assert_close((forwards.logits.flip(1), forwards.lines), (backwards.logits, backwards.lines))


def test_matching_is_the_cheapest_assignment():
    torch.manual_seed(0)
    costs, present = torch.rand(6, 5, 5), torch.rand(6, 5) < 0.7
    for cost, there, found in zip(costs, present, match(costs, present), strict=True):
        totals = {order: float(cost[range(5), order][there].sum()) for order in itertools.permutations(range(5))}
        assert totals[tuple(found.tolist())] == pytest.approx(min(totals.values()))


def test_the_five_terms_equal_a_loop_over_the_parts():
    torch.manual_seed(0)
    batch = default_collate(examples())
    owners = torch.stack([torch.randperm(16) for _ in range(3)])
    hints = F.one_hot(owners.gather(1, batch["labels"].flatten(1).clamp_min(0)), 16).view(3, 2, 80, 16)
    output = Output(
        9 * hints + torch.rand(3, 2, 80, 16), *(torch.randn(3, 16, n) for n in (3, 6, 3)), torch.rand(3, 16), []
    )
    items = {term: [] for term in ("segmentation", "type", "revolute", "prismatic", "span")}
    for b, part in itertools.product(range(3), range(16)):
        query, own, kind, line = (
            owners[b, part],
            batch["labels"][b] == part,
            batch["kinds"][b, part],
            batch["lines"][b, part],
        )
        items["segmentation"] += list(-output.logits[b][own].log_softmax(-1)[:, query])
        if own.sum() >= (5 if part else 1):
            items["type"].append(-output.kinds[b, query].log_softmax(0)[kind])
            items["revolute"] += [F.l1_loss(output.lines[b, query], line)] * int(kind == 1)
            items["prismatic"] += [F.l1_loss(output.directions[b, query], line[:3])] * int(kind == 2)
            items["span"] += [abs(output.spans[b, query] - batch["spans"][b, part])] * int(
                part and own.sum(1).min() >= 5
            )
    targets = Targets(batch, SHAPES["paper"])
    assert (batch["labels"] == -1).any()
    assert targets.counts() == {f"loss/{term}": len(each) for term, each in items.items()}
    torch.testing.assert_close(losses(output, targets), {f"loss/{t}": torch.stack(e).mean() for t, e in items.items()})


@pytest.mark.parametrize("preset", SHAPES)
def test_a_cut_step_equals_the_whole_batch_in_plain_pytorch(preset):
    torch.manual_seed(0)
    task, data = Famos(SHAPES[preset]), examples()
    sum(task(default_collate(data)).values()).backward()
    expected = {name: (weight - weight.grad).detach() for name, weight in task.named_parameters()}
    task.zero_grad()
    treadle.fit(task, data, steps=1, batch_size=3, micro_batch=1, optimizer={"name": "sgd", "lr": 1})
    torch.testing.assert_close(task.state_dict(), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("preset", SHAPES)
def test_terms_without_parts_are_zero_and_bf16_is_near_fp32(preset):
    torch.manual_seed(0)
    task, batch = Famos(SHAPES[preset]), default_collate(examples(["laptop"], states=1))
    exact = task(batch)
    with torch.autocast("cpu", torch.bfloat16):
        rough = task(batch)
    sum(rough.values()).backward()
    assert exact["loss/prismatic"] == exact["loss/span"] == 0
    assert all(weight.grad.isfinite().all() for weight in task.parameters())
    torch.testing.assert_close(sum(rough.values()), sum(exact.values()), rtol=0.05, atol=0)


def test_a_short_run_learns_to_find_a_lid():
    words = [*TINY, "model.width=32", "data.points=32", "data.val_points=64", "data.families=laptop", "data.states=1"]
    words += [
        "data.val_states=1",
        "data.val_objects=16",
        "steps=60",
        "batch_size=4",
        "optimizer.lr=0.02",
        "run_dir=run",
    ]
    metrics = treadle.train("famos", words).metrics
    assert metrics["val/m_f1"] > 0.7 and metrics["val/axis_error"] < 20
    assert treadle.Run("run").evaluate()["val/part_f1"] == metrics["val/part_f1"]


def test_a_frozen_encoder_is_used_and_left_alone(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("my_encoder.py").write_text(
        "import torch\n"
        "class Encoder(torch.nn.Linear):\n"
        "    def forward(self, cloud, points):\n"
        "        assert not self.training and abs(cloud.abs().max() - 0.9) < 1e-5\n"
        "        return super().forward(points)\n"
        "def make():\n"
        "    encoder = Encoder(3, 8)\n"
        "    torch.nn.init.ones_(encoder.weight)\n"
        "    return encoder\n"
    )
    words = [*TINY, "model.encoder=my_encoder.make", "steps=2", "batch_size=2"]
    assert (treadle.load_weights(treadle.train("famos", words).run_dir)["encoder.frozen.weight"] == 1).all()
    with pytest.raises(treadle.InputError, match=r"Set model\.features"):
        treadle.train("famos", [*words, "model.features=9"])


WATCHED = """
import hashlib, os
from treadle.recipes import famos

def build(settings: famos.FamosSettings):
    def note(task, arguments):
        with open(f"{settings.run_dir}-{os.getpid()}.log", "a") as file:
            for cloud in arguments[0]["cloud"] if task.training else ():
                print(task.current_step, len(cloud), hashlib.sha256(cloud.numpy().tobytes()).hexdigest(), file=file)

    job = famos.build(settings)
    job.task.register_forward_pre_hook(note)
    return job
"""


def test_a_killed_run_continues_exactly_and_sees_the_same_objects_on_two_ranks(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("watched_famos.py").write_text(WATCHED)
    Path("job.yaml").write_text("defaults: [/famos/default@_here_, _self_]\nbuild: watched_famos.build\n")
    words = [*TINY, "steps=8", "batch_size=4", "save_every=1", "log_every=1", "data.states=1,1,1,1"]

    def kill(record):
        if record.step == 4:
            os.kill(os.getpid(), signal.SIGKILL)

    def seen(run):
        return {tuple(line.split()) for log in Path().glob(f"{run}-*.log") for line in log.read_text().splitlines()}

    treadle.train("job.yaml", [*words, "run_dir=whole"])
    for run in ("resumed", "moved"):
        assert status(start(treadle.train, "job.yaml", [*words, f"run_dir={run}"], [kill])) == -signal.SIGKILL
    treadle.train("job.yaml", [*words, "run_dir=resumed", "workers=1"])
    assert_same_run("whole", "resumed")
    assert "Resum" in cli("train", "job.yaml", *words, "run_dir=moved", "devices=2").stdout
    assert len(list(Path().glob("moved-*.log"))) == 3
    assert seen("moved") == seen("whole")
    assert len({cloud for _, _, cloud in seen("whole")}) == 32
    assert len({(step, states) for step, states, _ in seen("whole")}) == 8 > len({s for _, s, _ in seen("whole")}) > 1
    assert rows("moved", "train/loss")[4]["train/loss"] == pytest.approx(
        rows("whole", "train/loss")[4]["train/loss"], 0.02
    )


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("data.families=laptob", "Did you mean 'laptop'"),
        ("data.points=1000", "cannot exceed"),
        ("data.states=0,0", "not all 0"),
        ("model.heads=5", "multiple of model.heads"),
        ("model.encoder=precomputed", "no precomputed features"),
        ("model.encoder=partfield", "not an import path"),
        ("data.train=nowhere", "nowhere does not exist"),
    ],
)
def test_bad_settings_are_refused(word, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.train("famos", [word])


def test_the_settings_do_not_import_torch():
    python("-c", "import sys, treadle.recipes.famos; sys.exit('torch' in sys.modules)")
