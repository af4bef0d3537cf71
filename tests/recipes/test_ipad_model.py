import numpy as np
import pytest
import torch
import torch.nn.functional as F

from treadle.config.compose import compose, locate
from treadle.recipes.ipad.model import Memory, Network
from treadle.recipes.ipad.motion import speeds
from treadle.recipes.ipad.scene import Scene
from treadle.recipes.ipad.settings import Model
from treadle.recipes.ipad.swin import VideoSwin, WindowAttention
from treadle.recipes.ipad.task import Detector

from kit import assert_close

TINY = {"frames": 4, "width": 8, "depths": [2, 1], "phases": 8, "phase_hidden": [8], "mem_dim": 40, "decoder": [8]}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def detector(shape=(1, 16, 16), period=20, **model):
    return Detector(Model(**TINY | model), Scene(np.full(shape, 100, np.uint8), 50, 0.5, 1, period, None))


def batch(shape=(1, 16, 16), frames=4):
    clips = torch.randint(256, (3, frames, *shape), dtype=torch.uint8)
    return {"frames": clips, "phase": torch.tensor([0, 0.3, 0.99]), "place": torch.tensor([0, 2, 1])}


def test_the_paper_preset_has_the_published_shape():
    settings = compose(locate("ipad/paper"))
    with torch.device("meta"):
        network = Network(settings.model, (3, *settings.data.size), periodic=True)
        outputs = network(torch.empty(2, 3, 16, 256, 256))
    assert sum(parameter.numel() for parameter in network.parameters()) == 263_478_713
    assert [each.shape for each in outputs] == [(2, 3, 16, 256, 256), (2, 256, 2000), (2, 200)]


@pytest.mark.parametrize("size", [(4, 6, 6), (3, 5, 7), (1, 2, 8)])
@pytest.mark.parametrize("shifted", [False, True])
def test_window_attention_is_full_attention_among_the_tokens_of_a_window(size, shifted):
    window = torch.tensor([2, 3, 3])
    attention = WindowAttention(6, 2, window.tolist(), shifted, 0).double()
    torch.nn.init.normal_(attention.offset_bias)
    x = torch.randn(2, *size, 6).double()
    places = torch.cartesian_prod(*map(torch.arange, size))
    cell = (places - shifted * (window // 2) * (window < torch.tensor(size))) // window
    together = (cell[:, None] == cell).all(-1)
    offsets = (places[:, None] - places + window - 1) * together[..., None]
    bias = attention.offset_bias.view(3, 5, 5, 2)[offsets.unbind(-1)].permute(2, 0, 1)
    q, k, v = attention.qkv(x.flatten(1, 3)).unflatten(-1, (3, 2, 3)).permute(2, 0, 3, 1, 4)
    weights = (q @ k.mT / 3**0.5 + bias).masked_fill(~together, -torch.inf).softmax(-1)
    assert_close(attention(x), attention.proj((weights @ v).transpose(1, 2).flatten(2)).view(x.shape))


def test_lora_is_an_update_of_the_query_and_value_matrices():
    plain, adapted = (VideoSwin(1, (2, 2, 2), 4, [1], 1, (2, 2, 2), lora_rank=rank).double() for rank in (0, 2))
    adapted.load_state_dict(plain.state_dict(), strict=False)
    clips = torch.randn(2, 1, 4, 4, 4).double()
    assert_close(adapted(clips), plain(clips))
    query, value = adapted.layers[0].attention.lora.values()
    with torch.no_grad():
        updates = [query.up.normal_() @ query.down, torch.zeros(4, 4), value.up.normal_() @ value.down]
        plain.layers[0].attention.qkv.weight += torch.cat(updates)
    assert_close(adapted(clips), plain(clips))


def test_the_memory_follows_the_published_formulas_with_each_clips_own_phase():
    memory, tokens = Memory(2000, 16), 4 * torch.randn(3, 5, 16)
    logits = 5 * F.one_hot(torch.tensor([0, 130, 199]), 200).float()
    recalled, weights = memory(tokens, logits)
    for clip, centre in enumerate([0, 1300, 1990]):
        z, near = tokens[clip] @ memory.slots.T, torch.arange(centre - 7, centre + 8) % 2000
        p = logits[clip].softmax(0).max()
        z[:, near] *= torch.where(z[:, near] > 0, 1 + p, 1 - p)
        w = z.softmax(1)
        w = F.normalize((w - 0.0025).relu() * w / ((w - 0.0025).abs() + 1e-12), p=1)
        torch.testing.assert_close((recalled[clip], weights[clip]), (w @ memory.slots, w))


def test_a_token_that_no_slot_suits_still_has_a_gradient():
    tokens = (0.01 * torch.randn(1, 2, 16)).requires_grad_()
    Memory(100, 16)(tokens, None)[0].square().sum().backward()
    assert tokens.grad.abs().min() > 0


@pytest.mark.parametrize(
    ("shape", "model"),
    [
        ((1, 8, 8), {}),
        ((3, 37, 91), {"frames": 5, "motion": 0.5, "drop_path": 0.2}),
        ((3, 20, 9), {"background": False, "decoder": [8, 8], "motion": 1, "region": 0}),
        ((1, 15, 17), {"patch": (1, 3, 5), "mem_dim": 0, "decoder": []}),
    ],
)
@pytest.mark.parametrize("bf16", [False, True])
def test_any_frame_size_trains_and_is_measured(shape, model, bf16):
    task, examples = detector(shape, **model), batch(shape, model.get("frames", 4))
    with torch.autocast("cpu", enabled=bf16):
        loss = sum(value for name, value in task(examples).items() if name.startswith("loss"))
        measured = task.measure(examples["frames"], examples["place"])
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in task.parameters())
    assert measured.maps.shape == (3, *shape[1:]) and {each.dtype for each in measured} == {torch.float32}


@pytest.mark.parametrize("contrast", [60, 120])
def test_speed_is_in_pixels_a_frame_whatever_the_contrast(contrast):
    time, y, x = torch.meshgrid(torch.arange(3), torch.arange(30), torch.arange(30), indexing="ij")
    waves = (0.6 * (x - 0.3 * time)).sin() + (0.6 * (y + 0.4 * time)).sin()
    measured = speeds((128 + contrast / 2 * waves).round().byte()[None, :, None])
    assert measured.median() == pytest.approx(0.5, rel=0.15)


def test_speed_is_scored_only_without_a_cycle_and_is_never_rebuilt_above_the_usual():
    still, places = torch.full((1, 4, 1, 16, 16), 100, dtype=torch.uint8), torch.tensor([2])
    periodic, cycleless = detector().eval(), detector(period=None).eval()
    for task in (periodic, cycleless):
        task.model.decoder[-1].linear.bias.data.fill_(3)
    assert periodic.measure(still, places).errors.item() == pytest.approx(3**2)
    assert cycleless.measure(still, places).errors.item() == pytest.approx(0.1 * 3**2 + 0.9 * (1 / 0.5) ** 2)


def test_every_tensor_follows_the_tasks_device():
    task, examples = detector(motion=0.5).to("meta"), {name: each.to("meta") for name, each in batch().items()}
    assert all(each.is_meta for each in task.evaluate(examples).values())


def test_the_losses_and_the_frames_error_are_plain_pytorchs():
    task, examples = detector(background=False, region=3).eval(), batch()
    torch.nn.init.normal_(task.model.decoder[-1].linear.weight)
    clips = examples["frames"].transpose(1, 2) / 127.5 - 1
    rebuilt, weights, logits = task.model(clips)
    target = torch.zeros(3, 8)  # The classes' middles are at 1/16, 3/16, ...
    target[0, [7, 0]], target[1, 1], target[1, 2], target[2, 7], target[2, 0] = 0.5, 0.1, 0.9, 0.58, 0.42
    expected = {
        "loss/reconstruction": F.mse_loss(rebuilt, clips),
        "loss/entropy": 0.0002 * torch.special.entr(weights).sum(2).mean(),
        "loss/phase": 0.2 * F.cross_entropy(logits, target),
    }
    torch.testing.assert_close({name: task(examples)[name] for name in expected}, expected)
    errors = (rebuilt - clips)[1, 0, 2].square()
    worst = max(errors[y : y + 3, x : x + 3].mean() for y in range(14) for x in range(14))
    torch.testing.assert_close(task.evaluate(examples)["errors"][1], worst)
