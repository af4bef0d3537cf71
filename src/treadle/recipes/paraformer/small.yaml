# One million parameters, for an hour or so of speech with a small vocabulary.
defaults: [default, _self_]
data: {train: "???"}
steps: 3000
batch_size: 16
optimizer: {name: adamw, lr: 3.0e-3, betas: [0.9, 0.98], weight_decay: 0.05}
schedule: {name: cosine, warmup: 0.08}
clip_norm: 5.0
eval_every: 250
keep: {best: 5, metric: val/wer}
