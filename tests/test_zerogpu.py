"""The chain of GPU calls: with a stand-in for the platform, and with the real `spaces` off the platform."""

import os
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import treadle
from treadle.errors import ChangedRunError, InputError, TreadleError
from treadle.zerogpu import train_on_zerogpu

os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
gradio = pytest.importorskip("gradio")
pytest.importorskip("spaces")

from zerogpu_stand_in import Platform, overrun  # noqa: E402


class Regression(treadle.Task):
    def __init__(self, after_step):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.hook = after_step

    def forward(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def after_step(self, step):
        self.hook(step)


def fit(steps=3, after_step=lambda step: None, **settings):
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(40, 4), torch.randn(40, 1))
    return treadle.fit(Regression(after_step), data, data, steps=steps, batch_size=8, device="cpu", **settings)


def one_step(*args, **settings):
    """A call whose time is up at once."""
    return fit(*args, **settings | {"time_limit": 1e-3})


def weights(run_dir):
    return Path(run_dir, "model.safetensors").read_bytes()


def course(chain):
    return [(progress.state, progress.step) for progress in chain]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return weights(fit(run_dir=tmp_path_factory.mktemp("unbroken")).run_dir)


@pytest.fixture
def platform(monkeypatch, unbroken):  # The run in this process spares each fork torch's lazy imports.
    monkeypatch.setitem(sys.modules, "spaces", Platform())
    return sys.modules["spaces"]


def test_importing_loads_neither_torch_nor_spaces():
    code = "import sys, treadle.zerogpu; print({'torch', 'spaces', 'gradio'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_chain_of_forked_calls_equals_an_unbroken_run(platform, unbroken):
    train = train_on_zerogpu(size="xlarge")(one_step)
    assert platform.sizes == ["xlarge"]  # Registered before any call, as the platform needs at launch.
    *earlier, last = train(run_dir="run", workers=2, compile=True)
    assert course([*earlier[:2], last]) == [("training", 1), ("training", 2), ("finished", 3)]
    assert weights("run") == unbroken
    assert "val/loss" in last.metrics and str(last) == "Finished at step 3."


def test_a_visitor_who_leaves_spends_nothing_more(platform):
    chain = train_on_zerogpu(one_step)(run_dir="run")
    assert next(chain).step == 1
    chain.close()
    assert platform.asked == [60]


def test_the_last_of_the_quota_is_used_and_a_wiped_space_goes_on_later(platform, unbroken):
    train = train_on_zerogpu(one_step)
    platform.quota = 120
    chain = list(train(run_dir="run", mirror="copy"))
    assert course(chain) == [("training", 1), ("training", 2), ("paused", 2)]
    assert platform.granted == [60, 20]
    assert "Try again in 5:00:00" in chain[-1].message

    shutil.rmtree("run")
    platform.quota = 1000
    assert course(train(run_dir="run", mirror="copy"))[0][1] == 3
    assert weights("run") == weights("copy") == unbroken


def test_a_mirror_that_is_behind_is_told_to_the_visitor(platform, monkeypatch):
    monkeypatch.setattr("treadle.checkpoint.mirror.BACKOFF", (0, 0))
    Path("copy").write_text("not a folder")
    (progress,) = train_on_zerogpu(fit)(run_dir="run", mirror="copy")
    assert progress.state == "finished" and "mirror is behind" in progress.message


def test_an_illegal_duration_is_halved_down_to_a_floor(platform):
    platform.longest = 200
    assert course(train_on_zerogpu(fit, duration="8m")(run_dir="run")) == [("finished", 3)]
    assert platform.asked == [480, 240, 120]
    platform.longest = 1
    with pytest.raises(InputError, match="refuses even a call of 10 seconds"):
        list(train_on_zerogpu(fit)(run_dir="run"))


@pytest.mark.parametrize(
    ("title", "message"),
    [
        ("ZeroGPU queue timeout", "No GPU was available after 60s"),
        ("ZeroGPU quota exceeded", "You have exceeded your ZeroGPU runs limit. "),
        ("ZeroGPU pending credits exceeded", "You have too many ZeroGPU credits allocated to running tasks."),
        ("ZeroGPU client error", "Expired ZeroGPU proxy token"),
        ("Error", "Space app has reached its GPU limit."),
    ],
)
def test_other_refusals_pause_without_another_try(platform, title, message):
    platform.refusal = gradio.Error(message, title=title)
    (progress,) = train_on_zerogpu(fit)(run_dir="run")
    assert progress.state == "paused" and message in progress.message
    assert len(platform.asked) == 1


def test_an_aborted_call_resumes_from_its_last_save_with_a_wider_margin(platform, unbroken):
    @train_on_zerogpu
    def train(**settings):
        first = not Path("given").exists()
        with Path("given").open("a") as file:
            print(settings["time_limit"], settings["save_every"], file=file)

        def hang(step):
            while first and step == 3 and not Path("run/checkpoints/step-00000002").exists():
                time.sleep(0.01)
            if first and step == 3:
                overrun()

        return fit(after_step=hang, **settings | {"save_every": 1})

    chain = list(train(run_dir="run"))
    assert course(chain) == [("training", 2), ("finished", 3)]
    assert "aborted" in chain[0].message
    assert weights("run") == unbroken
    limits, intervals = zip(*map(str.split, Path("given").read_text().splitlines()), strict=True)
    assert 60 > float(limits[0]) > float(limits[1]) and intervals[0] == "12.00s"


@pytest.mark.parametrize("end", [lambda: time.sleep(600), lambda: os._exit(1)], ids=["deadline", "crash"])
def test_calls_that_never_save_end_the_chain(platform, end):
    with pytest.raises(TreadleError, match="3 GPU calls in a row ended without a checkpoint"):
        list(train_on_zerogpu(lambda **_: end(), duration=1)(run_dir="run"))
    assert platform.granted == [1, 1, 1]


def test_our_errors_reach_the_caller_whole(platform):
    train = train_on_zerogpu(fit)
    with pytest.raises(InputError, match="Did you mean 'epochs'"):
        list(train(run_dir="run", epocs=3))
    list(train(run_dir="run"))
    with pytest.raises(ChangedRunError, match="seed"):
        list(train(run_dir="run", seed=5))
    with pytest.raises(InputError, match=r"must return what treadle\.fit returns"):
        list(train_on_zerogpu(lambda **_: None)(run_dir="run"))


def test_a_bug_is_not_retried(platform):
    with pytest.raises(gradio.Error, match="ZeroDivisionError"):
        list(train_on_zerogpu(lambda **_: 1 / 0)(run_dir="run"))
    assert len(platform.asked) == 1


def test_bad_arguments_are_refused(platform, monkeypatch):
    for arguments in ({"duration": "soon"}, {"duration": "1d"}, {"duration": 0.5}, {"budget": 0}):
        with pytest.raises(InputError, match="duration"):
            train_on_zerogpu(fit, **arguments)
    with pytest.raises(InputError, match="sets time_limit"):
        list(train_on_zerogpu(fit)(run_dir="run", time_limit=5))
    monkeypatch.setitem(sys.modules, "spaces", None)
    with pytest.raises(InputError, match=r"treadle\[zerogpu\]"):
        train_on_zerogpu(fit)


def test_a_recipe_takes_overrides(platform):
    Path("rows.csv").write_text("x,y\n" + "".join(f"{k / 7},{'ab'[k > 30]}\n" for k in range(60)))
    chain = train_on_zerogpu("classifier")("data.train=rows.csv", "data.target=y", "steps=4", run_dir="a, b")
    assert course(chain) == [("finished", 4)]
    assert Path("a, b/model.safetensors").exists()


def test_off_the_platform_the_budget_pauses_and_the_same_call_resumes(unbroken):
    train = train_on_zerogpu(fit, duration=1, budget=1)
    assert course(train(3, lambda step: time.sleep(1), run_dir="run")) == [("training", 1), ("paused", 1)]
    assert list(train_on_zerogpu(fit)(run_dir="run"))[-1].state == "finished"
    assert weights("run") == unbroken


def test_off_the_platform_an_error_of_the_users_is_not_taken_for_a_refusal():
    def train(**settings):
        raise OSError("Disk quota exceeded")

    with pytest.raises(OSError, match="Disk quota exceeded"):
        list(train_on_zerogpu(train)(run_dir="run"))


def test_the_example_space_trains_and_offers_its_weights(platform, monkeypatch):
    monkeypatch.setenv("MIRROR", "copy")
    app = runpy.run_path(str(Path(__file__).parents[1] / "examples/zerogpu_space/app.py"))
    assert isinstance(app["demo"], gradio.Blocks)
    status, file = list(app["on_click"](1, 0.01))[-1]
    assert "Finished" in status and "accuracy" in status
    assert Path(file).read_bytes() == next(Path("copy").glob("*/model.safetensors")).read_bytes()
    with pytest.raises(gradio.Error, match="epochs"):
        list(app["on_click"](-1, 0.01))
