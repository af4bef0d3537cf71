import csv
import shutil
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import treadle
from treadle.config.compose import compose, locate
from treadle.media.frames import Frame
from treadle.media.video import write_video
from treadle.recipes.ipad import build
from treadle.recipes.ipad.exam import auc
from treadle.recipes.ipad.line import CYCLE, Line
from treadle.recipes.ipad.predict import score
from treadle.recipes.ipad.scoring import Calibration

from kit import assert_same, assert_same_run, pause_at

TINY = ["data.size=[24,32]", "model.width=8", "model.depths=[1,1]", "model.decoder=[16]", "model.frames=4"]
TINY += ["model.mem_dim=64", "model.phases=16", "model.region=6", "quiet=true"]
FAULTS = ["stall", "missing"]


@pytest.fixture(scope="module", autouse=True)
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ipad")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_CACHE", str(folder / "cache"))
        yield folder


@pytest.fixture(scope="module")
def trained(home):
    """A run on one uncut video file."""
    line = Line(3, (48, 64))
    write_video(home / "normal.mp4", line.take(0, 10 * CYCLE).frames)
    for name in ("test", "labels"):
        (home / name).mkdir()
    for fault in FAULTS:
        take = line.take(1, 4 * CYCLE, fault)
        write_video(home / f"test/{fault}.mp4", take.frames)
        np.save(home / f"labels/{fault}.npy", take.faulty)
    data = [f"data.train={home}/normal.mp4", f"data.test={home}/test", f"data.labels={home}/labels"]
    treadle.train("ipad", [*TINY, *data, "steps=150", "optimizer.lr=1e-2", f"run_dir={home}/run"])
    return treadle.Run(home / "run")


def write_device(lengths=(9, 10, 11)):
    """IPAD's layout, with labels that mark each test video's first frames."""
    random = np.random.default_rng(0)
    for part in ("training", "testing"):
        for video, length in enumerate(lengths, 1):
            (folder := Path(f"set/S01/{part}/frames/{video:02}")).mkdir(parents=True)
            for index in range(length):
                Image.fromarray(random.integers(256, size=(10, 12, 3), dtype=np.uint8)).save(folder / f"{index}.jpg")
    Path("set/S01/test_label").mkdir()
    labels = [np.arange(length) < video for video, length in enumerate(lengths, 1)]
    for video, each in enumerate(labels, 1):
        np.save(f"set/S01/test_label/{video:03}.npy", each.astype(float))
    return [each.tolist() for each in labels]


DEVICE = [*TINY, "data.root=set", "data.device=S01"]


def job(*overrides):
    return build(compose(locate("ipad"), overrides), None)


def labels_of(built):
    return [trial.faulty.tolist() for trial in built.task.exam.trials]


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_a_short_run_on_uncut_footage_finds_the_faults(trained):
    metrics = trained.metrics
    assert metrics["val/auc"] > max(0.85, metrics["val/frame_difference_auc"], metrics["val/mean_frame_auc"])
    assert metrics["val/phase_accuracy"] > 0.6
    assert trained.evaluate() == metrics


def test_predict_needs_only_the_final_weights_and_scores_as_validation_does(trained, home):
    Path("copy").mkdir()
    for name in ("model.safetensors", "model.json"):
        shutil.copy(trained.path / name, "copy")
    rows = []
    for fault in FAULTS:
        source = shutil.copy(home / f"test/{fault}.mp4", f"$_{fault}^$.mp4")
        rows += table(treadle.Run("copy").predict(source, fault) / "scores.csv")
    faulty = np.concatenate([np.load(home / f"labels/{fault}.npy") for fault in FAULTS])
    scores, flagged = (np.array([float(row[name]) for row in rows]) for name in ("score", "flagged"))
    assert auc(scores, faulty) == pytest.approx(trained.metrics["val/auc"], abs=1e-3)
    assert flagged[faulty].mean() == trained.metrics["val/recall"]
    assert (rows[50]["frame"], rows[50]["seconds"]) == ("50", "2.0000")
    peak = max(table("stall/intervals.csv"), key=lambda row: float(row["peak_score"]))
    assert peak["cause"] == "timing" and faulty[int(peak["peak_frame"])]
    assert all(np.asarray(Image.open(f"stall/{name}.png")).std() > 10 for name in ("scores", "worst"))


def test_predict_sets_the_threshold_again_for_other_settings(trained, home):
    write_video(Path("new.mp4"), Line(3, (48, 64)).take(5, 40).frames)
    rows = table(trained.predict("new.mp4", "out", ["model.period_window=0", "model.false_alarms=0.5"]) / "scores.csv")
    assert {row["timing"] for row in rows} == {""}
    assert all(int(row["flagged"]) for row in rows if float(row["score"]) > 0.1)


def test_another_frame_rate_is_refused_unless_it_is_only_stated(trained, home):
    write_video(Path("fast.mp4"), Line(3, (48, 64)).take(5, 40).frames, rate=50)
    with pytest.raises(treadle.InputError, match=r"fast.mp4 has 50 frames a second, not 25"):
        trained.predict("fast.mp4", "out")
    assert len(table(trained.predict("fast.mp4", "out", ["data.any_rate=true"]) / "scores.csv")) == 40


def test_predict_refuses_bad_input_and_writes_no_file(trained, home):
    write_device((3, 9))
    Path("set/S01/testing/frames/02/8.jpg").write_bytes(b"oops")
    for source, output, message in [
        (home / "test", "out", "holds 2 videos"),
        ("set/S01/testing/frames/01", "out", "has 3 frames"),
        ("set/S01/testing/frames/02", "out", "8.jpg"),
        ("set/S01/training/frames/02", "set/S01/training/frames/02", "within the input"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            trained.predict(source, output)
    assert not list(Path("out").iterdir())


def test_scoring_holds_no_more_for_a_longer_video(monkeypatch):
    monkeypatch.setattr("treadle.recipes.ipad.predict.PIXELS_PER_PASS", 2**17)
    task, peaks = job(*TINY, "data.period=video").task.eval(), []
    for length in (200, 800):
        stream = (Frame(index, None, np.zeros((1, 24, 32), np.uint8)) for index in range(length))
        tracemalloc.start()
        assert sum(1 for _ in score(task, Calibration(0, 1, 0, 1), stream, "")) == length
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 600 * 24 * 32 / 2


def test_a_paused_run_predicts_and_resumes_exactly_and_its_threshold_outlives_the_footage():
    write_device()
    overrides = [*DEVICE, "steps=6", "log_every=1", "model.drop_path=0.3"]
    whole = treadle.train("ipad", [*overrides, "run_dir=whole"])
    treadle.train("ipad", [*overrides, "run_dir=run"], observers=pause_at(3))
    assert len(table(treadle.Run("run").predict("set/S01/testing/frames/01") / "scores.csv")) == 9
    treadle.train("ipad", [*overrides, "run_dir=run"])
    assert_same_run("run", "whole")
    assert treadle.Run("run").metrics == treadle.Run("whole").metrics

    shutil.rmtree("set/S01/training")
    new = ["data.test=set/S01/testing/frames", "data.labels=set/S01/test_label"]
    metrics = treadle.Run("run").evaluate(new)
    assert metrics.items() <= whole.metrics.items() and {"val/auc", "val/threshold"} < metrics.keys()
    with pytest.raises(treadle.InputError, match="needed to set a threshold"):
        treadle.Run("run").evaluate([*new, "model.region=2"])


def test_lora_moves_to_another_machine_and_leaves_the_encoder_as_it_was(trained):
    write_device()
    overrides = [*DEVICE, "data.colour=false", "model.lora_rank=2", "steps=3", "run_dir=run"]
    with pytest.raises(treadle.InputError, match="init_from"):
        treadle.train("ipad", overrides)
    treadle.train("ipad", [*overrides, f"init_from={trained.path}"])
    before, after = trained.weights(), treadle.Run("run").weights()
    encoder = [name for name in before if ".encoder." in name]
    assert_same([after[name] for name in encoder], [before[name] for name in encoder])
    assert all(after[name].any() for name in after.keys() - before.keys())
    assert not after["model.memory.slots"].equal(before["model.memory.slots"])
    assert treadle.Run("run").assets["scene"]["mean_frame"] != trained.assets["scene"]["mean_frame"]


def test_both_label_layouts_and_files_that_are_off_by_one():
    labels = write_device()
    built = job(*DEVICE)
    assert labels_of(built) == labels and built.train[0]["frames"].shape == (4, 3, 24, 32)
    np.save("set/S01/test_label/001.npy", labels[0][:-1])
    np.save("set/S01/test_label/002.npy", [*labels[1], True])
    built = job(*DEVICE)
    assert labels_of(built) == labels and sum("The last label" in note for note in built.notes) == 2
    shutil.rmtree("set/S01/test_label")
    np.save("set/frame_labels_S01.npy", np.concatenate(labels)[None].astype(np.int8))
    assert labels_of(job(*DEVICE)) == labels


def relabel(values):
    return lambda: np.save("set/S01/test_label/002.npy", values)


@pytest.mark.parametrize(
    ("spoil", "overrides", "message"),
    [
        (relabel(np.zeros(8)), [], "002.npy has 8 labels, and .*02 has 10 frames"),
        (relabel(np.arange(10)), [], "label 2 at frame 2"),
        (relabel(np.zeros((10, 2))), [], r"shape \(10, 2\)"),
        (relabel(np.array([{}] * 10)), [], "002.npy cannot be read"),
        (lambda: Path("set/S01/test_label/002.npy").write_bytes(b""), [], "002.npy cannot be read"),
        (lambda: Path("set/S01/test_label/002.npy").unlink(), [], "no labels for .*02"),
        (lambda: shutil.rmtree("set/S01/test_label"), [], "has no labels"),
        (lambda: Path("set/S01/training/frames/01/4.jpg").unlink(), [], "01 lacks frame 4"),
        (None, ["data.device=S1"], "Did you mean 'S01'"),
        (None, ["data.device=null"], "Set data.device to one of S01"),
        (None, ["data.val=set/S01/testing/frames"], "both held-out and test"),
        (None, ["model.frames=10"], "01 has 9 frames"),
        (None, ["eval_batches=2"], "every frame"),
    ],
)
def test_bad_input_is_named(spoil, overrides, message):
    write_device()
    if spoil:
        spoil()
    with pytest.raises(treadle.InputError, match=message):
        job(*DEVICE, *overrides)


def test_the_small_preset_reads_ped2(real_data):
    for part in ("training", "testing"):
        with tarfile.open(real_data / f"ucsd_ped2/{part}.tar.gz") as archive:
            archive.extractall("ped2", filter="data")
    exam = build(compose(locate("ipad/small"), ["data.root=ped2"]), None).task.exam
    assert (exam.scene.period, exam.scene.shape) == (None, (1, 64, 96))
    assert sum(trial.faulty.sum() for trial in exam.trials) == 1648
