"""FunASR's side of the comparisons. It runs under a Python that has `funasr`, and imports nothing of Treadle.

    funasr_oracle.py FOLDER MANIFEST OUTPUT [fresh]

opens a model folder with `AutoModel` and writes what it computes for the manifest's utterances. With `fresh`,
FunASR first writes the folder's weights itself, from its own initialisation.
"""

import json
import sys
from pathlib import Path

import soundfile
import torch
from funasr import AutoModel
from safetensors.torch import save_file


def main(folder, manifest, output, fresh=None):
    auto = AutoModel(model=folder, device="cpu", disable_update=True, disable_pbar=True, ncpu=1)
    model, frontend, tokenizer = auto.model.eval(), auto.kwargs["frontend"], auto.kwargs["tokenizer"]
    if fresh:
        torch.manual_seed(0)
        for weight in model.parameters():
            weight.data = torch.randn_like(weight) * weight[0].numel() ** -0.5
        torch.save({"state_dict": model.state_dict(), "epoch": 1}, Path(folder, "model.pt"))
    tensors, texts, fired = {}, {}, []
    model.predictor.register_forward_hook(lambda _, inputs, outputs: fired.append(outputs[0]))
    for row in map(json.loads, Path(manifest).read_text().splitlines()):
        key, path = row["key"], Path(manifest).parent / row["source"]
        texts[key] = auto.generate(str(path))[0]["text"]
        samples = torch.from_numpy(soundfile.read(path, dtype="float32")[0])[None]
        dither, frontend.dither = frontend.dither, 0
        features, frames = frontend(samples, [samples.shape[1]])
        frontend.dither, ids = dither, torch.tensor([tokenizer.encode(row["target"])])
        tensors[f"{key}/features"], tensors[f"{key}/ids"] = features[0].clone(), ids[0].clone()
        with torch.no_grad():
            encoded, frames = model.encode(features.clone(), frames)
            vectors, tokens, *_ = model.calc_predictor(encoded, frames)
            if tokens.item():
                logits, _ = model.cal_decoder_with_predictor(encoded, frames, vectors, tokens.long())
                tensors[f"{key}/logits"] = logits[0]
            if row["target"]:
                model.sampling_ratio = 0
                loss = model(features, frames, ids, torch.tensor([ids.shape[1]]))[0].reshape(())
                if fired[-1][0, -1].any():  # If the weights' sum rounds down, FunASR loses the last token's vector.
                    tensors[f"{key}/loss"] = loss
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, output, {"texts": json.dumps(texts)})


if __name__ == "__main__":
    main(*sys.argv[1:])
