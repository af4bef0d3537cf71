"""A Transformer tagger on ragged sequences: a whole `fit` with `lengths`, against a tuned loop that pads each batch."""

import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from harness import interleaved, main, measure, table
from peers import BF16, DEVICE, preload, treadles_batches

STEPS, BATCH, WIDTH, WORDS, TAGS = 24, 32, 192, 2000, 16


def corpus(kind: str) -> list[torch.Tensor]:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3.0, 0.95, STEPS * BATCH).clip(2, 400) if kind == "ragged" else [32] * (STEPS * BATCH)
    return [torch.from_numpy(rng.integers(1, WORDS, int(length))) for length in lengths]


def pad(examples: list[torch.Tensor]) -> torch.Tensor:
    return nn.utils.rnn.pad_sequence(examples, batch_first=True)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, TAGS)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.encoder(self.embed(tokens), src_key_padding_mask=tokens == 0))
        return F.cross_entropy(logits.flatten(0, 1), (tokens % TAGS).masked_fill(tokens == 0, -100).flatten())


def one(name: str, kind: str) -> dict[str, float]:
    import treadle

    class Task(treadle.Task):
        def forward(self, tokens: torch.Tensor) -> torch.Tensor:
            return self.model(tokens)

        def counts(self, tokens: torch.Tensor) -> dict[str, int]:
            return {"loss": int((tokens != 0).sum())}

    preload(name.split(",")[0])
    __import__("torch.fx.experimental.symbolic_shapes")  # Masked attention imports it, and peers have it already.
    torch.manual_seed(0)
    data, model = corpus(kind), Tagger()
    batches = [[data[index] for index in ids] for ids in treadles_batches(len(data), BATCH, STEPS)]
    began = time.perf_counter()
    if name.startswith("Treadle"):
        (task := Task()).model = model
        lengths = list(map(len, data)) if name == "Treadle" else None
        treadle.fit(task, data, collate=pad, lengths=lengths, batch_size=BATCH, steps=STEPS)
    else:
        optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), fused=True)
        for batch in batches:
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled="bf16" in name):
                loss = model(pad(batch).to(DEVICE))
            loss.backward()
            optimizer.step()
        torch.save(model.state_dict(), "last.pt")
    seconds = time.perf_counter() - began
    with torch.no_grad():
        loss = float(model(pad(batches[0][:8]).to(DEVICE)))
    padding = 1 - sum(map(len, data)) / sum(pad(batch).numel() for batch in batches)
    return {"seconds": seconds, "loss": loss, "padding of whole batches": padding}


def compare() -> None:
    loops = ["loop, fused AdamW", *["loop, fused AdamW, bf16"] * BF16]
    for kind, names in (("ragged", ["Treadle", *loops]), ("even", ["Treadle", "Treadle, without lengths", *loops])):
        results = interleaved(names, 3, lambda name, kind=kind: measure(__file__, name, kind))
        table(f"{STEPS} steps of {BATCH}, {kind} lengths", results, "seconds")


if __name__ == "__main__":
    main(one, compare)
