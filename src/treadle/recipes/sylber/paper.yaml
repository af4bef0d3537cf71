# The published method and settings, for GPUs. It downloads HuBERT-base: see docs/sylber.md.
build: treadle.recipes.sylber.build
predict: treadle.recipes.sylber.predict.predict
batch_size: 100
optimizer: {name: adamw, betas: [0.9, 0.95], eps: 1e-4, weight_decay: 0.1}
clip_norm: 0.5
compile: false
eval_every: 3000
eval_batches: 100
model: {encoder: facebook/hubert-base-ls960, layers: 9, merge_threshold: 0.8, merge_spread: 0.5}
data:
  train: ???
  clusters: 4096
stages:
  - {steps: 200000, schedule.warmup: 500}
  - {steps: 100000, model.own_segments: true, model.norm_decay: 0.9999}
