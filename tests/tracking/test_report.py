import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from treadle.errors import InputError
from treadle.tracking.report import write_report

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- $data"


def make_run(folder, metrics=(), timeline=(), torn="", **settings):
    folder = Path(folder)
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    (folder / "run.json").write_text(json.dumps({"id": "ab", "versions": {"torch": "2"}, "git": None}))
    for name, rows in (("metrics", metrics), ("timeline", timeline)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + torn)
    return folder


def report(*runs):
    write_report(runs, Path("out/report.html"))
    return json.loads(re.search(r'application/json">(.*?)</script>', Path("out/report.html").read_text())[1])


def eventful(folder="runs/a", **settings):
    seconds = {"data": 1, "compute": 5, "save": 0.5}
    metrics = [
        {"step": 1, "epoch": 0.5, "train/loss": 3.0, "lr": 0.1, "stage": 0},
        {"step": 2, "event": "non-finite", "examples": [7, 8]},
        {"step": 2, "train/loss": None, "val/loss": 2.5, "stage": 0},
        {"step": 3, "event": "rollback", "to": 2},
        {"step": 4, "train/loss": 1.0, "val/loss": 2.0, "stage": 1},
        {"step": 4, "event": "final", "weights": "average", "val/loss": 1.5},
    ]
    timeline = [
        {"step": 0, "time": 0, "event": "start"},
        {"step": 1, "time": 10, "event": "pause", "reason": "time limit", "seconds": seconds},
        {"step": 1, "time": 500, "event": "start"},
        {"step": 3, "time": 510, "event": "progress", "seconds": seconds, "examples_per_second": 9},
        {"step": 1, "time": 900, "event": "start"},
        {"step": 3, "time": 905, "event": "progress", "examples_per_second": 20},
        {"step": 4, "time": 910, "event": "finish", "seconds": {"eval": 2}},
    ]
    return make_run(folder, metrics, timeline, torn='{"step": 5, "event": "start", "train/lo', **settings)


def test_curves_events_and_time():
    (run,) = report(eventful())
    assert run["curves"] == {
        "train/loss": {"x": [1, 4], "y": [3, 1]},
        "val/loss": {"x": [2, 4], "y": [2.5, 2]},
        "lr": {"x": [1], "y": [0.1]},
        "examples_per_second": {"x": [3], "y": [20]},
    }
    assert run["marks"] == [
        [1, "pause", "time limit"],
        [2, "skipped step", "examples [7, 8]"],
        [3, "crash", "resumed from step 1"],
        [3, "rollback", "to 2"],
        [4, "stage", "number 2"],
    ]
    assert run["seconds"] == {"data": 2, "compute": 10, "save": 1, "eval": 2, "other": 15}
    assert (run["name"], run["status"], run["step"]) == ("a", "finished", 4)
    assert run["final"] == {"weights": "average", "values": {"val/loss": 1.5}}


def test_an_extended_runs_old_result_is_not_shown():
    rows = [{"step": 1, "event": "final", "val/loss": 1}, {"step": 2, "train/loss": 1}]
    assert report(make_run("a", rows))[0]["final"] is None


def test_odd_names_and_values():
    names = ["val/f1", "val/F1", "val/a.b", 'val/it\'s "x"', "val/é[0]", "*"]
    rows = [{"step": 1, "note": "text", **{name: i for i, name in enumerate(names)}}, [], {"val/f1": 9}]
    rows += [{"step": 2, "val/f1": float("nan"), "val/F1": float("inf"), "*": {"a": 1}}]
    make_run("lr=1/step=71", [{"step": 1, "other": 1}])
    (run,) = report(make_run("lr=1/step=7[1]", rows))
    assert run["curves"] == {name: {"x": [1], "y": [i]} for i, name in enumerate(names)}


def test_a_folder_of_runs_and_runs_that_have_logged_nothing():
    make_run("x/a")
    make_run("x/b")
    (make_run("y/a") / "metrics.jsonl").unlink()
    assert [run["name"] for run in report("x", "y/a", "x/a")] == ["x/a", "x/b", "y/a"]


def test_secrets_stay_out():
    data = {"hf_token": "hush", "files": ["s3://me:hush@bucket/x"]}
    (run,) = report(make_run("a", data=data, stages=[{"password": "hush"}], trackers=[{"x": "hush"}]))
    assert run["settings"]["data.files"] == '["s3://bucket/x"]'
    assert "hush" not in Path("out/report.html").read_text()


def test_thinning_keeps_spikes_and_ends_however_many_curves_share_the_page(monkeypatch):
    values = [1 + step % 7 / 100 for step in range(50_000)]
    values[12_345], values[40_001] = 99, -5
    rows = [{"step": step, "train/loss": value} for step, value in enumerate(values)]
    folder = make_run("a", rows + [{"step": step, "event": "non-finite"} for step in range(9_000)])
    for budget in (120_000, 50):
        monkeypatch.setattr("treadle.tracking.report.POINTS", budget)
        (run,) = report(folder)
        curve = run["curves"]["train/loss"]
        assert {(0, 1), (12_345, 99), (40_001, -5)} <= set(zip(curve["x"], curve["y"], strict=True))
        assert curve["x"][-1] == 49_999 and len(curve["x"]) + len(curve["trend"]["x"]) <= min(budget, 2000) + 2
        assert curve["trend"]["y"][0] == pytest.approx(1.03, abs=0.002)
        assert run["counts"] == {"skipped step": 9_000} and len(run["marks"]) <= 1000


def test_mistakes_are_named():
    with pytest.raises(InputError, match="missing does not exist"):
        report("missing")
    with pytest.raises(InputError, match="Cannot write a"):
        write_report([make_run("a")], Path("a"))
    Path("a/config.yaml").write_text("a: [")
    with pytest.raises(InputError, match=r"config\.yaml"):
        report("a")


def test_it_does_not_import_torch():
    eventful("a")
    program = "import sys, treadle.tracking.report as r; r.write_report(['a'], 'a.html')"
    program += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


DRAG_AND_HIDE = """
const chart = () => document.querySelector("figure > svg"), box = chart().getBoundingClientRect();
const point = (type, at) =>
  chart().dispatchEvent(new PointerEvent(type, {clientX: box.left + at * box.width}));
point("pointermove", 0.97);
point("pointerdown", 0.6);
point("pointerup", 0.97);
document.querySelector("#summary input").click();
document.querySelector("figure input").click();
"""


def rendered(page):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("no Chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [browser, *flags.split(), f"--user-data-dir={page.absolute()}.profile", page.absolute().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=110, check=True).stdout
    return re.sub(r"<script.*?</script>", "", dom, flags=re.DOTALL)


def test_the_page_in_a_browser():
    second = make_run("runs/<b>", [{"step": 3, "train/loss": 2, MARKUP: 1}], lr=0.2, seed=1, note=MARKUP)
    report(eventful(lr=0.1, seed=1), second)
    dom = rendered(Path("out/report.html"))
    assert "<title>a, &lt;b&gt;" in dom and "<b>" not in re.sub('"[^"]*"', "", dom)
    assert f"<figcaption>{html.escape(MARKUP, quote=False)}<" in dom
    assert (dom.count("<figure>"), dom.count("<polyline"), dom.count('class="mark"')) == (5, 6, 20)
    assert "NaN" not in dom and "<td>1.5</td>" in dom and 'title="compute: 10 s, 33%"' in dom
    differing = dom.split("Settings that differ")[1].split("</details>")[0]
    assert "<td>lr</td><td>0.1</td><td>0.2</td>" in differing and "seed" not in differing

    page = re.sub("<meta http-equiv.*", "", Path("out/report.html").read_text())
    Path("used.html").write_text(page.replace("</body>", f"<script>{DRAG_AND_HIDE}</script>"))
    dom = rendered(Path("used.html"))
    assert ": 1 at step 4" in dom and dom.count("<polyline") == 2
    assert re.findall(r'"middle">(\d)<', dom.split("</figure>")[0]) == ["2", "3", "4"]
