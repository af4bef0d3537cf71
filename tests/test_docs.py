import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import treadle
from treadle.config.validate import merge, stages_of, validate

from kit import TESTS, blocks

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", ["README", "docs/tasks", "docs/lengths", "docs/large-data", "docs/from-lightning", "docs/from-a-loop"]
)
def test_the_example_trains(page, monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    Path("example.py").write_text(blocks(f"{page}.md", "python")[0])
    runpy.run_path("example.py")
    assert list(Path("runs").glob("*/model.safetensors"))


@pytest.mark.parametrize("page", ["docs/command-line.md", "docs/from-lightning.md"])
def test_the_yaml_job_trains_and_evaluates(page, monkeypatch):
    monkeypatch.delitem(sys.modules, "project", raising=False)
    for name, language in (("job.yaml", "yaml"), ("project.py", "python")):
        Path(name).write_text(next(block for block in blocks(page, language) if block.startswith(f"# {name}")))
    _, _, job, *overrides = shlex.split(blocks(page, "sh")[0].splitlines()[0])
    result = treadle.train(job, overrides)
    assert treadle.Run(result.run_dir).evaluate()["val/loss"] == result.metrics["val/loss"]


@pytest.mark.parametrize("page", ["settings", "selection", "command-line", "fine-tuning", "trackers"])
def test_yaml_snippets_are_valid_settings(page):
    from omegaconf import OmegaConf

    for text in blocks(f"docs/{page}.md", "yaml"):
        assert stages_of(validate(treadle.Settings, merge({}, OmegaConf.to_container(OmegaConf.create(text)))))


def test_the_settings_reference_is_the_schemas():
    script = runpy.run_path(str(ROOT / "scripts" / "settings_reference.py"))
    assert script["page"]() == script["PAGE"].read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
