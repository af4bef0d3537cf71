"""The commands that open each recipe's page, as typed, on files of the names that they use and with fewer steps."""

import json
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from treadle.cli.commands import app
from treadle.config.compose import compose, locate
from treadle.media.video import write_video
from treadle.recipes.ipad import line
from treadle.recipes.paraformer.generated import write_corpus
from treadle.recipes.sylber.generated import utterance

from kit import blocks

HINGED = """<robot name="box">
<link name="body"><visual><geometry><box size="1 1 0.5"/></geometry></visual></link>
<link name="lid"><visual><origin xyz="0 -0.5 0"/><geometry><box size="1 1 0.05"/></geometry></visual></link>
<joint name="hinge" type="revolute"><parent link="body"/><child link="lid"/><origin xyz="0 0.5 0.28"/>
<axis xyz="-1 0 0"/><limit lower="0" upper="1.5"/></joint></robot>"""


def classifier():
    rows = "".join(f"{n % 7},{n % 5},{n % 3}\n" for n in range(60))
    for name in ("wine", "other", "new"):
        Path(f"{name}.csv").write_text("acid,sugar,quality\n" + rows)
    for number in range(20):
        (folder := Path("photos", ("cat", "dog")[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.new("L", (16, 16), 10 * number).save(folder / f"{number}.jpg")
    return ["steps=2"], "predictions.csv"


def paraformer():
    write_corpus(Path(), {"train": 12, "test": 3, "recordings": 2})
    return ["steps=2"], "exported/model.pt"


def ipad():
    machine = line.Line(0)
    for folder in ("demo/test", "faults", "labels"):
        Path(folder).mkdir(parents=True)
    write_video(Path("normal.mp4"), machine.take(0, 200).frames)
    write_video(Path("faults/0.mp4"), (stall := machine.take(1, 4 * line.CYCLE, "stall")).frames)
    shutil.copy("faults/0.mp4", "demo/test/stall.mp4")
    np.save("labels/0.npy", stall.faulty)
    return ["steps=2"], "found/intervals.csv"


def sylber():
    for folder in ("speech", "labelled"):
        Path(folder).mkdir()
        for seed in range(3):
            soundfile.write(f"{folder}/{seed}.wav", utterance(seed)[0], 16000)
    Path("syllables.json").write_text(json.dumps([{"key": n, "syllables": utterance(n)[1]} for n in range(3)]))
    soundfile.write("talk.wav", np.concatenate([utterance(seed)[0] for seed in range(30)]), 16000)
    return ["stages.0.steps=2", "stages.1.steps=1"], "out/codebook.npy"


def famos():
    for folder in ("objects", "other_objects", "scans"):
        Path(folder).mkdir()
        Path(folder, "box.urdf").write_text(HINGED)
    Path("sample.py").write_text(blocks("docs/famos.md", "python")[0])
    runpy.run_path("sample.py")
    shutil.move("reconstruction.npz", "scans")
    return ["steps=1", "batch_size=2", "data.val_objects=2"], "prediction/prediction.urdf"


@pytest.mark.parametrize("files", [classifier, paraformer, ipad, sylber, famos])
def test_the_pages_commands_run(files):
    shorter, result = files()
    for text in blocks(f"docs/{files.__name__}.md", "sh")[0].splitlines():
        program, *words = shlex.split(text, comments=True) or [""]
        if program != "treadle":
            continue
        if words[0] == "train":
            if words[1].endswith("/paper") or len(words) == 2:  # For a GPU, or run at length by other tests.
                assert compose(locate(words[1]), words[2:])
                continue
            staged = ["stages.0.steps=1", "stages.1.steps=1", *shorter[1:]]
            words += staged if words[1].endswith("two_stage") else shorter
        assert not app(words, standalone_mode=False)
    assert Path(result).stat().st_size
