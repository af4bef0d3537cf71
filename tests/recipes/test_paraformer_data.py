import functools
import http.server
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import soundfile

import treadle
from treadle.media.audio import read_audio
from treadle.recipes.paraformer.corpus import read_corpus
from treadle.recipes.paraformer.generated import write_corpus
from treadle.recipes.paraformer.settings import Data
from treadle.recipes.paraformer.text import Vocabulary, error_rates

from kit import assert_same, assert_same_run, cli, pause_at

TINY = ["model.width=16", "model.hidden=16", "model.encoder_blocks=1", "batch_size=6", "steps=4", "log_every=1"]


@pytest.fixture
def rows():
    write_corpus(Path("corpus"), {"train": 24})
    return [json.loads(line) for line in Path("corpus/train.jsonl").read_text().splitlines()]


def write(path, rows):
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    return path


def train(path, *more, observers=()):
    return treadle.train("paraformer", [f"data.train={path}", *TINY, *more], observers)


def test_the_default_preset_learns_and_transcribes():
    assert treadle.train("paraformer", ["run_dir=run"]).metrics["val/wer"] < 0.1
    run = treadle.Run("run")
    assert run.evaluate() == pytest.approx(run.metrics)
    write_corpus(Path("new"), {"other": 3, "clips": 20})
    rows = [json.loads(line) for line in Path("new/clips.jsonl").read_text().splitlines()]
    said, heard = [row["target"] for row in rows], list(run.predict("new/clips.jsonl", "out.txt").values())
    assert Path("out.txt").read_text().splitlines() == [f"{r['key']}\t{t}" for r, t in zip(rows, heard, strict=True)]
    assert error_rates(said, heard)["wer"] == run.evaluate(["data.val=new/clips.jsonl"])["val/wer"]
    assert list(run.predict("new/clips", "out.csv").values()) == heard

    joined = np.concatenate([read_audio(Path("new", row["source"])) for row in rows])
    soundfile.write("long.mp3", np.stack([joined, joined], 1), 16000)
    printed = cli("predict", "run", "long.mp3").stdout.splitlines()
    assert error_rates([" ".join(said)], [printed[1].removeprefix("long.mp3,")])["wer"] < 0.25


def test_every_kind_of_manifest_trains_to_the_same_weights(rows):
    Path("corpus/list.txt").write_text(
        "\n".join(Path(write(f"corpus/{n}.jsonl", rows[n : n + 12])).name for n in (0, 12))
    )
    Path("wav.scp").write_text("".join(f"{row['key']}\tcorpus/{row['source']}\r\n" for row in rows), "utf-8-sig")
    Path("text").write_text("\n".join(f"{row['key']}  {row['target']}" for row in reversed(rows)))
    for index, path in enumerate(["corpus/train.jsonl", "corpus/list.txt", "wav.scp", "."]):
        train(path, f"run_dir=run{index}")
        assert_same(treadle.load_weights(f"run{index}"), treadle.load_weights("run0"))


def test_a_resume_is_exact_and_notices_other_audio(rows):
    Path("corpus/list").write_text(
        "\n".join(Path(write(f"corpus/{n}.jsonl", rows[n : n + 8])).name for n in (0, 8, 16))
    )
    more = ["data.splits=2", "batch_length=500", "eval_every=2"]
    train("corpus/list", "run_dir=whole", *more)
    train("corpus/list", "run_dir=broken", *more, observers=pause_at(3))
    train("corpus/list", "run_dir=broken", "workers=1", *more)
    assert_same_run("whole", "broken")
    soundfile.write(first := f"corpus/{rows[0]['source']}", read_audio(Path(first)) / 2, 16000)
    with pytest.raises(treadle.ChangedRunError):
        train("corpus/list", "run_dir=broken", *more)


def test_a_run_gives_its_vocabulary_to_the_next_and_evaluates_without_its_training_data(rows):
    train("corpus/train.jsonl", "run_dir=first")
    train(write("corpus/few.jsonl", rows[:3]), "init_from=first", "run_dir=second")
    train("corpus/few.jsonl", "init_from=first/model.safetensors", "run_dir=third", observers=pause_at(2))
    renewing = "init_from={path: first, exclude: [decoder.embed, decoder.output_layer, ctc]}"
    train("corpus/few.jsonl", renewing, "data.tokens=characters", "run_dir=fourth")
    assets = [treadle.Run(name).assets for name in ("first", "second", "third", "fourth")]
    assert [each["cmvn"] == assets[0]["cmvn"] for each in assets] == [True] * 4
    assert [each["vocabulary"] == assets[0]["vocabulary"] for each in assets] == [True, True, True, False]
    Path("first").rename("moved")
    train("corpus/few.jsonl", "init_from=first/model.safetensors", "run_dir=third")
    assert_same_run("second", "third")
    Path("corpus/train.jsonl").unlink()
    assert "val/cer" in treadle.Run("moved").evaluate(["data.val=corpus/few.jsonl"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": "gone.wav"}, "Cannot read .*gone.wav"),
        ({"source": "train.jsonl"}, "as audio"),
        ({"source": "long.wav"}, "long.wav lasts 60.98 s"),
        ({"source": "empty.wav"}, "empty.wav lasts 0 s"),
        ({"source": "http://127.0.0.1:9/a.wav"}, "data.fetch=true"),
        ({"target": None}, "'target' is None"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(rows, change, message):
    soundfile.write("corpus/long.wav", np.zeros(61 * 16000), 16000)
    soundfile.write("corpus/empty.wav", np.zeros(0), 16000)
    rows[4] |= change
    with pytest.raises(treadle.InputError, match=f"bad.jsonl, line 5.*{message}"):
        train(write("corpus/bad.jsonl", rows))


@pytest.mark.parametrize(
    ("scp", "text", "message"),
    [
        ("a a.wav\nb a.wav", "a x", r"text lacks 'b' \(line 2\)"),
        ("a a.wav", "a x\n\nc y", r"wav.scp lacks 'c' \(line 3\)"),
        ("a a.wav\na b.wav", "a x", "line 2: 'a' is also on line 1"),
        ("a touch ran |", "a x", "Commands are not run"),
    ],
)
def test_bad_kaldi_files_are_reported(scp, text, message):
    Path("wav.scp").write_text(scp)
    Path("text").write_text(text)
    with pytest.raises(treadle.InputError, match=message):
        train("wav.scp")


def test_urls_are_fetched_once_and_on_request(rows):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory="corpus")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        write(
            "urls.jsonl", [row | {"source": f"http://127.0.0.1:{server.server_port}/{row['source']}"} for row in rows]
        )
        try:
            train("urls.jsonl", "data.fetch=true", "run_dir=fetched", observers=pause_at(2))
        finally:
            server.shutdown()
    train("urls.jsonl", "data.fetch=true", "run_dir=fetched")
    train("corpus/train.jsonl", "run_dir=local")
    assert_same(treadle.load_weights("fetched"), treadle.load_weights("local"))


def test_a_relative_path_that_fits_two_folders_is_refused(rows):
    shutil.copytree("corpus/train", "train")
    with pytest.raises(treadle.InputError, match=r"Choose with data\.root"):
        train("corpus/train.jsonl")
    assert train("corpus/train.jsonl", "data.root=corpus").finished


def test_a_runs_own_root_and_transcripts_do_not_bind_new_data(rows):
    for name in ("old", "new"):
        Path(name).mkdir()
        Path(name, "wav.scp").write_text("a train/0001.wav")
        Path(name, "text").write_text(f"a {'ama ' * len(name) if name == 'old' else 'emi'}")
    shutil.copytree("corpus/train", "new/train")
    shutil.copy("corpus/train/0002.wav", "new/train/0001.wav")
    train("corpus/train.jsonl", "run_dir=run", "data.root=corpus", "data.val=old", "data.val_text=old/text")
    run = treadle.Run("run")
    assert run.evaluate() == pytest.approx(run.metrics)
    assert run.evaluate(["data.val=new"]) == run.evaluate(["data.val=new", "data.root=new", "data.val_text=new/text"])


def test_long_files_are_left_out_only_on_request(rows, capsys):
    train("corpus/train.jsonl", "data.max_seconds=1.5", "data.skip_long=true", "data.augment=false")
    long = sum(soundfile.info(f"corpus/{row['source']}").duration > 1.52 for row in rows)
    assert f"Left out {long} utterances" in capsys.readouterr().out


def test_a_token_list_is_kept_and_must_fit_the_language(rows):
    Path("tokens.txt").write_text("\r\n".join("aeioum"))
    assert Vocabulary.read(Path("tokens.txt")).encode("Ami x") == [3, 8, 5, 9]
    Path("other.json").write_text('["<blank>", "<s>", "</s>", "你", "<unk>"]')
    with pytest.raises(treadle.InputError, match="not in the vocabulary"):
        train("corpus/train.jsonl", "data.tokens=other.json")


def test_funasrs_own_samples_agree_between_jsonl_and_scp(real_data, monkeypatch):
    monkeypatch.setattr("treadle.recipes.paraformer.corpus._download", lambda entry, _: Path(entry.audio))
    folder = real_data / "funasr_manifests"
    both = [read_corpus(folder / name, None, Data()) for name in ("train.jsonl", "train_wav.scp")]
    first, second = ([(each.key, each.source.files, each.text) for each in corpus] for corpus in both)
    assert first == second and len(first) == 4
