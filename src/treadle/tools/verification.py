"""A few steps of the user's own job, to see whether Treadle's promises hold for it."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from treadle.checkpoint.manifest import folder_name
from treadle.data.digest import describe
from treadle.engine import fastpaths
from treadle.engine.freezing import frozen, set_training
from treadle.engine.hardware import Hardware
from treadle.engine.plan import is_coupled
from treadle.engine.probe import Probe, short_examples
from treadle.engine.rehearsal import Rehearsal
from treadle.errors import ChangedRunError, DivergedError, InputError, listed
from treadle.job import Job
from treadle.layout import TIMELINE
from treadle.names import joined, plain
from treadle.run import load_weights
from treadle.runner.environment import read_environment
from treadle.runner.inputs import Inputs
from treadle.runner.placing import place, torch_switches
from treadle.runner.session import find_place
from treadle.seeds import preserved
from treadle.tools.scratch import Scratch
from treadle.trees import raw_bytes

_STEPS, _PAUSE = 6, 3


@dataclass(frozen=True)
class Finding:
    check: Literal["cut", "fast paths", "resume", "gradients", "time"]
    status: Literal["ok", "note", "FAIL"]
    detail: str


@dataclass(frozen=True)
class Findings:
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return all(finding.status != "FAIL" for finding in self.findings)

    def __getitem__(self, check: str) -> Finding:
        return {finding.check: finding for finding in self.findings}[check]  # type: ignore[index]

    def __str__(self) -> str:
        return "\n".join(f"{f.status:<5} {f.check:<11} {f.detail}" for f in self.findings)


def _cut(rehearsal: Rehearsal) -> Finding:
    if is_coupled(rehearsal.probe.task):
        return Finding(
            "cut", "note", "The examples interact (BatchNorm or couples_examples), so a cut changes the step."
        )
    if (error := rehearsal.cut_error(8)) is not None:
        detail = (
            f"A cut step's gradient is {error:.1%} away from the whole one's. Likely a mean over tokens without "
            "counts(batch), padding that is not masked, or examples that interact without couples_examples = True."
        )
        return Finding("cut", "FAIL", detail)
    if rehearsal.probe.noisy:
        return Finding("cut", "note", "The task draws noise even with dropout off, so its counts cannot be judged.")
    return Finding("cut", "ok", "A cut step equals a whole one.")


def _fast_paths(rehearsal: Rehearsal, hardware: Hardware, precision: str, compiles: bool) -> Finding:
    halves = [precision] if precision in ("bf16", "fp16") else ["bf16"] if "bf16" in hardware.precisions else []
    paths = halves + ["channels_last"] * bool(fastpaths.convolutions(rehearsal.probe.task)) + ["compile"] * compiles
    objections = {path: objection for path in paths if (objection := rehearsal.objection(path))}
    if not objections:
        return Finding("fast paths", "ok", f"Agree with fp32: {', '.join(paths)}." if paths else "None applies here.")
    causes = {"channels_last": ".view() where .reshape() is needed", "compile": "code that the compiler cannot take"}
    lines = (
        f"{p}: {o}; likely {causes.get(p, 'a sum or difference that needs .float()')}." for p, o in objections.items()
    )
    asked_for = objections.keys() & {precision, "compile"}
    return Finding("fast paths", "FAIL" if asked_for else "note", " ".join(lines))


def _rehearse(scratch: Scratch) -> tuple[list[Finding], bool]:
    """Also returns whether the dataset gives the same examples twice."""
    world, device = find_place(scratch.settings)
    hardware = Hardware.of(device)
    with preserved(device), torch_switches(scratch.settings):
        inputs = Inputs.build(scratch.build, scratch.settings, None)
        task, settings = inputs.task, inputs.settings
        inputs.initialise_lazy_layers()
        with frozen(task, settings.freeze) as names:
            strategy = place(task, "solo", hardware, world, settings.seed)
            set_training(task, names)
            ids = short_examples(inputs.job.train, inputs.lengths)
            probe = Probe(task, inputs.train, ids, min(8, settings.batch_size), device, strategy)
            probe.measure()
            rehearsal = Rehearsal(probe, world)
            findings = [_cut(rehearsal), _fast_paths(rehearsal, hardware, settings.precision, settings.compile is True)]
        return findings, describe(inputs.train)["structure"] is not None


def _loose_state(task: nn.Module) -> dict[str, Any]:
    """The values that no checkpoint holds."""
    found = {}
    for prefix, module in task.named_modules():
        unsaved = {
            name: module._buffers[name] for name in module._non_persistent_buffers_set if name in module._buffers
        }
        for name, value in (vars(module) | unsaved).items():
            value = value.get_state() if isinstance(value, torch.Generator) else value
            if isinstance(value, (Tensor, int, float)) and name not in ("training", "current_step"):
                found[joined(prefix, name)] = bytes(raw_bytes(value)) if isinstance(value, Tensor) else value
    return found


def _differing(first: Path, second: Path, step: int) -> list[str]:
    a, b = (load_weights(folder / "checkpoints" / folder_name(step)) for folder in (first, second))
    return [name for name, value in a.items() if isinstance(value, Tensor) and raw_bytes(value) != raw_bytes(b[name])]


def _time(folder: Path) -> Finding:
    rows = [json.loads(line) for line in (folder / TIMELINE).read_bytes().splitlines()]
    data, compute = (sum(row["seconds"][name] for row in rows) for name in ("data", "compute"))
    share = data / max(data + compute, 1e-9)
    detail = (
        f"{1000 * (data + compute) / _STEPS:.1f} ms a step over the first {_STEPS}: {share:.0%} waiting for data, "
        f"{1 - share:.0%} computing, in {read_environment(folder)['plan']['precision']}."
    )
    slow = share > 0.3 and data / _STEPS > 0.005
    return Finding("time", "note" if slow else "ok", detail + " Try more workers, or decode the data once." * slow)


def _train(scratch: Scratch, home: Path, repeatable: bool) -> Iterator[Finding]:
    jobs: list[tuple[Job, dict[str, Any]]] = []
    reached: set[str] = set()

    def watch(job: Job) -> None:
        jobs.append((job, _loose_state(job.task)))

    scratch.on_build = watch
    changes = {"steps": _STEPS, "save_every": _PAUSE}
    whole, broken = home / "whole", home / "broken"

    def note_gradients(_: Any) -> None:
        reached.update(name for name, p in jobs[0][0].task.named_parameters() if p.grad is not None)

    scratch.run(whole, changes, [note_gradients])
    (job, before), after = jobs[0], _loose_state(jobs[0][0].task)
    loose = [name for name, value in after.items() if before.get(name) != value]
    scratch.run(broken, changes, [lambda record: record.step == _PAUSE])
    if _differing(whole, broken, _PAUSE):
        cause = (
            "a generator or counter of the task's or dataset's own or, on a GPU, kernels that need deterministic=true"
            if repeatable
            else "the dataset: it has a generator or counter of its own, instead of torch's, NumPy's or random's"
        )
        yield Finding("resume", "FAIL", f"Even two unbroken runs differ. Likely {cause}.")
    else:
        try:
            scratch.run(broken, changes)
            fault = f"differs in {listed(names)}" if (names := _differing(whole, broken, _STEPS)) else None
        except ChangedRunError:
            fault = "is refused, since the saved weights give another loss"
        remedy = "Keep it in a buffer or get_extra_state(), or compute it from self.current_step."
        if fault:
            where = f": {listed(loose)}" if loose else ""
            yield Finding(
                "resume", "FAIL", f"A resumed run {fault}. Likely state outside the state dict{where}. {remedy}"
            )
        else:
            yield Finding("resume", "ok", "A resumed run equals an unbroken one, bit for bit.")

    with frozen(job.task, scratch.settings.freeze):
        unreached = [plain(n) for n, p in job.task.named_parameters() if p.requires_grad and n not in reached]
    if unreached:
        detail = f"No gradient in {_STEPS} steps for {listed(unreached)}. They are likely unused or detached."
        yield Finding("gradients", "FAIL", detail)
    else:
        yield Finding("gradients", "ok", "Every trainable parameter gets a gradient.")
    yield _time(whole)


def verify(job: Any, *data: Any, **keywords: Any) -> Findings:
    """Takes the arguments of `fit` or of `train`, and runs the first stage on one device in a scratch folder."""
    scratch = Scratch.of(job, data, keywords)
    findings, repeatable = _rehearse(scratch)
    with tempfile.TemporaryDirectory(prefix="treadle-verify-") as home:
        try:
            findings += _train(scratch, Path(home), repeatable)
        except (DivergedError, InputError) as error:
            if isinstance(error, InputError) and findings[0].status != "FAIL":
                raise
            findings.append(Finding("resume", "FAIL", f"The job does not train. {error}"))
    return Findings(tuple(findings))
