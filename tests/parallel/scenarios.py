"""Run as a script by each rank: `scenarios.py RANKS NAME...`. Many scenarios share one launch."""

import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn

import treadle

import kit

ADAM = {"optimizer": {"lr": 0.01}, "clip_norm": 0.5, "ema": 0.9, "schedule": "cosine", "log_every": 1}
ELASTIC = {"batch_size": 12, "steps": 15, "eval_every": 5, "collate": kit.pad, **ADAM}


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def corpus():
    return kit.sentences([1 + i * 7 % 11 for i in range(29)], unlabelled=range(0, 29, 2))


class Gated(kit.Tagger):
    """Has a scalar, a weight that only some examples use, and one that none does."""

    def __init__(self, gated=True):
        super().__init__()
        self.heat = nn.Parameter(torch.ones((), dtype=torch.float64))
        self.rare, self.unused = (nn.Linear(1, 1).double() if gated else None for _ in range(2))

    def forward(self, batch):
        values = super().forward(batch)
        values["loss/first"] = values["loss/first"] * self.heat
        if self.rare is not None and (chosen := batch[0][:, :1] == 3).any():
            values["loss/rare"] = (self.rare(chosen.double()) * chosen).mean()
        return values


class FirstWrong(kit.Recorder):
    def evaluate(self, batch):
        return {"accuracy": (batch > 0).double().mean(), "ids": batch}

    def summarize(self, results):
        return {"ids": int("9" + "".join(map(str, results["ids"].tolist())))}


class Troubled(treadle.Supervised):
    """Calls `trouble` on the last rank, in step 5."""

    def __init__(self, trouble):
        super().__init__(kit.exact_classifier().model, nn.CrossEntropyLoss())
        self.trouble = trouble

    def forward(self, batch):
        loss = super().forward(batch)["loss"]
        if self.training and self.current_step == 4 and dist.is_initialized() and rank() == dist.get_world_size() - 1:
            return loss + (self.trouble(len(batch[0])) or 0)
        return loss


def troubled(folder, trouble, **settings):
    settings = {"batch_size": 12, "steps": 8, "save_every": 2} | settings
    return treadle.fit(Troubled(trouble), kit.points(dtype=torch.float64), run_dir=folder, **settings)


def recut(folder, **settings):
    data, lengths = kit.corpus()
    settings |= {"collate": kit.pad, "batch_size": 31, "steps": 2, "optimizer": "muon"}
    return treadle.fit(kit.WideTagger(), data, data[:37], run_dir=folder, **{"lengths": lengths} | settings)


def equalities(devices):
    for strategy in ("ddp", "fsdp"):
        layout = {"devices": devices, "strategy": strategy}
        task = Gated(strategy == "ddp")
        treadle.fit(
            task, corpus(), corpus(), run_dir=f"{strategy}-cut", micro_batch=2, recompute=True, **ELASTIC, **layout
        )
        kit.assert_same(task.state_dict(), treadle.load_weights(f"{strategy}-cut"))
        recut(f"{strategy}-recut", **layout)
        sparse = ELASTIC | {"batch_size": 1}
        treadle.fit(kit.Tagger(), corpus(), run_dir=f"{strategy}-empty", **sparse, **layout)
        sets = {"seven": range(7), "one": range(1)}
        treadle.fit(FirstWrong(), range(9), sets, run_dir=f"{strategy}-eval", batch_size=4, **layout)
        troubled(f"{strategy}-nan", lambda _: torch.nan, steps=5, save_every=1, ema=0.9, **layout)
        for name, pauses in (("whole", [None]), ("broken", [1, 4, None])):
            for step in pauses:
                task = kit.classifier()
                nn.init.normal_(task.model[0].bias, rank())  # Ranks must take rank 0's weights.
                settings = {"batch_size": 13, "steps": 7, "observers": kit.pause_at(step), **ADAM, **layout}
                treadle.fit(task, kit.Noisy(), kit.Noisy(7), run_dir=f"{strategy}-{name}", **settings)
                if name == "broken" and step == 4 and rank() == 0:
                    max(kit.checkpoint(f"{strategy}-{name}", 4).glob("optimizer*")).write_bytes(b"torn")
        with torch.device("meta"):
            task = kit.Tagger()
        treadle.fit(task, corpus(), run_dir=f"{strategy}-meta", **ELASTIC, **layout)
    Path(f"listening-{rank()}").write_text(" ".join(c.laddr.ip for c in psutil.Process().net_connections("tcp")))


class Experts(kit.Recorder):
    """Each example picks a head, and blocks are dropped at random."""

    def __init__(self, drop=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)).double()
        self.heads, self.drop = nn.ModuleDict({name: nn.Linear(4, 4).double() for name in "01"}), drop

    def forward(self, batch):
        x = self.weight * batch[:, None].expand(-1, 4)
        for block in self.blocks:
            x = x if self.training and torch.rand([]) < self.drop else block(x)
        return torch.stack(
            [self.heads[str(int(i) % 2)](row).square().mean() for i, row in zip(batch, x, strict=True)]
        ).mean()


EXPERTS = {"batch_size": 2, "steps": 6, "optimizer": kit.SGD}


def experts(devices):
    from torch.distributed.fsdp import FSDPModule

    treadle.fit(Experts(0.5), range(8), run_dir="dropping", devices=devices, strategy="fsdp", **EXPERTS)
    treadle.fit(Experts(), range(8), run_dir="new", devices=devices, strategy="fsdp", **EXPERTS)
    FSDPModule.set_reduce_scatter_unused_params = None  # As in torch 2.11.
    treadle.fit(Experts(), range(8), run_dir="old", devices=devices, strategy="fsdp", **EXPERTS)


def elastic(devices, strategy, step):
    treadle.fit(
        kit.Tagger(),
        corpus(),
        corpus(),
        run_dir="moved",
        devices=devices,
        strategy=strategy,
        observers=kit.pause_at(int(step)),
        **ELASTIC,
    )


def once(action):
    def trouble(examples):
        if not Path("happened").exists():
            Path("happened").touch()
            action()

    return trouble


def fault(devices, kind, strategy="ddp"):
    def out_of_memory(examples):
        if examples > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")

    Path(f"pid-{os.getpid()}").touch()
    troubles = {
        "signal": once(lambda: signal.raise_signal(signal.SIGTERM)),
        "kill": once(lambda: time.sleep(0.5) or signal.raise_signal(signal.SIGKILL)),
        "orphan": once(lambda: os.kill(os.getppid(), signal.SIGKILL) or time.sleep(1000)),
        "raise": once(lambda: 1 / 0),
        "memory": out_of_memory,
        "none": lambda _: 0,
    }
    troubled("run", troubles[kind], devices=devices, strategy=strategy)


def unseeded(devices):
    treadle.fit(kit.Recorder(), [float(os.getpid())] * 9, devices=devices)


if __name__ == "__main__":
    globals()[sys.argv[2]](int(sys.argv[1]), *sys.argv[3:])
