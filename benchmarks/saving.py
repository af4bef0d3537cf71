"""How long training stalls to save 600 MB, and how long a late resume takes."""

import statistics
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import treadle

from harness import Figures, interleaved, main, measure, table
from peers import Work, lightning_module

SAVES, PAUSE = 5, 4.0


class Marked(nn.Sequential):
    """Each step starts with a pause, as a long stretch of training would, in which a writer can finish."""

    gaps: list[float] = []  # noqa: RUF012 - shared, so that no trainer copies or restores it
    resumed = 0.0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.training:
            Marked.gaps.append(time.perf_counter() - Marked.resumed)
            time.sleep(PAUSE if len(Marked.gaps) % 2 == 1 else 0)
            Marked.resumed = time.perf_counter()
        return super().forward(x)


def stall(name: str) -> Figures:
    """Every second step ends in a save. The stall is the time by which those steps are longer."""
    model, steps = Marked(*(nn.Linear(2048, 2048) for _ in range(12))), 2 * SAVES + 3
    work = Work(model, TensorDataset(torch.randn(steps, 2048), torch.zeros(steps).long()), 1, 1, fused=True)
    if name == "a memory copy":
        source, target = torch.ones(151_000_000), torch.zeros(151_000_000)
        times = []
        for _ in range(SAVES):
            began = time.perf_counter()
            target.copy_(source)
            times.append(time.perf_counter() - began)
        return {"seconds": statistics.median(times)}
    if name == "Treadle":
        treadle.fit(treadle.Supervised(model, nn.CrossEntropyLoss()), work.data, batch_size=1, save_every=2, keep=1)
    elif name.startswith("Lightning"):
        import lightning.pytorch as pl

        plugins = [pl.plugins.AsyncCheckpointIO()] if "async" in name else []
        saver = pl.callbacks.ModelCheckpoint(every_n_train_steps=2)
        trainer = pl.Trainer(max_epochs=1, callbacks=[saver], plugins=plugins, logger=False, enable_progress_bar=False)
        trainer.fit(lightning_module(work), work.loader())
    else:
        import accelerate

        accelerator = accelerate.Accelerator()
        model, optimizer, loader = accelerator.prepare(model, work.optimizer(), work.loader())
        for step, (x, y) in enumerate(loader, 1):
            optimizer.zero_grad()
            accelerator.backward(nn.functional.cross_entropy(model(x), y))
            optimizer.step()
            if step % 2 == 0:
                accelerator.save_state("state")
    quiet = statistics.median(Marked.gaps[3::2])
    return {"seconds": statistics.median(Marked.gaps[4::2]) - quiet, "first save": Marked.gaps[2] - quiet}


def resume(step: int) -> Figures:
    """The checkpoint's position is moved to `step`, with a log to match, in place of training that far."""
    from treadle.checkpoint import manifest

    def fit(steps: int) -> None:
        data = TensorDataset(torch.ones(100_000, 8), torch.zeros(100_000).long())
        treadle.fit(treadle.Supervised(nn.Linear(8, 2), nn.CrossEntropyLoss()), data, run_dir="run", steps=steps)

    fit(10)
    log = Path("run/metrics.jsonl")
    log.write_bytes(log.read_bytes() * (1 + step // 50))
    folder = Path("run/checkpoints", manifest.folder_name(10)).rename(f"run/checkpoints/{manifest.folder_name(step)}")
    content = manifest.parse((folder / manifest.MANIFEST).read_bytes(), folder) | {"step": step}
    content["record"]["progress"] |= {"step": step, "reported": step, "cursor": 32 * step}
    content["record"]["log_bytes"] = log.stat().st_size
    (folder / manifest.MANIFEST).write_bytes(manifest.dump(content))
    began = time.perf_counter()
    fit(step + 1)
    return {"seconds": time.perf_counter() - began}


def one(name: str) -> Figures:
    return resume(int(name.split()[1])) if name.startswith("step") else stall(name)


def compare() -> None:
    names = ["Treadle", "a memory copy", "Lightning", "Lightning, async", "Accelerate"]
    table("The stall to save 604 MB", interleaved(names, 1, lambda name: measure(__file__, name)), "seconds")
    resumes = interleaved(["step 10", "step 1000000"], 5, lambda name: measure(__file__, name))
    table("Resuming, one step and a save", resumes, "seconds")


if __name__ == "__main__":
    main(one, compare)
