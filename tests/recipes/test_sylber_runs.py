"""Whole runs: both stages, users' files, pretrained encoders and prediction."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import treadle
from treadle.config.compose import compose, locate
from treadle.recipes.sylber import build, job
from treadle.recipes.sylber.corpus import read_corpus
from treadle.recipes.sylber.encoders import make_encoder
from treadle.recipes.sylber.frames import HOP, RATE
from treadle.recipes.sylber.generated import utterance
from treadle.recipes.sylber.references import References
from treadle.recipes.sylber.settings import Model
from treadle.recipes.sylber.task import Sylber

import kit
from kit import assert_same, checkpoint, rows

SMALL = ["model.width=16", "model.layers=2"]
SHORT = ["stages.0.steps=3", "stages.1.steps=4", "batch_size=4", "log_every=1", "save_every=1", "keep=9", "quiet=true"]
TINY = {
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "conv_dim": [8] * 7,
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Eight recordings of unequal lengths, with their syllables."""
    home, entries = tmp_path_factory.mktemp("sylber"), []
    for number in range(8):
        samples, syllables = utterance(number)
        syllables = syllables[: 3 + number // 2]
        (path := home / "speech" / "ab"[number % 2] / f"u.{number}.flac").parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, samples[: int(syllables[-1][1] * RATE)], RATE)
        entries.append({"file_name": path.name, "syllables": syllables})
    (home / "syllables.json").write_text(json.dumps(entries))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_CACHE", str(home / "cache"))
        yield home


def arguments(home, run, *overrides, model=SMALL):
    data = [f"data.train={home}/speech", f"data.val={home}/speech/a", f"data.syllables={home}/syllables.json"]
    return [f"run_dir={run}", *SHORT, *model, *data, "data.mix_prob=0.5", *overrides]


def train(home, run, *overrides, **keywords):
    return treadle.train("sylber", arguments(home, run, *overrides, **keywords))


def job_of(*overrides):
    return build(compose(locate("sylber"), [*SMALL, *overrides]), None)


@pytest.fixture(scope="module")
def run(home):
    train(home, home / "run")
    return home / "run"


def part(run, step, name):
    weights = treadle.load_weights(checkpoint(run, step))
    return {key.removeprefix(f"{name}."): value for key, value in weights.items() if key.startswith(f"{name}.")}


def test_the_default_preset_learns_generated_syllables(monkeypatch):
    monkeypatch.setattr(job, "_GENERATED_TRAIN", range(40))
    monkeypatch.setattr(job, "_GENERATED_VAL", range(1000, 1012))
    steps = ["stages.0.steps=90", "stages.1.steps=10", "data.crop=1", "model.width=32", "model.layers=3"]
    metrics = treadle.train("sylber", ["run_dir=run", "quiet=true", *steps]).metrics
    assert metrics["val/r_value"] > 0.7 and metrics["val/syllable_purity"] > 0.2


def test_the_teacher_is_frozen_within_a_stage_and_renewed_between(run):
    assert_same(part(run, 1, "teacher"), part(run, 3, "teacher"))
    assert_same(part(run, 7, "teacher"), part(run, 3, "student"))
    for name, key in (("student", "outlet.weight"), ("thresholds", "norms")):
        assert len({part(run, step, name)[key].sum().item() for step in range(1, 8)}) == 7
    assert [row["step"] for row in rows(run, "val/r_value")] == [3, 7]


def test_a_moving_teacher_starts_from_the_initial_weights(home, run):
    train(home, "run", f"init_from={run}", "model.teacher_decay=0.75", "stages=[{steps: 1}]", "micro_batch=1")
    first, student = part(run, 7, "student"), part("run", 1, "student")
    expected = {name: 0.75 * first[name] + 0.25 * student[name] for name in first}
    torch.testing.assert_close(part("run", 1, "teacher"), expected)


def test_a_kill_in_stage_2_resumes_exactly(home, run):
    def doomed():
        after_step = Sylber.after_step

        def dying(task, step):
            if step == 7:
                kit.wait_for(lambda: 5 in kit.saved_steps("run"))
                os.kill(os.getpid(), signal.SIGKILL)
            after_step(task, step)

        Sylber.after_step = dying
        train(home, "run")

    assert kit.status(kit.start(doomed)) == -signal.SIGKILL and max(kit.saved_steps("run")) in (5, 6)
    train(home, "run")
    kit.assert_same_run("run", run)
    assert rows("run") == rows(run)


def test_validation_moves_nothing(home, run):
    train(home, "run", "eval_every=1")
    kit.assert_same_run("run", run)
    metrics = treadle.Run(run).evaluate(["data.train=gone"])
    assert metrics == pytest.approx({name: rows(run)[-1][name] for name in metrics})
    assert {"val/precision", "val/recall", "val/f1", "val/segments_per_second", "val/cluster_purity"} < metrics.keys()


def test_a_skipped_step_moves_nothing(home, monkeypatch):
    forward = Sylber.forward

    def poisoned(task, batch):
        return forward(
            task, batch._replace(noisy=batch.noisy / 0) if task.current_step == 5 and task.training else batch
        )

    monkeypatch.setattr(Sylber, "forward", poisoned)
    train(home, "run", "model.teacher_decay=0.5")
    assert_same(*(treadle.load_weights(checkpoint("run", step)) for step in (5, 6)))
    assert not part("run", 6, "teacher")["outlet.weight"].equal(part("run", 7, "teacher")["outlet.weight"])


def test_ranks_and_cuts_change_neither_the_teacher_nor_the_thresholds(home):
    common = ["model.teacher_decay=0.5", "model.norm_decay=0.5", "optimizer.eps=1e-2"]
    train(home, "whole", *common)
    kit.cli("train", "sylber", *arguments(home, "ranks", *common, "devices=2", "micro_batch=1"))
    torch.testing.assert_close(treadle.load_weights("ranks"), treadle.load_weights("whole"), rtol=1e-3, atol=1e-4)
    assert rows("ranks")[-1] == pytest.approx(rows("whole")[-1] | {"padding": rows("ranks")[-1].get("padding")}, 1e-3)


def test_weighted_manifests_with_given_segments(home):
    Path("one.txt").write_bytes(b"\xef\xbb\xbfa/u.0\r\n\r\n a\\u.2.flac \r\n")
    Path("two.txt").write_text("u.1\n")
    Path("segments/a").mkdir(parents=True)
    for tag, spans in {"a/u.0": [[2, 9], [9, 20]], "a/u.2": [], "u.1": [[5.0, 30.0]]}.items():
        np.save(f"segments/{tag}.npy", np.array(spans))
    data = ["data.train=[[3, one.txt], [1, two.txt]]", f"data.audio=[{home}/speech, {home}/speech/b]"]
    data += ["data.val=[one.txt, two.txt]", "data.segments=segments"]
    made = job_of(*data)
    assert [made.train[index].spans.tolist() for index in range(3)] == [[[2, 9], [9, 20]], [], [[5, 30]]]
    assert (made.train.order(0, None)(np.arange(2000)) == 2).mean() == pytest.approx(0.25, abs=0.03)
    train(home, "run", *data, f"data.noise={home}/speech/b")
    np.save("segments/u.1.npy", [[5, 31]])
    with pytest.raises(treadle.ChangedRunError, match="other contents"):
        train(home, "run", *data, f"data.noise={home}/speech/b")


def test_without_a_validation_set_some_audio_is_held_out(home):
    made = job_of(f"data.train={home}/speech")
    held = made.val[0].clean
    assert (len(made.train), len(made.val)) == (7, 1)
    assert not any(np.array_equal(made.train[index].clean, held) for index in range(7))


@pytest.mark.parametrize(
    ("spans", "cause"),
    [
        ([[0.12, 0.4]], "perhaps in seconds"),
        ([1, 2, 3], r"shape \(3,\)"),
        ([[0, 9], [8, 12]], "overlap"),
        ([[-1, 9]], "negative"),
        ([[0, 9000]], "ends at frame 9000"),
        ({"segments": [[0, 1]]}, "pickled"),
        (None, "No such file"),
    ],
)
def test_bad_segments_are_named(home, spans, cause):
    if spans is not None:
        np.save("u.0.npy", np.array(spans))
    with pytest.raises(treadle.InputError, match=f"u.0.npy.*{cause}"):
        read_corpus(home / "speech/a/u.0.flac", segments=Path())


def test_bad_audio_and_settings_are_named(home):
    Path("tags.txt").write_text("a/u.0\nmissing\n")
    Path("blank.txt").write_text("\n")
    soundfile.write("empty.wav", np.zeros(9), RATE)
    soundfile.write("silent.wav", np.zeros(RATE), RATE)
    for cause, overrides in {
        "tags.txt, line 2: there is no audio for 'missing'": ["data.train=tags.txt", f"data.audio={home}/speech"],
        "blank.txt is empty": ["data.train=blank.txt"],
        "1 manifests, but there are 2 folders": ["data.train=tags.txt", "data.audio=[a, b]"],
        "shorter than one frame.*empty.wav": ["data.train=empty.wav"],
        "no segments at all": ["data.train=silent.wav"],
        "no entry for 'silent'": [
            "data.train=silent.wav",
            "data.val=silent.wav",
            f"data.syllables={home}/syllables.json",
        ],
        "data.segments needs data.train": ["data.segments=x"],
        "model.width is the small encoder's": ["model.encoder=x"],
    }.items():
        with pytest.raises(treadle.InputError, match=cause):
            job_of(*overrides)
    with pytest.raises(treadle.InputError, match=r"data\.train"):
        compose(locate("sylber/paper"))
    assert compose(locate("sylber/paper"), ["data.train=x"]).model.layers == 9


def test_references_in_each_layout():
    def read(text, tag="x/a"):
        Path("true.json").write_text(text)
        return References(Path("true.json")).of(tag, 100)

    named = {"file_name": "dev/x/a.flac", "syllables": [{"start": "0.5", "end": 1, "label": "B AA1"}]}
    brief, other = {"key": "a", "syllables": [[0.5, 1, "B AA1"]]}, {"source": "y/a.wav", "syllables": []}
    for value in ([named, other], {"0": named}, {"x/a": {"syllables": brief["syllables"]}}, brief):
        assert read(json.dumps(value, indent=1)) == [(0.5, 1, "B AA1")]
    assert read(f"\n{json.dumps(other)}\n\n{json.dumps(named)}\n") == [(0.5, 1, "B AA1")]
    for cause, text in {
        "line 2, is not JSON": "{}\n{,",
        r"several entries .*\(line 1, line 3\)": f"{json.dumps(brief)}\n\n{json.dumps(brief)}",
        "entry 1: give a 'file_name'": '[{"key": "a", "syllables": [[2, 1]]}]',
        "times in seconds": '{"key": "a", "syllables": [[500, 1000]]}',
    }.items():
        with pytest.raises(treadle.InputError, match=cause):
            read(text)


def saved_model(kind, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **TINY, **changes))
    model.save_pretrained("model")
    return model.eval()


def assert_encodes_like(encoder, model, layers):
    """Each row of a padded batch is what transformers' whole model gives for that row alone."""
    frames, samples = torch.tensor([12, 7]), torch.randn(2, 13 * HOP)
    if model.config.do_stable_layer_norm:
        model.encoder.layers = model.encoder.layers[:layers]
    with torch.no_grad():
        found = encoder.eval()(samples, frames)
        for row, count in enumerate(frames):
            alone = model(samples[None, row, : (count + 1) * HOP], output_hidden_states=True)
            expected = alone.last_hidden_state if model.config.do_stable_layer_norm else alone.hidden_states[layers]
            torch.testing.assert_close(found[row, :count], expected[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "changes"), [("hubert", {}), ("wav2vec2", {"feat_extract_norm": "layer", "do_stable_layer_norm": True})]
)
def test_a_pretrained_encoder_is_cut_and_ignores_padding(kind, changes):
    model = saved_model(kind, **changes)
    assert_encodes_like(make_encoder(Model(encoder="model", layers=2), None)[0], model, 2)
    with pytest.raises(treadle.InputError, match="has only 3"):
        make_encoder(Model(encoder="model", layers=4), None)


@pytest.mark.parametrize("lightning", [False, True])
def test_a_file_in_the_published_layout_loads_whole_or_not_at_all(lightning):
    model = saved_model("hubert")
    torch.nn.init.normal_(model.encoder.pos_conv_embed.conv.parametrizations.weight.original0)
    old = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    state = {re.sub("|".join(old), lambda m: old[m[0]], name): value for name, value in model.state_dict().items()}
    wrapped = {"state_dict": {f"net.speech_model.{name}": value for name, value in model.state_dict().items()}}
    torch.save(wrapped if lightning else state, "sylber.ckpt")
    assert_encodes_like(make_encoder(Model(encoder="model", weights="sylber.ckpt"), None)[0], model, 3)
    torch.save({name: value for name, value in state.items() if "projection.bias" not in name}, "sylber.ckpt")
    with pytest.raises(treadle.InputError, match=r"lacks.*feature_projection\.projection\.bias"):
        make_encoder(Model(encoder="model", weights="sylber.ckpt"), None)


def test_a_run_outlives_its_pretrained_model_and_exports_in_the_published_layout(home):
    model = saved_model("hubert", mask_time_prob=0.0)
    metrics = train(home, "run", model=["model.encoder=model"]).metrics
    assert rows("run")[0]["lr"] <= 1e-4
    shutil.rmtree("model")
    run = treadle.Run("run")
    assert run.evaluate()["val/loss"] == pytest.approx(metrics["val/loss"])
    assert np.load(run.predict(home / "speech/a/u.0.flac") / "u.0.syllables.npy").shape[1] == 16
    run.export("sylber.safetensors", module="student.net")
    model.load_state_dict(treadle.read_weights("sylber.safetensors"))
    with pytest.raises(treadle.InputError, match=r"cannot load '\./gone'"):
        make_encoder(Model(encoder="./gone"), None)


def test_wav2vec2_base_gets_thresholds_of_its_own(home):
    name = "facebook/wav2vec2-base-960h"
    try:
        model = transformers.Wav2Vec2Model.from_pretrained(name).eval()
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    overrides = [f"model.encoder={name}", "model.layers=2", f"data.train={home}/speech/a", "data.crop=0.8"]
    made = build(compose(locate("sylber"), overrides), None)
    assert_encodes_like(made.task.student, model, 2)
    values = made.task(made.collate([made.train.crop(number, 0.5) for number in range(len(made.train))]))
    assert values["loss"].isfinite() and made.task.thresholds.norms[0] == pytest.approx(
        float(values["speech_norm"] / values["speech"]), rel=1e-3
    )
    assert float(values["segments_per_second"]) == pytest.approx(float(values["first_segments_per_second"]), rel=0.3)


def test_predictions_agree_with_validation_and_with_each_other(home, run):
    folder = treadle.Run(run).predict(home / "speech/a", "out")
    total = 0
    for path in sorted(folder.glob("*.json")):
        about, grid = json.loads(path.read_text()), path.with_suffix(".TextGrid").read_text()
        intervals = re.findall(r'xmin = (\S+)\s+xmax = (\S+)\s+text = "(.*)"', grid)
        times = [float(time) for interval in intervals for time in interval[:2]]
        assert times[0] == 0 and times[1:-1:2] == times[2::2] and times[-1] == about["duration"]
        assert [[float(a), float(b)] for a, b, text in intervals if text] == about["segments"]
        assert f"intervals: size = {len(intervals)}\n" in grid
        assert np.load(path.with_suffix(".npy")).shape == (len(about["segments"]), 40)
        assert (np.array(Image.open(path.with_suffix(".png")).convert("RGB")) == (213, 94, 0)).all(2).any()
        total += len(about["segments"])
    seconds = read_corpus(home / "speech/a").frames.sum() / 50
    assert total / seconds == pytest.approx(rows(run)[-1]["val/segments_per_second"])


def test_tokens_are_the_nearest_centres_and_a_codebook_can_be_used_again(home, run, monkeypatch):
    monkeypatch.setattr("treadle.recipes.sylber.predictor.PICTURES", 0)
    treadle.Run(run).predict(home / "speech", "all", ["model.tokens=5"])
    treadle.Run(run).predict(home / "speech/b/u.7.flac", "one", ["model.codebook=all/codebook.npy"])
    distances = np.linalg.norm(np.load("one/u.7.syllables.npy")[:, None] - np.load("all/codebook.npy"), axis=2)
    for folder in ("all/b", "one"):
        assert json.loads(Path(folder, "u.7.syllables.json").read_text())["tokens"] == distances.argmin(1).tolist()
    with pytest.raises(treadle.InputError, match="Ask for fewer"):
        treadle.Run(run).predict(home / "speech/b/u.7.flac", "one", ["model.tokens=5000"])


def test_odd_recordings_are_predicted_and_their_neighbours_survive(home, run):
    samples = soundfile.read(home / "speech/a/u.0.flac")[0]
    soundfile.write("$x^{$ 語.wav", np.stack([samples, samples], 1) / 20, RATE, "FLOAT")
    soundfile.write("plain.wav", samples, RATE)
    soundfile.write("empty.wav", np.zeros(0), 44100)
    Path("plain.TextGrid").write_text("mine")
    treadle.Run(run).predict(".", ".")
    quiet, empty, plain = (json.loads(path.read_text())["segments"] for path in sorted(Path().glob("*.json")))
    assert quiet == plain != [] == empty and np.load("empty.syllables.npy").shape == (0, 40)
    assert Path("plain.TextGrid").read_text() == "mine"
    with pytest.raises(treadle.InputError, match="give -o a folder"):
        treadle.Run(run).predict("plain.wav", "out.json")
