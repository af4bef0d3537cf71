from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import treadle
from treadle.recipes.classifier import build
from treadle.recipes.classifier.model import shift
from treadle.recipes.classifier.predict import predict
from treadle.recipes.classifier.settings import ClassifierSettings

LABELS = np.arange(60) % 2
PIXELS = np.random.default_rng(0).integers(0, 100, (60, 16, 16), dtype=np.uint8)
PIXELS[LABELS == 0, :8] += 150
PIXELS[LABELS == 1, 8:] += 150


def job(path, **data):
    return build(ClassifierSettings(data={"train": path} | data), None)


def write_folder(root, classes=("top", "bottom")):
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        image = Image.fromarray(pixels).resize((16 + index % 3, 16)).convert("RGB" if index % 5 else "L")
        Path(root, classes[label]).mkdir(parents=True, exist_ok=True)
        image.save(Path(root, classes[label], f"{index:02}.{'png' if index % 7 else 'JPG'}"))


def predicted_rows(source):
    predict(treadle.Run(Path("run")), Path(source), Path("out.tsv"))
    return [line.split("\t")[:-1] for line in Path("out.tsv").read_text().splitlines()[1:]]


def test_a_mixed_folder_trains_and_predicts_folders_files_and_arrays():
    write_folder("pictures")
    Path("pictures/README.txt").touch()
    result = treadle.train("classifier", ["data.train=pictures", "run_dir=run", "epochs=20"])
    assert (result.metrics["val/accuracy"], result.metrics["val/constant_accuracy"]) == (1, 0.5)
    rows = predicted_rows("pictures")
    assert len(rows) == 60
    assert all(file.startswith(f"{label}/") for file, label in rows)
    assert predicted_rows("pictures/top/02.png") == [["02.png", "top"]]
    np.savez("new.npz", x=PIXELS[:3])
    assert predicted_rows("new.npz") == [["top"], ["bottom"], ["top"]]
    Path("pictures").rename("moved")
    assert treadle.Run("run").evaluate(["data.val=moved"])["val/accuracy"] == 1
    for setting, message in (("data.image_size=8", "weights are for"), ("data.target=y", "does not apply")):
        with pytest.raises(treadle.InputError, match=message):
            treadle.Run("run").evaluate(["data.val=moved", setting])
    Path("t.csv").touch()
    with pytest.raises(treadle.InputError, match="the model is for images"):
        predicted_rows("t.csv")


def test_an_archive_brings_its_own_validation_set():
    np.savez("a.npz", x_train=PIXELS[:50], y_train=LABELS[:50] + 7, x_test=PIXELS[50:], y_test=LABELS[50:] + 7)
    built = job("a.npz")
    assert built.assets["target"]["classes"] == ["7", "8"]
    assert (len(built.train), built.train.tensors[0].dtype) == (50, torch.uint8)
    np.testing.assert_array_equal(built.val.tensors[0][:, 0], PIXELS[50:])
    assert job("a.npz", image_size=8).val.tensors[0].shape == (10, 1, 8, 8)


def test_copies_of_an_image_stay_on_one_side():
    np.savez("a.npz", x=np.tile(PIXELS, (2, 1, 1)), y=np.tile(LABELS, 2))
    built = job("a.npz")
    trained, held = ({image.tobytes() for image in part.tensors[0].numpy()} for part in (built.train, built.val))
    assert (len(trained), len(held), trained & held) == (48, 12, set())


def test_validation_classes_are_matched_by_name():
    write_folder("train")
    write_folder("val", classes=("Top", "unknown"))
    assert job("train", val="val").val.tensors[1].tolist() == [1] * 30 + [-1] * 30


def test_folders_that_are_not_classes_are_refused():
    write_folder("set/train")
    write_folder("set/test")
    with pytest.raises(treadle.InputError, match="not classes"):
        job("set")
    with pytest.raises(treadle.InputError, match="has no class"):
        job("set/train/top")


def test_shift_moves_by_at_most_one_pixel():
    images = torch.zeros(500, 1, 5, 5, dtype=torch.uint8)
    images[:, :, 2, 2] = 1
    torch.manual_seed(0)
    places = shift(images).nonzero()
    assert places[:, 0].tolist() == list(range(500))
    assert set(map(tuple, places[:, 2:].tolist())) == {(y, x) for y in (1, 2, 3) for x in (1, 2, 3)}


def test_fashion_mnist_is_read_with_its_labels(real_data):
    images, test = (real_data / f"fashion_mnist/{part}-images-idx3-ubyte.gz" for part in ("train", "t10k"))
    pixels, labels = job(images, val=test).val.tensors
    assert pixels.shape == (10_000, 1, 28, 28)
    assert labels.bincount().tolist() == [1000] * 10
