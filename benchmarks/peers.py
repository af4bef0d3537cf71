"""One job, written for each trainer as its documentation suggests. Each ends with a saved checkpoint."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16 = torch.cuda.is_bf16_supported() if DEVICE == "cuda" else torch.cpu._is_avx512_bf16_supported()
"""Without the hardware, bf16 is emulated, and far slower than fp32."""
RANKS = int(os.environ.get("WORLD_SIZE", 1))


@dataclass
class Work:
    model: nn.Module
    data: Dataset
    batch_size: int
    epochs: int
    fused: bool = False
    bf16: bool = False
    collate: Callable[[list[Any]], Any] | None = None
    lengths: list[int] | None = None

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), 1e-3, weight_decay=1e-4, fused=self.fused or None)

    def loader(self, sampler: DistributedSampler | None = None) -> DataLoader:
        options = {"pin_memory": self.fused and DEVICE == "cuda", "sampler": sampler, "collate_fn": self.collate}
        return DataLoader(self.data, self.batch_size // RANKS, shuffle=sampler is None, **options)


def plain(work: Work) -> None:
    model, sampler = work.model.to(DEVICE), None
    if RANKS > 1:
        torch.distributed.init_process_group()
        model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(work.data)
    optimizer, loader = work.optimizer(), work.loader(sampler)
    for epoch in range(work.epochs):
        if sampler:
            sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=work.bf16):
                loss = F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
            loss.backward()
            optimizer.step()
    if os.environ.get("RANK", "0") == "0":
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")


def bare(work: Work) -> None:
    """No DataLoader, no logging and no checkpoint."""
    model, (x, y) = work.model.to(DEVICE), (tensor.to(DEVICE) for tensor in work.data.tensors)
    optimizer = work.optimizer()
    for _ in range(work.epochs):
        for ids in torch.randperm(len(x), device=DEVICE).split(work.batch_size):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=work.bf16):
                loss = F.cross_entropy(model(x[ids]), y[ids])
            loss.backward()
            optimizer.step()


def lightning_module(work: Work) -> nn.Module:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = work.model

        def training_step(self, batch: list[torch.Tensor], _: int) -> torch.Tensor:
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return work.optimizer()

    return Module()


def with_lightning(work: Work) -> None:
    import lightning

    lean = {"enable_progress_bar": False, "logger": False, "enable_model_summary": False} if work.fused else {}
    precision = "bf16-mixed" if work.bf16 else "32-true"
    trainer = lightning.Trainer(max_epochs=work.epochs, precision=precision, devices=RANKS, **lean)
    trainer.fit(lightning_module(work), work.loader())


def with_accelerate(work: Work) -> None:
    import accelerate

    accelerator = accelerate.Accelerator(mixed_precision="bf16" if work.bf16 else "no", cpu=DEVICE == "cpu")
    model, optimizer, loader = accelerator.prepare(work.model, work.optimizer(), work.loader())
    for _ in range(work.epochs):
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
    accelerator.save_state("state")


def with_treadle(work: Work, **settings: object) -> None:
    import treadle

    task, optimizer = treadle.Supervised(work.model, nn.CrossEntropyLoss()), {"lr": 1e-3, "weight_decay": 1e-4}
    settings |= {"collate": work.collate, "lengths": work.lengths}
    treadle.fit(task, work.data, batch_size=work.batch_size, epochs=work.epochs, optimizer=optimizer, **settings)


TRAINERS: dict[str, Callable[..., None]] = {
    **{"Treadle": with_treadle, "plain": plain, "bare": bare},
    **{"Lightning": with_lightning, "Accelerate": with_accelerate},
}


def treadles_batches(examples: int, batch_size: int, steps: int) -> list[list[int]]:
    """The ids in each step of a run with the default seed, for peers to train on."""
    from treadle.data.order import shuffled
    from treadle.seeds import derive

    order = shuffled(examples, derive(derive(0, "stage", 0), "order"))
    return order(torch.arange(steps * batch_size).numpy()).reshape(steps, batch_size).tolist()


def preload(trainer: str) -> None:
    """Do the imports before the clock starts, that of torch's compiler too: `torch.optim` asks for it."""
    modules = {"Treadle": "treadle.runner.session", "Lightning": "lightning", "Accelerate": "accelerate"}
    __import__(modules.get(trainer, "torch"))
    if trainer != "Treadle":
        __import__("torch._dynamo")
