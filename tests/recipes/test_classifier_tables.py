import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import treadle
from treadle.recipes.classifier import build
from treadle.recipes.classifier.predict import predict
from treadle.recipes.classifier.settings import ClassifierSettings

ROWS = 200
RNG = np.random.default_rng(0)
SIZE, NOISE = RNG.normal(size=(2, ROWS)).round(4)
CITY = RNG.choice(["Zürich", "Oslo", "Lima"], ROWS)
PRICE = (1e9 + 100 * SIZE + 200 * (CITY == "Oslo")).round(2)
KIND = np.where(PRICE > 1e9 + 100, "Dear", "=cheap")
TABLE = {"size": SIZE, "noise": NOISE, "city": CITY, "y": KIND}


def write(path="t.csv", base=TABLE, **changed):
    columns = {key: values for key, values in (base | changed).items() if values is not None}
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return Path(path)


def job(path, assets=None, **data):
    return build(ClassifierSettings(data={"train": path, "target": "y"} | data), assets)


def train(path, *overrides):
    return treadle.train("classifier", [f"data.train={path}", "data.target=y", "run_dir=run", *overrides])


def predictions(path):
    predict(treadle.Run(Path("run")), path, Path("out.csv"))
    with Path("out.csv").open(encoding="utf-8") as file:
        return [row["prediction"] for row in csv.DictReader(file)]


def names(built):
    return [feature["name"] for feature in built.assets["features"]]


def assert_same_data(one, other):
    for part in ("train", "val"):
        torch.testing.assert_close(getattr(one, part).tensors, getattr(other, part).tensors, rtol=0, atol=0)


def test_classification_learns_and_predicts_from_the_run_folder_alone():
    result = train(write())
    assert result.metrics["val/accuracy"] >= 0.9
    assert result.metrics["val/constant_accuracy"] == pytest.approx((KIND == "=cheap").mean(), abs=0.03)
    Path("t.csv").unlink()
    predicted = predictions(write("new.csv"))
    assert np.mean(np.array(predicted) == np.where(KIND == "Dear", "Dear", "'=cheap")) >= 0.95

    recased = {"extra": KIND, "CITY": np.char.upper(CITY), "Noise ": NOISE, "Size": SIZE}
    assert predictions(write("recased.csv", recased)) == predicted
    odd = {"size": [3, "NA", "inf"], "noise": [0, 0, 0], "city": ["Rome", "", "Oslo"]}
    assert predictions(write("odd.csv", odd)) == ["Dear", "'=cheap", "Dear"]
    with pytest.raises(treadle.InputError, match="no column 'size'"):
        predictions(write("short.csv", size=None))
    with pytest.raises(treadle.InputError, match="is the input"):
        predictions(Path("out.csv"))


def test_regression_reports_and_predicts_in_the_targets_units():
    result = train(write(y=PRICE), f"data.val={write('val.csv', y=PRICE)}")
    errors = np.array(predictions(Path("val.csv")), float) - PRICE
    assert result.metrics["val/constant_rmse"] == pytest.approx(PRICE.std(), rel=1e-4)
    assert result.metrics["val/rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=0.1)
    assert result.metrics["val/rmse"] < 0.15 * PRICE.std()


def test_eval_needs_no_training_file_and_says_that_unknown_classes_count_as_wrong(caplog):
    val = write("val.csv", y=["other"] * 100 + list(KIND[100:]))
    metrics = train(write(), "epochs=20").metrics
    assert treadle.Run("run").evaluate()["val/accuracy"] == metrics["val/accuracy"]
    Path("t.csv").unlink()
    assert 0.4 < treadle.Run("run").evaluate([f"data.val={val}"])["val/accuracy"] <= 0.5
    assert "100 examples have a class that training lacks" in caplog.text
    assert 0.4 < treadle.Run("run").evaluate([f"data.val={val}", "batch_size=1"])["val/accuracy"] <= 0.5
    for setting, message in (("data.image_size=8", "does not apply"), ("data.task=regression", "weights are for")):
        with pytest.raises(treadle.InputError, match=message):
            treadle.Run("run").evaluate([f"data.val={val}", setting])


def test_a_branch_with_another_seed_keeps_the_encoding_and_the_split():
    first = train(write(y=PRICE), "steps=10", "schedule.name=constant", "schedule.warmup=0")
    branch = train("t.csv", "steps=20", "seed=1", "resume_from=run", "run_dir=branch")
    assert treadle.Run("branch").assets == treadle.Run("run").assets
    assert branch.metrics["val/constant_rmse"] == first.metrics["val/constant_rmse"]


def test_column_order_identifiers_and_constants_change_nothing():
    extras = {
        "": NOISE,
        "row": range(ROWS),
        "customerId": RNG.permutation(10_000)[:ROWS],
        "name": [f"person {row}" for row in range(ROWS)],
        "same": [7] * ROWS,
        "blank": ["NA"] * ROWS,
    }
    path = write("messy.csv", dict(reversed(TABLE.items())), **extras)
    messy = job(path)
    assert_same_data(messy, job(write()))
    assert sum(note.startswith("Left out") for note in messy.notes) == len(extras)
    chosen = job(path, numeric="row", categorical="NAME", ignore="noise, city")
    assert names(chosen) == ["name", "row", "size"]


def test_scaling_and_categories_come_from_training_rows_only():
    before = job(write(size=range(5, ROWS + 5)))
    (size,) = (feature for feature in before.assets["features"] if feature["name"] == "size")
    held = (3 * np.sinh(before.val.tensors[0][:, 1].numpy() / 3) * size["scale"] + size["center"]).round()
    sizes = np.arange(5, ROWS + 5)
    is_held = np.isin(sizes, held)
    assert is_held.sum() == len(before.val) == ROWS / 5
    after = job(write(size=np.where(is_held, sizes * 1000, sizes), city=np.where(is_held, "Rome", CITY)))
    assert after.assets == before.assets
    assert not after.val.tensors[1].any()


def test_duplicates_stay_together_and_folds_cover_each_row_once():
    path = write(base={key: np.tile(values, 2) for key, values in TABLE.items()}, id=range(2 * ROWS))
    assets, seen = job(path).assets, []
    for fold in range(5):
        built = job(path, assets, fold=fold)
        trained, held = (set(map(tuple, part.tensors[0].tolist())) for part in (built.train, built.val))
        assert not trained & held
        seen += held
    assert len(seen) == len(set(seen)) == ROWS


def test_groups_stay_together():
    patient = np.arange(ROWS) // 10
    built = job(write(patient=patient, size=patient), group="patient")
    assert "patient" not in names(built)
    trained, held = (set(part.tensors[0][:, 1].tolist()) for part in (built.train, built.val))
    assert (len(trained), len(held), trained & held) == (16, 4, set())


def test_a_table_of_a_few_categories_validates_on_all_of_them():
    built = job(write(size=None, noise=None))
    assert set(built.val.tensors[1].flatten().tolist()) == {1, 2, 3}
    assert train("t.csv", "epochs=10").metrics["val/accuracy"] > 0.7


def test_rare_classes_are_trained_on_and_rows_without_a_target_are_not():
    path = write(y=["rare", "", "NA", *KIND[3:]])
    for fold in range(5):
        built = job(path, fold=fold)
        assert built.assets["target"]["classes"] == ["=cheap", "Dear", "rare"]
        assert 2 in built.train.tensors[2]
        assert len(built.train) + len(built.val) == ROWS - 2


@pytest.mark.parametrize(
    ("values", "task", "classes"),
    [
        (["5", "5.0", "10", "3"], "auto", ["3", "5", "10"]),
        (["0.5", "1.5"], "auto", ["0.5", "1.5"]),
        (["1", "2", "2.5"], "auto", []),
        (range(25), "auto", []),
        (["1", "2"], "regression", []),
        (["1", "2", "2.5"], "classification", ["1", "2", "2.5"]),
        (["None", "caf\u00e9", "caf\u00e9", "cafe\u0301"], "auto", ["caf\u00e9", "None"]),
    ],
)
def test_the_task_follows_from_the_target(values, task, classes):
    assert job(write(y=np.resize(values, ROWS)), task=task).assets["target"]["classes"] == classes


def test_outliers_gaps_and_dates_become_moderate_numbers():
    dates = np.datetime64("2020-01-01") + RNG.integers(0, 1000, ROWS)
    path = write(size=["1e300", "-inf", "NA", *SIZE[3:]], noise=None, day=dates)
    numbers = job(path, val_fraction=0).train.tensors[0]
    assert numbers.shape == (ROWS, 5 + 2)
    assert numbers.abs().max() <= 15
    assert numbers[3:, 5].std() == pytest.approx(1, abs=0.2)
    assert numbers[:, 6].nonzero().tolist() == [[2]]


def test_stored_assets_are_used_and_not_fitted_again():
    first = job(write())
    assets = json.loads(json.dumps(first.assets))
    assert_same_data(job("t.csv", assets), first)
    assert job(write(size=SIZE + 100), assets).assets == assets
    with pytest.raises(treadle.InputError, match="not among the model's 2 classes"):
        job(write(y=["new", *KIND[1:]]), assets)


@pytest.mark.parametrize(
    ("changed", "data", "message"),
    [
        ({}, {"train": "tt.csv"}, r"Did you mean 't\.csv'"),
        ({}, {"target": None}, r"data\.target=COLUMN"),
        ({}, {"ignore": "sise"}, "Did you mean 'size'"),
        ({}, {"ignore": ["size", "noise", "city"]}, "no column to learn from"),
        ({}, {"fold": 5}, "0 to 4"),
        ({}, {"image_size": 32}, "does not apply to a table"),
        ({}, {"task": "regression"}, "is not a number"),
        ({"size": ["big", *SIZE[1:]]}, {}, r"row 1, column 'size'.*data\.categorical"),
        ({"size": [f"{size} kg" for size in SIZE]}, {}, "numbers with a unit"),
        ({"y": ["a"] * ROWS}, {}, "only one label"),
        ({"y": [""] * ROWS}, {}, "has no values"),
        ({"y": ["dear", *KIND[1:]]}, {}, "'Dear' and 'dear'"),
        ({"y": ["inf", *PRICE[1:]]}, {}, "too large for a target"),
        ({"y": PRICE}, {"task": "classification"}, "different labels"),
    ],
)
def test_bad_input_names_its_remedy(changed, data, message):
    with pytest.raises(treadle.InputError, match=message):
        job(write(**changed), **data)


@pytest.mark.parametrize("name", ["penguins.csv", "penguins_raw.csv"])
def test_penguins(real_data, name):
    path = real_data / "penguins" / name
    result = treadle.train("classifier", [f"data.train={path}", "data.target=species", "run_dir=run"])
    assert result.metrics["val/accuracy"] >= 0.95
    assert len(predictions(path)) == 344


def test_wine_quality_is_classified(real_data):
    built = job(real_data / "wine_quality/winequality-white.csv", target="quality")
    assert built.assets["target"]["classes"] == list("3456789")
    assert [feature["kind"] for feature in built.assets["features"]] == ["number"] * 11
