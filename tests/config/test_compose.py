from pathlib import Path

import pytest

import treadle
from treadle.config.compose import compose, locate
from treadle.config.validate import stages_of
from treadle.units import Interval, seconds

from kit import write_job


def settings_of(*words, extra=""):
    return compose(locate(write_job(extra)), words)


def test_defaults_lists_groups_and_interpolation():
    Path("optimizer").mkdir()
    Path("optimizer/quick.yaml").write_text("name: sgd\nlr: 1e-1\n")
    Path("optimizer/slow.yaml").write_text("name: adam\nlr: 1e-5\n")
    extra = "defaults: [{optimizer: quick}, _self_]\nepochs: 3\nrun_dir: runs/${optimizer.name}-${model.width}\n"
    assert settings_of(extra=extra).optimizer.lr == 0.1
    chosen = settings_of("optimizer=slow", "model.width=4", "steps=9", "optimizer.betas=[0.5, 0.6]", extra=extra)
    assert (chosen.run_dir, chosen.steps, chosen.epochs) == (Path("runs/adam-4"), 9, None)
    assert chosen.optimizer.extra == {"betas": [0.5, 0.6]}
    assert Path.cwd() == Path("job.yaml").absolute().parent


def test_a_file_can_build_on_a_recipe():
    Path("mine.yaml").write_text("defaults:\n  - /classifier/default@_here_\n  - _self_\nbatch_size: 7\n")
    assert compose(locate("mine.yaml")).build == compose(locate("classifier")).build


@pytest.mark.parametrize(
    "text", ["a, b (1).csv", "données é.csv", "[2024] sales", "007", "1.10", "true", "[kg]", r"C:\a\(b)", "a=b"]
)
def test_text_needs_no_inner_quotes(text):
    settings = compose(locate("classifier"), [f"run_dir={text}", f"keep.metric={text}"])
    assert (settings.run_dir, settings.keep.metric) == (Path(text), text)


def test_shorthands_merge_with_their_sections():
    settings = settings_of(
        "optimizer.lr=3e-4",
        "schedule=cosine",
        "freeze=a,b",
        "devices=0,2",
        "ema=0.9",
        extra="optimizer: sgd\nschedule: {warmup: 5}",
    )
    assert (settings.optimizer.name, settings.optimizer.lr) == ("sgd", 3e-4)
    assert (settings.schedule.name, settings.schedule.warmup) == ("cosine", 5)
    assert (settings.freeze, settings.devices, settings.ema["ema"].decay) == (["a", "b"], [0, 2], 0.9)


@pytest.mark.parametrize(
    ("words", "extra", "message"),
    [
        ([], "epocs: 3", "Did you mean 'epochs'"),
        (["epocs=3"], "", "Did you mean 'epochs'"),
        (["+epocs=3"], "", "Did you mean 'epochs'"),
        (["schedule.warmpu=3"], "", "Did you mean 'schedule.warmup'"),
        (["model.widht=3"], "", "Did you mean 'model.width'"),
        (["+model.widht=3"], "", "Did you mean 'model.width'"),
        ([], "stages: [{epocs: 1}]", "stages.0.*Did you mean 'epochs'"),
        (["steps=3"], "stages: [{epochs: 1}]", "Every stage sets its own"),
        (["epochs"], "", "key=value"),
        (["build=kit.biuld"], "", "Did you mean 'build'"),
        ([], "seed: ${nowhere}", "nowhere"),
        ([], "seed: [1", "line 6"),
        ([], "batch_size: 2", "duplicate key"),
    ],
)
def test_mistakes_are_named(words, extra, message):
    with pytest.raises(treadle.InputError, match=message):
        settings_of(*words, extra=extra)


def test_a_shorthand_survives_an_override_of_its_other_keys():
    settings = settings_of(
        "ema=0.9", "ema.evaluate=true", "init_from=a.pt", "init_from.exclude=head", extra="stages: [{}, {ema: 0.5}]"
    )
    assert (settings.init_from[0].path, settings.init_from[0].exclude) == ("a.pt", ["head"])
    assert [(stage.ema["ema"].decay, stage.ema["ema"].evaluate) for stage in stages_of(settings)] == [
        (0.9, True),
        (0.5, True),
    ]


def test_units():
    assert [seconds(text) for text in (90, "90", "1.5m", "1m 30s", "0:01:30", "1 minute 30 secs")] == [90] * 6
    assert [Interval.parse(text) for text in ("5", "epoch", "2 Epochs", "1h")] == [
        *(Interval(5, "step"), Interval(1, "epoch"), Interval(2, "epoch"), Interval(3600, "second"))
    ]
