# A quarter of a million parameters, for an hour or so of speech with a small vocabulary.
defaults: [default, _self_]
data: {train: "???"}
steps: 1800
batch_size: 16
optimizer: {name: muon, lr: 1.2e-2, weight_decay: 0.08}
schedule: {name: linear, warmup: 0.03}
clip_norm: 5.0
eval_every: 100
keep: {best: 3, metric: val/wer}
