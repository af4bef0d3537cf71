import runpy

import pytest

import treadle

from kit import TESTS, assert_same, pause_at

pytestmark = pytest.mark.gpu
JOBS = runpy.run_path(str(TESTS.parent / "benchmarks/jobs.py"))["JOBS"]


@pytest.mark.parametrize("name", JOBS)
def test_a_recipe_resumes_exactly_and_evaluates_as_on_the_cpu(name):
    try:
        job = JOBS[name](2)
        treadle.train(name, [*(settings := [*job.overrides, "deterministic=true", "log_every=1"]), "run_dir=whole"])
    except (ModuleNotFoundError, treadle.InputError) as error:
        if isinstance(error, ModuleNotFoundError) or "pip install" in str(error):
            pytest.skip(str(error))
        raise
    for observers in (pause_at(3), []):
        treadle.train(name, [*settings, "run_dir=broken"], observers)
    assert_same(treadle.load_weights("broken"), treadle.load_weights("whole"))
    run = treadle.Run("whole")
    assert run.evaluate(["device=cpu"])["val/loss"] == pytest.approx(run.metrics["val/loss"], rel=0.02)
    run.predict(job.source, job.output)
