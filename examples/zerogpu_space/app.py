"""A Space that teaches a small network to tell two spirals apart, in as many GPU calls as that takes."""

import os

import gradio as gr
import spaces  # noqa: F401 - must be imported before anything starts CUDA
import torch
from torch import nn
from torch.utils.data import TensorDataset

import treadle
from treadle.errors import TreadleError
from treadle.zerogpu import train_on_zerogpu

MIRROR = os.environ.get("MIRROR")  # Such as hf://you/spiral-runs. A Space's own disk does not last.


def spirals(size: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    radius, label = torch.rand(size, generator=generator), torch.arange(size) % 2
    angle = 12 * radius + torch.pi * label + 0.3 * torch.randn(size, generator=generator)
    return TensorDataset(3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), label)


# Data is made once, out here, where it costs no quota.
TRAIN, VAL = spirals(20_000, seed=0), spirals(2_000, seed=1)


class Spirals(treadle.Task):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 128), nn.GELU(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 2))

    def forward(self, batch):
        points, label = batch
        logits = self.net(points)
        accuracy = (logits.argmax(1) == label).float().mean()
        return {"loss": nn.functional.cross_entropy(logits, label), "accuracy": accuracy}


@train_on_zerogpu
def train(epochs: int, lr: float, **settings):
    # The task is built in here: a reused GPU worker would still hold the last visitor's weights.
    torch.manual_seed(0)
    bar = gr.Progress()
    return treadle.fit(
        Spirals(),
        TRAIN,
        VAL,
        epochs=epochs,
        batch_size=256,
        optimizer={"name": "adamw", "lr": lr},
        observers=[lambda record: bar(min(record.epoch / epochs, 1), f"Step {record.step}")],
        **settings,
    )


def on_click(epochs: int, lr: float):
    # The same choices give the same folder, so a second click resumes.
    name = f"epochs-{epochs:d}-lr-{lr:g}"
    try:
        for progress in train(epochs, lr, run_dir=f"runs/{name}", mirror=MIRROR and f"{MIRROR}/{name}"):
            scores = "".join(f"\n{k}: {v:.4f}" for k, v in progress.metrics.items() if k.startswith("val/"))
            weights = progress.run_dir / "model.safetensors"
            yield progress.message + scores, str(weights) if progress.state == "finished" else None
    except TreadleError as error:
        raise gr.Error(str(error)) from None


with gr.Blocks(title="Treadle on ZeroGPU") as demo:
    gr.Markdown("Training uses your own ZeroGPU quota. If it pauses, press Train again later to go on.")
    choices = [
        gr.Number(50, label="Epochs", precision=0, minimum=1, maximum=5000),
        gr.Dropdown([0.01, 0.003, 0.001], value=0.003, label="Learning rate"),
    ]
    start, stop = gr.Button("Train", variant="primary"), gr.Button("Stop after this GPU call")
    running = start.click(on_click, choices, [gr.Textbox(label="Status", lines=3), gr.File(label="Weights")])
    stop.click(None, cancels=running)

if __name__ == "__main__":
    demo.launch()
